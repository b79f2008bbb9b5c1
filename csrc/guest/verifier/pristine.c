/* Gives the verifier the programs, libraries and loader settings that the episode started with.
 *
 * Every machine has a second overlay of its image, the pristine root, which no container can reach.
 * WIRE_RECORD copies into it the tools that the set-up has changed. To grade, the policy's other
 * changes are merged in, and it becomes the verifier's root. Nothing that the policy does from then
 * on can change a tool there.
 *
 * Most episodes change no tool and leave nothing running. Their verifier stays on the live root,
 * until it runs `untrusted`. */
#include <sched.h>
#include <search.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "base/folders.h"
#include "base/machine.h"
#include "container/container.h"
#include "container/profile.h"
#include "files/pack.h"
#include "rootfs/mounts.h"
#include "rootfs/paths.h"
#include "verifier/pristine.h"
#include "verifier/pristine_handover.h"
#include "verifier/pristine_merge.h"
#include "verifier/pristine_rules.h"
#include "verifier/python_hooks.h"

/* Like the record, these lie in the pristine root, and so go into a snapshot. */
#define ADDED_PATH "/dev/added"
#define RELEASED_PATH "/dev/released"

static struct list record;
static bool withholds, is_wanted;

static void load(struct list *list, const char *path)
{
    struct stat status;
    scoped_fd int fd = openat(PRISTINE_FD, path + 1, O_RDONLY | O_CLOEXEC);
    char *items =
        fstat(fd, &status) ? NULL : realloc(list->items, list->length + (size_t)status.st_size + 1);
    ssize_t got =
        items ? read(fd, (list->items = items) + list->length, (size_t)status.st_size) : 0;
    list->length += (size_t)MAX(got, 0);
}

