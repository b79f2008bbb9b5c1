/* What the parts of the guest agent offer each other, by file.
 * Unless noted, a function returns 0, or -1 after fail() has recorded why. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#include "../common.h"
#include "../preload/protocol.h"
#include "../syscalls.h"
#include "../wire.h"

#define WORKDIR "/app"
#define TOOLS_DIR "/dev/agentenv" /* on PATH, so its only files are commands */
#define INTERNAL_DIR TOOLS_DIR "/internal"
#define SCRIPT_PATH INTERNAL_DIR "/script"
#define PRELOAD_PATH INTERNAL_DIR "/preload.so"
#define FILES_PATH INTERNAL_DIR "/files"
#define ENVD_PATH INTERNAL_DIR "/envd"
#define PRISTINE_LINK INTERNAL_DIR "/pristine" /* leads to PRISTINE_FD */
#define PRISTINE_DIR INTERNAL_DIR "/pristine-mount"
#define LIVE_DIR INTERNAL_DIR "/live" /* for a verifier on the pristine root */
#define RECORD_PATH "/dev/record"     /* in the pristine root */
#define PRIVATE_DIR TOOLS_DIR "/private"
#define SUBMIT_ADDRESS "\0agentenv/submit"
#define AS_USER_PATH TOOLS_DIR "/as-user"
#define POLICY_CGROUP "/cgroup/policy" /* in a VM, until the root is switched */
#define HOST_ADDRESS "127.0.1.1"       /* what the host name resolves to */
#define SERVICE_MARK 6177230           /* a value of RLIMIT_LOCKS */
#define MAX_TERMINALS 64
#define TEXT(token) #token
#define QUOTE(macro) TEXT(macro)
#define STATUS_TIMED_OUT 124
#define ONLY_ROOT "this host maps only root into guests; see `agentenv doctor`"

/* Descriptors with fixed numbers, above those that scripts choose for themselves. */
enum {
    CONTROL_FD = 3,
    SERVICES_PIDS_FD = 240,
    SERVICES_MOUNTS_FD = 241,
    PRISTINE_FD = 242,
    CPU_USAGE_FD = 243,
    PROFILE_FD = 248,
    FRAMEBUFFER_FD = 249,
    CONTAINER_PIDS_FD = 250,
    CONTAINER_MOUNTS_FD = 251,
    CONTAINER_CGROUP_FD = 252,
    FIRST_SPARE_FD = 256,
};

/* A reply leaves at most this long after its request's time-out. The host waits twice as long. */
enum { REPLY_SLACK_MS = 10000 };

/* A layer can take four: its files and its whiteouts, and those of its donor. */
enum { MAX_IMAGE_FOLDERS = 128 };

/* What the boot code found or made. A descriptor is -1 where there is none. */
extern struct machine {
    bool owns_kernel;
    bool single_id;
    unsigned vcpus;
    unsigned max_processes;
    unsigned memory_mib;
    unsigned disk_mib;                    /* 0 keeps the changes in memory */
    const char *disks;                    /* the host's folder for namespace machines' changes */
    bool building;                        /* the changes will become an image */
    const char *trees[MAX_IMAGE_FOLDERS]; /* the host's folders with a namespace machine's image */
    size_t tree_count;
    unsigned image_folders; /* how many image.c has made */
    unsigned pmem_layers;   /* how many of a VM's pmem devices hold layers */
    bool lacks_cgroup;
    bool may_seal;
    bool has_plain_sys; /* /sys is an ordinary folder */
    bool has_cgroup2;   /* of its own, on a host whose kernel it shares */
    int policy_cgroup;  /* a cgroup.procs file */
    int policy_cgroup_folder;
    int scratch; /* the file system that holds every change */
    bool has_pristine;
    int changes[1 + WIRE_MAX_LAYERS]; /* the overlay's layers above the image */
    size_t change_count;
    int framebuffer;
    uint64_t framebuffer_offset;
    uint64_t framebuffer_bytes;
} machine;

bool machine_read_settings(char **arguments);

/* A request and its reply. The handler points `output` at memory that outlives the call. */
struct call {
    struct wire_request request;
    char *payload; /* NUL-ended */
    struct wire_reply reply;
    const void *output;
    int descriptor; /* sent with the reply, and closed */
    bool was_postponed;
};

