/* What the parts of the guest agent offer each other, by file.
 * Unless noted, a function returns 0, or -1 after fail() has recorded why. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#include "../common.h"
#include "../syscalls.h"
#include "../wire.h"

#define WORKDIR "/app"
#define TOOLS_DIR "/dev/agentenv"
#define ACTION_PATH TOOLS_DIR "/action"
#define PRIVATE_DIR TOOLS_DIR "/private"
#define SUBMIT_ADDRESS "\0agentenv/submit"
#define AS_USER_PATH TOOLS_DIR "/as-user"
#define STATUS_TIMED_OUT 124
#define ONLY_ROOT "this host maps only root into guests; see `agentenv doctor`"

/* Descriptors with fixed numbers, above those that scripts choose for themselves. */
enum {
    CONTROL_FD = 3,
    PROFILE_FD = 248,
    WINDOW_FD = 249,
    WALL_PIDS_FD = 250,
    WALL_MOUNTS_FD = 251,
    WALL_CGROUP_FD = 252,
    SCRIPT_FD = 253,
};

/* What the boot code found or made. A descriptor is -1 where there is none. */
extern struct machine {
    bool owns_kernel;
    bool single_id;
    unsigned max_processes;
    unsigned memory_mib;
    unsigned disk_mib;        /* 0 keeps the changes in memory */
    const char *disks;        /* the host's folder for namespace machines' changes */
    bool building;            /* the changes will become an image */
    bool needs_memory_rlimit; /* no cgroup holds the policy to memory_mib */
    int policy_cgroup;        /* a cgroup.procs file */
    int scratch;              /* the file system that holds every change */
    int window;
    uint64_t window_offset;
    uint64_t window_bytes;
} machine;

/* A request and its reply. The handler points `output` at memory that outlives the call. */
struct call {
    struct wire_request request;
    char *payload; /* NUL-ended */
    struct wire_reply reply;
    const void *output;
    int descriptor; /* sent with the reply, and closed */
};

/* system.c */
__attribute__((format(printf, 1, 2))) int fail(const char *format, ...);
const char *failure(void);
int failure_errno(void);
int write_all(int fd, const void *data, size_t length);
int write_file(const char *path, const char *text);
int place_fd(int fd, int number);
void make_parents(char *path);
int remove_tree(const char *path);

/* boot_vm.c, launcher.c, submission.c, untrusted.c, tcp.c: the programs that this binary can be */
int vm_main(void);
int launcher_main(void);
int unpack_main(void);
int submit_main(char **words);
int untrusted_main(char **command);
int tcp_main(char **words);

/* account.c */
struct account {
    uid_t uid;
    gid_t gid, groups[64];
    size_t group_count;
    char name[64], home[256];
};
int account_find(const char *name, struct account *account);
int as_user_main(char **words);

/* profile.c */
#define MAX_ENVIRONMENT (WIRE_MAX_VARIABLES + 24)
int profile_set(struct call *call);
const char *profile_directory(void);
const char *profile_user(void); /* empty for root */
void profile_environment(char *environment[MAX_ENVIRONMENT]);
int profile_bequeath(void);
int profile_inherit(void);
void environment_put(char **environment, const char *variable);
__attribute__((format(printf, 2, 3))) void environment_export(char **environment,
                                                              const char *format, ...);

/* relay.c */
int relay_start(void);
int relay_hand_over(struct call *call);

/* root.c */
int root_stage(void);
int root_switch(const char *directory);
int root_enter(const char *disk); /* a device or a folder; NULL for memory */

/* seccomp.c */
int seccomp_install(void);

/* connection.c */
struct connection {
    int fd;
    int descriptors[WIRE_MAX_DESCRIPTORS]; /* those that came with the last request */
    size_t descriptor_count;
    size_t buffered, consumed;
    char displaced; /* the byte under the payload's NUL */
};
int connection_receive(struct connection *connection, struct call *call);
bool connection_has_buffered(const struct connection *connection);
int connection_reply(struct connection *connection, struct call *call, int result);

/* server.c */
int serve(int channel, int listener);

/* events.c */
enum event {
    EVENT_REQUEST = 1,
    EVENT_CONNECTION = 2,
    EVENT_CHILD = 4,
    EVENT_SHELL_OUTPUT = 8,
    EVENT_SHELL_PROMPT = 16,
    EVENT_SCRIPT_OUTPUT = 32,
    EVENT_DRIVER = 64,
    EVENT_HOST = EVENT_REQUEST | EVENT_CONNECTION,
};
int events_open(void);
int events_watch(int fd, enum event event);
void events_forget(int *fd);
unsigned events_wait(int64_t deadline);

/* capture.c */
struct capture {
    char *bytes; /* the head, then the tail as a ring, then room to render both */
    size_t half;
    uint64_t total;
};
int capture_resize(struct capture *capture, uint64_t limit);
void capture_add(struct capture *capture, const char *bytes, size_t length);
void capture_drain(struct capture *capture, int pipe);
char *capture_take(struct capture *capture, struct wire_reply *reply);

/* processes.c */
struct process {
    pid_t pid, parent;
    char state;
    char name[16];
};
struct process_list {
    struct process *items;
    size_t count;
};
struct process_list processes_children(pid_t parent);
void processes_kill_below(pid_t root, const struct process_list *spared);
int processes_freeze(struct call *call);
int processes_thaw(struct call *call);
void processes_mark_as_service(void);
void processes_reset_signals(void);

/* wall.c */
int wall_build(const char *read_only, size_t length);
pid_t wall_init_pid(void);
int wall_aim_children(bool inside);
int wall_enter(const char *directory);

/* read_only.c */
int make_read_only(const char *paths, size_t length); /* each NUL-ended */

/* shell.c */
int shell_open(void);
const char *shell_path(void);
pid_t shell_pid(void);
int shell_restart(struct call *call);
int shell_run(struct call *call);
int shell_run_quietly(const char *lines);
int shell_query(struct call *call);
void shell_on_output(void);
void shell_on_prompt(void);
void shell_on_exit(int wait_status);

/* driver.c */
int driver_start(struct call *call);
int driver_drive(struct call *call);
void driver_on_exit(pid_t pid);

/* clock.c */
void clock_charge(int64_t start);
int clock_take(struct call *call);

/* submission.c */
int submission_open(void);
const char *submission_answer(void); /* NULL until the policy has submitted */
int submission_read(struct call *call);

/* script.c */
int script_open(void);
int script_run(struct call *call);
int script_verify(struct call *call);
void script_on_output(void);
void script_on_exit(pid_t pid, int wait_status);

/* verifier.c */
int verifier_open(void);
int verifier_stage(struct call *call);
int verifier_become(char **environment);
void verifier_close(struct wire_reply *reply, char *text);

/* files.c */
int file_write(struct call *call);
int file_read(struct call *call);
int frame_read(struct call *call);

/* pack.c, unpack.c */
int archive_pack(struct call *call);
int archive_unpack(struct call *call);

/* identity.c */
int identity_renew(struct call *call);