static int store(const struct list *list, const char *path)
{
    scoped_fd int fd =
        openat(PRISTINE_FD, path + 1, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    return fd < 0 || write_all(fd, list->items, list->length) ? fail("store %s", path) : 0;
}

static void add(struct list *list, enum fact kind, const char *path, const char *more)
{
    char entry[2 * PATH_MAX];
    snprintf(entry, sizeof entry, "%c%s%s", kind, path, more);
    for_each (known, *list)
        if (!strcmp(known, entry))
            return;
    argz_add(&list->items, &list->length, entry);
}

static bool has_program(const char *folder, const char *name)
{
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return !access(path, X_OK);
}

static bool holds(const char *folder, const char *path)
{
    size_t length = strlen(folder);
    return length == 1 || (!strncmp(path, folder, length) && strchr("/", path[length]));
}

/* The policy's workplace stays its own. */
static void describe_library_folder(const char *given)
{
    char real[PATH_MAX];
    const char *folder = realpath(given, real) ? real : given;
    if (*given == '/' && !is_in_skeleton(folder) && !holds(folder, profile_directory()) &&
        !holds(profile_directory(), folder) && strchr(folder + 1, '/'))
        add(&record, OWN_LIBRARIES, folder, "");
}

/* A program on PATH may be a link to one that was unpacked elsewhere, as in /opt. */
static void describe_links(const char *folder)
{
    scoped_listing DIR *listing = opendir(folder);
    for (struct dirent *entry; (entry = next_entry(listing));) {
        char link[PATH_MAX] = "", path[2 * PATH_MAX];
        if (entry->d_type != DT_LNK ||
            readlinkat(dirfd(listing), entry->d_name, link, sizeof link - 1) < 0 ||
            !strchr(link, '/'))
            continue;
        snprintf(path, sizeof path, "%s/%s", folder, entry->d_name);
        if (realpath(path, link)) {
            *strrchr(link, '/') = '\0';
            describe_library_folder(link);
        }
    }
}

static void describe_search_folder(const char *given)
{
    char folder[PATH_MAX];
    if (*given != '/' || !realpath(given, folder) || holds(folder, profile_directory())) {
        add(&record, DEMOTED, given, "");
        return;
    }
    size_t known = record.length;
    add(&record, ON_PATH, folder, "");
    if (record.length > known)
        describe_links(folder);
    if (is_in_skeleton(folder))
        return;
    add(&record, OWN_TOOLS, folder, "");
    bool has_python = has_program(folder, "python3"), has_go = has_program(folder, "gofmt");
    bool has_runtime = has_python || has_program(folder, "java") || has_program(folder, "ruby");
    *strrchr(folder, '/') = '\0';
    if (has_python)
        add(&record, PREFIX, folder, "");
    if (has_runtime)
        add(&record, OWN_LIBRARIES, folder, "/lib");
    if (has_go) {
        add(&record, OWN_TOOLS, folder, "/pkg");
        add(&record, OWN_TOOLS, folder, "/src");
    }
}

static void describe_system(void)
{
    char *environment[MAX_ENVIRONMENT];
    profile_environment(environment);
    scoped_memory char *search = strdup(environment_get(environment, "PATH"));
    record.length = 0;
    add(&record, SHELL, profile_shell(), "");
    add(&record, PREFIX, "/usr", "");
    add(&record, PREFIX, "/usr/local", "");
    add(&record, PREFIX, environment_get(environment, "HOME"), "/.local");
    for (char *rest = search, *folder; (folder = strsep(&rest, ":"));)
        if (strcmp(folder, TOOLS_DIR))
            describe_search_folder(folder);
    scoped_memory char *libraries = strdup(environment_get(environment, "LD_LIBRARY_PATH"));
    for (char *rest = libraries, *folder; (folder = strsep(&rest, ":"));)
        describe_library_folder(folder);
}

/* Whether a layer of changes has a tool below this folder of the skeleton. */
static bool has_tool(int changes, const char *folder)
{
    scoped_listing DIR *listing = open_listing(changes, *folder ? folder + 1 : ".", O_NOFOLLOW);
    if (!listing)
        return true;
    bool found = false;
    for (struct dirent *entry; !found && (entry = next_entry(listing));) {
        char path[64 + NAME_MAX];
        snprintf(path, sizeof path, "%.60s/%s", folder, entry->d_name);
        enum role role = strcmp(path, "/logs") ? role_in_skeleton(path) : POLICYS;
        found = role == SKELETON ? overlay_hides_lower(changes, path + 1) || has_tool(changes, path)
                                 : role == TOOLS || role == LIBRARIES;
    }
    return found;
}

static bool has_change(int changes, const char *path)
{
    char prefix[PATH_MAX];
    struct stat status;
    for (const char *end = path; *end;) {
        end = strchrnul(end + 1, '/');
        snprintf(prefix, sizeof prefix, "%.*s", (int)(end - path), path);
        if (fstatat(changes, prefix + 1, &status, AT_SYMLINK_NOFOLLOW))
            return errno != ENOENT;
        if (!S_ISDIR(status.st_mode) || overlay_hides_lower(changes, prefix + 1))
            break;
    }
    return true;
}

/* It reads only the layers of changes, which is quick. */
static bool may_differ(void)
{
    for_each (entry, record)
        if (*entry == RECORDED)
            return true;
    for (size_t i = 0; i < machine.change_count; i++) {
        if (has_tool(machine.changes[i], ""))
            return true;
        for_each (entry, record)
            if (strchr((char[]){OWN_TOOLS, OWN_LIBRARIES, PREFIX, 0}, *entry) &&
                !is_in_skeleton(entry + 1) && has_change(machine.changes[i], entry + 1))
                return true;
    }
    return false;
}

static int make_folder(const char *root, const char *path)
{
    char whole[2 * PATH_MAX];
    snprintf(whole, sizeof whole, "%s%s/", root, path);
    return make_parents(whole) ? -1 : open(whole, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

/* It lies in a folder of the policy's, so it is bound over the live one. */
static int merge_own_folder(struct merge *merge, enum role role, const char *path)
{
    bool applies = merge->mode == APPLY;
    char place[PATH_MAX];
    snprintf(place, sizeof place, "%s%s", applies ? LIVE_DIR : "", path);
    if (is_released(merge, path))
        return 0;
    scoped_fd int live = open(place, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    scoped_fd int pristine = make_folder(applies ? PRISTINE_DIR : PRISTINE_LINK, path);
    if (pristine < 0 || merge_folder(merge, role, live, pristine, path))
        return fail("give the verifier %.300s", path);
    if (!applies)
        return 0;
    scoped_fd int mount_point = make_folder("", path);
    mount_in_containers(-1, path);
    snprintf(place, sizeof place, "%s/", path);
    return bind_entry(pristine, ".", AT_FDCWD, place) ? fail("give the verifier %.300s", path) : 0;
}

static void review_demoted(struct merge *merge, const char *folder)
{
    scoped_listing DIR *listing =
        *folder == '/' && !is_released(merge, folder) ? opendir(folder) : NULL;
    bool shadows = false;
    for (struct dirent *entry; !shadows && (entry = next_entry(listing));)
        shadows = *entry->d_name != '.' && shadows_a_program(merge, NULL, entry->d_name);
    if (shadows)
        merge_withhold(merge, folder);
}

static int merge_system(struct merge *merge)
{
    bool applies = merge->mode == APPLY;
    scoped_fd int live = open(applies ? LIVE_DIR : "/", O_RDONLY | O_CLOEXEC);
    scoped_fd int pristine = open(applies ? "/" : PRISTINE_LINK, O_RDONLY | O_CLOEXEC);
    if (merge_folder(merge, SKELETON, live, pristine, ""))
        return -1;
    for_each (entry, record)
        if ((*entry == OWN_TOOLS || *entry == OWN_LIBRARIES) &&
            merge_own_folder(merge, *entry == OWN_TOOLS ? TOOLS : LIBRARIES, entry + 1))
            return -1;
    return python_hooks_merge(merge);
}

/* Returns what was withheld, which the caller frees. */
static int run_merge(int mode, struct list *withheld)
{
    struct merge merge = {.mode = mode, .record = record};
    struct list added = {0};
    load(&added, ADDED_PATH);
    for_each (path, added)
        merge_note_added(&merge, path);
    int result = 0;
    if (mode == HAND_OVER)
        hand_over_folder(&merge, "");
    else
        result = merge_system(&merge);
    if (merge.added.length > added.length)
        result |= store(&merge.added, ADDED_PATH);
    tdestroy(merge.added_index, free);
    free(merge.added.items);
    free(added.items);
    if (withheld)
        *withheld = merge.withheld;
    else
        free(merge.withheld.items);
    return result;
}

int pristine_record(struct call *call)
{
    (void)call;
    describe_system();
    if (may_differ()) {
        add(&record, RECORDED, "", "");
        if (run_merge(RECORD, NULL))
            return -1;
    }
    return store(&record, RECORD_PATH);
}

bool pristine_open(void)
{
    record.length = 0;
    load(&record, RECORD_PATH);
    if (!record.length)
        return false;
    load(&record, RELEASED_PATH);
    return true;
}

int pristine_review(struct call *call)
{
    static struct list withheld;
    static bool is_attached;
    struct list released = {0};
    for_each (pattern, ((struct list){call->payload, call->request.length}))
        add(&released, RELEASED, pattern, "");
    scoped_memory char *items = released.items;
    if (items && store(&released, RELEASED_PATH))
        return -1;
    is_wanted = call->request.arg;
    if (!pristine_open())
        return 0;
    /* Only now, so that no container has a copy of the mount. */
    if (!is_attached && attach_mount(PRISTINE_FD, PRISTINE_DIR))
        return fail("mount the pristine root");
    is_attached = true;

    free(withheld.items);
    withheld = (struct list){0};
    if (may_differ() && run_merge(REVIEW, &withheld))
        return -1;
    struct merge merge = {.mode = REVIEW, .record = record, .withheld = withheld};
    for_each (entry, record)
        if (*entry == DEMOTED)
            review_demoted(&merge, entry + 1);
    withheld = merge.withheld;
    call->reply.status = withholds = withheld.length;
    call->reply.length = (uint32_t)MIN(withheld.length, call->request.reply_limit);
    call->output = withheld.items;
    return 0;
}

bool pristine_is_needed(void)
{
    return is_wanted || !container_is_idle() || may_differ();
}

bool pristine_withholds(void)
{
    return withholds;
}

const char *pristine_shell(void)
{
    return record.items + 1;
}

static bool is_demoted(const char *folder)
{
    for_each (entry, record)
        if (*entry == DEMOTED && !strcmp(entry + 1, folder))
            return !is_released(&(struct merge){.record = record}, folder);
    return false;
}

void pristine_set_path(char **environment)
{
    struct list parts[2] = {0};
    scoped_memory char *search = strdup(environment_get(environment, "PATH"));
    for (char *rest = search, *folder; (folder = strsep(&rest, ":"));) {
        struct list *part = &parts[is_demoted(folder)];
        argz_add(&part->items, &part->length, folder);
    }
    if (parts[1].length &&
        !argz_append(&parts[0].items, &parts[0].length, parts[1].items, parts[1].length)) {
        argz_stringify(parts[0].items, parts[0].length, ':');
        environment_export(environment, "PATH=%s", parts[0].items);
    }
    free(parts[0].items);
    free(parts[1].items);
}

/* Several runs of `untrusted` take turns. */
static int lock(void)
{
    int fd = openat(PRISTINE_FD, RECORD_PATH + 1, O_RDONLY | O_CLOEXEC);
    flock(fd, LOCK_EX);
    return fd;
}

/* This moves every process of the mount namespace, which is the verifier's own. */
int pristine_separate(void)
{
    scoped_fd int turn = lock();
    if (!access(LIVE_DIR "/dev", F_OK))
        return 0;
    static const char *const kernels[] = {"dev", "proc", "sys"};
    scoped_fd int live = open("/", O_PATH | O_CLOEXEC);
    scoped_fd int pristine = open(PRISTINE_DIR, O_PATH | O_CLOEXEC);
    for (size_t i = 0; i < COUNT(kernels); i++)
        if (bind_entry(live, kernels[i], pristine, kernels[i]))
            return fail("give the verifier /%s", kernels[i]);
    if (syscall(SYS_pivot_root, PRISTINE_DIR, PRISTINE_DIR LIVE_DIR))
        return fail("enter the pristine root");
    return run_merge(APPLY, NULL);
}

int pristine_enter(void)
{
    return unshare(CLONE_NEWNS) ? fail("create a mount namespace") : pristine_separate();
}

int pristine_hand_over(void)
{
    scoped_fd int turn = lock();
    return run_merge(HAND_OVER, NULL);
}

int pristine_refresh(void)
{
    scoped_fd int turn = lock();
    return run_merge(APPLY, NULL);
}