/* system.c */
__attribute__((format(printf, 1, 2))) int fail(const char *format, ...);
const char *failure(void);
int failure_errno(void);
int write_all(int fd, const void *data, size_t length);
int write_file(const char *path, const char *text);
char *read_text(const char *path, char *text, size_t size);           /* empty after a failure */
int file_open_regular(const char *path, int flags, uint64_t resolve); /* returns a descriptor */
int copy_file(int from, int to);
int place_fd(int fd, int number);
int send_descriptors(int socket, const void *data, size_t size, const int *fds, size_t count);
int move_to_spare_fd(int fd); /* It may be a failed call's -1. Returns the new number. */
void close_all_but(const int *kept, size_t count); /* and the standard three */
int make_parents(char *path);
int remove_tree(const char *path);

/* boot_vm.c, launcher.c, submission.c, untrusted.c, tcp.c, file_calls.c: the programs that
 * this binary can be */
int vm_main(void);
int launcher_main(char **argv);
int unpack_main(void);
int submit_main(char **words);
int untrusted_main(char **command);
int tcp_main(char **words);
int files_main(char **words, bool as_envd);

/* entries.c, watch.c */
int entry_print_fields(const char *path);
int entry_print_tree(char *path, bool is_folder, int depth); /* a record for each entry */
int entry_for_each_child(const char *folder, int (*visit)(char *path, bool is_folder, int depth),
                         int depth);
int entry_replace_metadata(int fd, char **pairs);
int watch_folder(char **words);

/* launcher.c, supervisor.c, layer.c: what a namespace machine is made by */
int map_ids(pid_t pid);
_Noreturn void supervise(int control, const int *cgroup_tasks, size_t cgroup_count,
                         const char *disk);
_Noreturn void layer_serve(int channel, int scratch);
int layer_seal(struct call *call);

/* account.c */
struct account {
    uid_t uid;
    gid_t gid, groups[64];
    size_t group_count;
    char name[64], home[256];
};
int account_find(const char *name, struct account *account);
int account_become(const char *name, struct account *account);
int as_user_main(char **words);

/* profile.c */
#define MAX_ENVIRONMENT (WIRE_MAX_VARIABLES + 24)
int profile_set(struct call *call);
void profile_load(const char *profile, size_t length);
bool profile_is_like(const char *profile, size_t length); /* in all but the directory */
const char *profile_directory(void);
const char *profile_user(void); /* empty for root */
const char *profile_shell(void);
void profile_environment(char *environment[MAX_ENVIRONMENT]);
int profile_enter(const char *directory); /* or else the root */
int profile_bequeath(void);
int profile_inherit(void);
const char *environment_get(char **environment, const char *name); /* empty if it is unset */
void environment_put(char **environment, const char *variable);
__attribute__((format(printf, 2, 3))) void environment_export(char **environment,
                                                              const char *format, ...);

/* relay.c */
int relay_start(void);
void relay_open(void);
int relay_hand_over(struct call *call);
int relay_offer_sockets(struct call *call);

/* image.c */
int image_attach_trees(int base, const char *const *trees, size_t count);
int image_attach_devices(const char *paths, size_t length);

/* root.c */
int root_stage(int host_cpus);
int root_switch(const char *directory);
int root_leave_host(const char *disk);
/* `disk` is a device or a folder, or NULL for memory. It closes the layers. */
int root_enter(const char *disk, const int *layers, size_t layer_count);
int root_enter_read_only(void);

/* kernel_files.c */
int kernel_files_stage(int host_cpus);
int kernel_files_mount_sys(const char *target);
int kernel_files_mount_proc(const char *target);
int kernel_files_hide_host(void);
int kernel_files_seal_settings(void);

/* loopback.c */
int loopback_raise(void);

/* host_name.c */
int host_name_set(uint32_t identity);
void host_name_publish(void);
const char *host_name(void);

/* seccomp.c */
int seccomp_install(void);

/* connection.c */
struct connection {
    int fd;
    bool reads_exactly; /* Requests may queue up, and each must get its own descriptors. */
    int descriptors[WIRE_MAX_PASSED]; /* those that came with the last request */
    size_t descriptor_count;
    size_t buffered, consumed;
    struct mailbox *mailbox;
    void (*await)(int fd, short event); /* With none, its calls simply block. */
    char displaced;                     /* the byte under the payload's NUL */
};
int connection_receive(struct connection *connection, struct call *call);
bool connection_has_buffered(const struct connection *connection);
void connection_close_descriptors(struct connection *connection);
void connection_take_mailbox(struct connection *connection);
bool connection_postpone(struct connection *connection, struct call *call, int64_t ms);
void connection_complete_reply(struct call *call, int result);
int connection_reply(struct connection *connection, struct call *call, int result);

/* channel.c */
int channel_open(int fd, int vsock_listener, void (*await)(int fd, short event));
bool channel_receive(struct call *call); /* false once no more can come */
void channel_reply(struct call *call, int result);
bool channel_is_busy(void);        /* between those two */
bool channel_is_interrupted(void); /* The host no longer waits for the request to run its course. */

/* server.c */
int serve(int channel, int vsock_listener, int stream_listener);

/* events.c */
enum event {
    EVENT_REQUEST = 1,
    EVENT_CONNECTION = 2,
    EVENT_CHILD = 4,
    EVENT_SHELL_OUTPUT = 8,
    EVENT_SHELL_PROMPT = 16,
    EVENT_SCRIPT_OUTPUT = 32,
    EVENT_DRIVER = 64,
    EVENT_DISCARDED_OUTPUT = 128,
    EVENT_MEMORY_CHECK = 256,
    EVENT_SOCKET_REQUEST = 512,
    EVENT_SHELL_EXIT = 1024,
    EVENT_STREAM = 2048,
    EVENT_DISK_CHECK = 4096,
};
int events_open(void);
/* Callbacks run in the order of their subscription. */
void events_subscribe(unsigned events, void (*on_event)(void));
int events_watch(int fd, enum event event);
void events_ignore(int fd);
void events_forget(int *fd); /* and close it */
unsigned events_wait(int64_t deadline);

/* capture.c */
struct capture {
    char *bytes; /* the head, then the tail as a ring, then room to render both */
    size_t half, largest_half;
    uint64_t total;
};
int capture_resize(struct capture *capture, uint64_t limit);
void capture_add(struct capture *capture, const char *bytes, size_t length);
void capture_drain(struct capture *capture, int pipe);
char *capture_take(struct capture *capture, struct wire_reply *reply);

/* discard.c */
void discard_open(void);
void discard_output(int fd); /* It reads it for as long as anything writes, and then closes it. */

/* processes.c */
struct process {
    pid_t pid, parent;
    char state;
    char name[16];
    unsigned threads;
    uint64_t cpu_ms, resident_kib; /* with the CPU time of the children that it has reaped */
};
struct process_list {
    struct process *items;
    size_t count;
};
struct activity { /* of a process and its descendants */
    bool wants_cpu;
    int64_t cpu_ms;
};
void process_list_add(struct process_list *list, struct process process);
bool process_list_has(const struct process_list *list, pid_t pid);
bool process_has_mark(pid_t pid, uint64_t mark);
struct process_list processes_list(void); /* all live ones but the agent; free the items */
size_t processes_count(void);             /* likewise, and zombies */
unsigned processes_runnable_threads(const struct process *process);
struct activity processes_activity(pid_t root);
uint64_t processes_field(pid_t pid, const char *file, const char *name, int base); /* or 0 */
struct process_list processes_children(pid_t parent);
void processes_kill_below(pid_t root, uint64_t mark, const struct process_list *spared);
void processes_reset_signals(void);

/* children.c */
struct child {
    pid_t pid; /* 0 once it has exited */
    int wait_status;
    void (*on_exit)(struct child *child);
    uint64_t mark;
    bool is_service;
    struct child *next;
};
enum place { OUTSIDE, WITH_POLICY, WITH_SERVICES }; /* which container, if any */
struct program {
    const char *path, *directory;
    char **words, **environment;
    int descriptors[8][2]; /* each ours and its number there, up to the first that is {0, 0} */
    enum place place;
    bool is_forked; /* We do not wait for its exec, which the policy could stop. */
    enum { MARK_UNIQUE, MARK_SERVICE, MARK_NONE } mark;
    int (*prepare)(char **environment); /* in the child */
    const struct call *call;            /* A WIRE_SPAWN gives the path and the words. */
};
/* A child that cannot exec says why on its stderr, and exits with 127. */
int child_spawn(struct child *child, const struct program *program);
bool child_has_failed_to_exec(void); /* the last one, unless it was forked; with fail()'s message */
void child_kill(struct child *child, const struct process_list *spared); /* with its descendants */
void child_forget(struct child *child); /* It is reaped unnoticed. */
void child_describe_exit(const struct child *child, struct wire_reply *reply);
bool child_is_service(pid_t pid);
void child_poll(struct child *child);
int children_open(void); /* Call it last, so that output is read before its writer is reaped. */

/* enter.c */
enum { ENTER_REPORT_FD = 3 };
struct enter_report { /* The pid alone comes first. The rest follows only after a failure. */
    pid_t pid;
    int error;
    char text[400];
};
_Noreturn void enter_exec(const struct call *call, char **environment);

/* handles.c */
int handles_answer(struct call *call);
void handles_serve_until(int fd, short event);
size_t handles_count(void);
void handles_pause_timeouts(void);
void handles_resume_timeouts(void);
void handles_abandon(void);

/* stream.c */
struct input {
    int fd;
    uint64_t offset;
};
struct output {
    int fd;
    char *chunk; /* what the host may not have got yet */
    size_t length;
    uint64_t offset, end; /* of the chunk, and of the stream once that is known */
    bool is_enlarged, was_reset;
};
void input_write(struct input *input, uint64_t offset, const char *bytes, size_t length);
void input_close(struct input *input);
bool output_has_writer(const struct output *output);
void output_open(struct output *output, int fd);
void output_advance(struct output *output, uint64_t offset);
void output_end_here(struct output *output);
void output_close(struct output *output, bool discards_rest);

/* stream_server.c */
enum { CALL_PENDING = 1 }; /* `answer` returns it to be called again when the handle has news. */
int streams_open(int listener, int (*answer)(struct call *call));
int streams_await(int fd, short event, uint64_t handle); /* returns CALL_PENDING */
void streams_ignore(int fd);
void streams_notify(uint64_t handle);
void streams_hang_up(void);
bool streams_serve_once(int fd, short event, int timeout_ms); /* or says that `fd` is ready */

/* grace.c */
enum { GRACE_CHECK_MS = 50 };
struct grace {
    pid_t pid;
    int left_ms, checks_left;
    int64_t next_check, cpu_ms;
};
struct grace grace_begin(pid_t pid, int ms);
bool grace_has_run_out(struct grace *grace); /* Ask at each `next_check`. */

/* memory_limit.c */
int memory_limit_open(void);
void memory_limit_on_request(void);
void memory_limit_check(bool request_is_running);

/* disk_limit.c */
int disk_limit_open(void);
void disk_limit_on_request(void);
void disk_limit_check(bool may_write); /* If nothing may, it is the last until a request. */
void disk_limit_apply(pid_t pid);      /* 0 for this process */
int64_t disk_limit_measure(void);
int disk_limit_report(struct call *call);

/* pids.c */
void pids_prepare(void);
_Noreturn void pids_serve(int agent);
void pids_align(int init);
void pids_align_now(int init);

/* container.c */
int container_build(const char *read_only, size_t length, bool *has_bad_path);
int container_open_for_services(void);
bool container_is_init(pid_t pid);
void container_note_shell(pid_t pid); /* 0 once it is gone */
void container_note_script(void);
bool container_is_init_or_shell(pid_t pid);
bool container_is_idle(void); /* Nothing runs but the agent, the inits and the shell. */
void container_align_pids(void);
void container_bequeath(void);
int container_aim_children(enum place place);
int container_limit(pid_t pid); /* 0 for this process */
pid_t container_fork(void);     /* It counts against the policy's limit on processes. */
int container_enter(enum place place, const char *directory, const int *kept, size_t kept_count);

/* read_only.c */
int make_read_only(const char *paths, size_t length); /* each NUL-ended */
int make_fixed(const char *path);                     /* It stays writable, but cannot be moved. */

/* prompt.c */
struct prompts {
    int pipe;
    bool arrived; /* a prompt, with no mark after it */
    bool in_loop; /* The last one was the loop's. */
    int status;
    unsigned last_job, mark;
    bool allows_loop;
    bool inherits_traps; /* `set -T`, by which a DEBUG trap reaches into an action */
    char partial[48];
    size_t partial_length;
};
void prompts_read(struct prompts *prompts);

/* shell_start.c */
enum { BASH_ABORT_SIGNAL = 64 };
struct shell_start {
    bool reads_startup_files;
    int commands, output, prompts, action_file, loop;
    int exits; /* a pipe that gives its wait status, if it is not our child */
    /* shell_describe sets the rest. The shell is to get two lines, then `setup` as an action. */
    bool is_bash;
    const char *prologue, *startup, *setup;
};
struct shell_command {
    const char *path;
    char *words[12], *environment[MAX_ENVIRONMENT];
    char shell_variable[32], preload_variable[PATH_MAX];
};
void shell_describe(struct shell_start *start, struct shell_command *command);

/* zygote.c. Without a zygote, shells just start more slowly, so nothing here fails. */
void zygote_start(const char *profile, size_t length);
void zygote_on_exit(pid_t pid);
int zygote_connect(int *its_end); /* returns the next agent's end, or -1 */
void zygote_announce(int its_end, pid_t agent, int namespaces);
void zygote_note_changes(int scratch);
void zygote_open(int socket);
pid_t zygote_fork(struct shell_start *start, const char *host_name); /* or 0 */

/* delivery.c */
extern const char delivery_trigger[];         /* the line for a shell at its own prompt */
int delivery_open(struct shell_start *start); /* It sets the action's file and the loop's pipe. */
int delivery_send_setup(const struct shell_start *start);
void delivery_on_first_prompt(const struct prompts *prompts);
int delivery_send(const char *action, size_t length, bool is_policys,
                  const struct prompts *prompts);
bool delivery_has_begun(const struct prompts *prompts); /* If not, the loop no longer gets it. */
bool delivery_file_was_read(void);
bool delivery_may_retry(const struct prompts *prompts);
int delivery_withdraw(void); /* It also ends the loop. */
void delivery_on_abort_done(void);
ssize_t delivery_read_file(char *text, size_t size);

/* shell.c */
enum shell_outcome {
    SHELL_FAILED = -1,
    SHELL_FINISHED,    /* or the action ended the shell */
    SHELL_STOPPED,     /* at the deadline, or by an interruption */
    SHELL_NOT_IN_TIME, /* likewise, but before it began */
    SHELL_SKIPPED,     /* The shell did not read it, and is gone. */
};
int shell_open(struct capture *capture);
int shell_start(bool reads_startup_files);
int shell_await_idle(int64_t deadline); /* It starts a shell if there is none. */
enum shell_outcome shell_execute(const char *action, size_t length, int64_t deadline,
                                 bool is_policys, int64_t reply_deadline);
void shell_kill(void);
pid_t shell_pid(void);
int shell_status(void);
bool shell_may_skip_commands(void);
bool shell_take_loss(void); /* whether a shell has been lost since the last call */
bool shell_has_read_startup_files(void);

/* action.c */
int action_open(void);
int action_restart(struct call *call);
int action_run(struct call *call);
int action_run_quietly(const char *lines);
int action_query(struct call *call);

/* driver.c */
int driver_start(struct call *call);
int driver_drive(struct call *call);

/* clock.c. Every deadline of a request, and events_wait's, is by this clock. */
int64_t clock_now(void);
int64_t clock_waited(void);
void clock_subscribe(void (*on_wait)(void));
void clock_set_alarm(int64_t time, void (*on_alarm)(void)); /* There is one. */
int clock_sleep_ms(int64_t deadline); /* poll's time-out. Call clock_update after each sleep. */
void clock_update(bool has_news);
void clock_charge(int64_t start);
int clock_take(struct call *call);

/* cpu_wait.c */
struct interval {
    int64_t ms;
    int64_t overdue_ms; /* for which the agent had news, but no CPU */
    bool is_first;      /* since a limit began */
};
int64_t cpu_wait_ms(const struct interval *interval);

/* submission.c */
int submission_open(void);
const char *submission_answer(void); /* NULL until the policy has submitted */
int submission_read(struct call *call);

/* script.c */
void script_open(void);
int script_run(struct call *call);
int script_verify(struct call *call);

/* verifier.c */
int verifier_open(void);
int verifier_stage(struct call *call);
int verifier_become(char **environment);
void verifier_close(struct wire_reply *reply, char *text);
int verifier_read_reward(struct call *call);

/* pristine.c */
int pristine_record(struct call *call);
int pristine_review(struct call *call);
bool pristine_withholds(void); /* at the last review */
bool pristine_open(void);      /* Whether there is a record. The rest need one. */
bool pristine_is_needed(void);
const char *pristine_shell(void);
void pristine_set_path(char **environment);
int pristine_enter(void); /* in a new mount namespace */
int pristine_separate(void);
int pristine_hand_over(void);
int pristine_refresh(void);

/* files.c */
int file_write(struct call *call);
int file_read(struct call *call);
int file_read_chunk(int fd, const char *name, struct call *call);
int frame_read(struct call *call);

/* pack.c, unpack.c */
bool overlay_hides_lower(int parent, const char *path); /* for a folder of an upper layer */
int archive_pack(struct call *call);
int archive_pack_layer(struct call *call);
int archive_split(struct call *call);
int archive_remove_copied(void);
int archive_unpack(struct call *call);
int archive_unpack_as_user(struct call *call); /* It sets no owner, and replaces no directory. */

/* snapshot.c */
int snapshot_freeze(struct call *call);
int snapshot_thaw(struct call *call);
int snapshot_renew_identity(struct call *call);
