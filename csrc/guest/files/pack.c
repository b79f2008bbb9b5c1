/* Turns a path into records, or all of a machine's changes: its overlay's upper layer, /dev/shm,
 * and what pristine.c has recorded. */
#include <argz.h>
#include <search.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>

#include "base/folders.h"
#include "base/machine.h"
#include "container/disk_limit.h"
#include "files/pack.h"
#include "rootfs/paths.h"

/* What remains of the walk is a stack, so that a reply can stop anywhere in it. */
struct step {
    int kind;         /* a wire_record_kind, or UNVISITED */
    char *source;     /* absolute, or relative to the scratch space */
    const char *path; /* as the guest sees it */
    struct stat status;
    char *name; /* of an attribute, or of the file that a hard link leads to */
};

enum {
    UNVISITED = -1
}; /* It stands for an entry's steps, which are planned when its turn comes. */

static struct step *steps;
static size_t step_count, step_capacity;
static off_t next_offset;

/* The first name of a file that has several. */
struct original {
    dev_t device;
    ino_t inode;
    char path[];
};

static void *originals;

/* Of a split: the sources that are sent as records, and the size of those that stay. */
static char *copied;
static size_t copied_length;
static uint64_t shared_bytes;

static char chunk[WIRE_CHUNK];
static size_t chunk_length;

/* A snapshot's chunks end where its files' names and sizes say, within about this many bytes, and
 * its time stamps come last. So equal files give equal chunks, which a save stores only once. */
enum { STABLE_CHUNK_BYTES = 128 << 10, ENTRY_BYTES = 256 };
static bool has_stable_chunks, postpones, must_cut;
static struct step *postponed;
static size_t postponed_count, postponed_capacity;

static const char *guests_path(const char *source, char path[2 * PATH_MAX])
{
    const char *parent = *source == 's' ? "/dev/shm" : *source == 'p' ? PRISTINE_LINK : "";
    snprintf(path, 2 * PATH_MAX, "%s%s", parent, source + strcspn(source, "/"));
    return path;
}

static int make_room(struct step **list, size_t count, size_t *capacity)
{
    if (count < *capacity)
        return 0;
    struct step *grown = reallocarray(*list, 2 * count + 64, sizeof *grown);
    if (!grown)
        return fail("list the changed files");
    *list = grown;
    *capacity = 2 * count + 64;
    return 0;
}

/* The step comes before all that are planned already. */
static int plan(int kind, const char *source, const struct stat *status, const char *name)
{
    if (make_room(&steps, step_count, &step_capacity))
        return -1;
    char *texts, path[2 * PATH_MAX];
    if (asprintf(&texts, "%s%c%s%c%s", source, 0, guests_path(source, path), 0, name) < 0)
        return fail("list the changed files");
    char *its_path = texts + strlen(texts) + 1;
    steps[step_count++] =
        (struct step){kind, texts, its_path, *status, its_path + strlen(its_path) + 1};
    return 0;
}

static int plan_visit(const char *source)
{
    return plan(UNVISITED, source, &(struct stat){0}, "");
}

static int compare_originals(const void *one, const void *other)
{
    return memcmp(one, other, offsetof(struct original, path));
}

/* Returns the name under which the file was first seen. */
static const char *first_name(const char *path, const struct stat *status)
{
    struct original *file = malloc(sizeof *file + strlen(path) + 1);
    if (!file)
        return NULL;
    *file = (struct original){status->st_dev, status->st_ino};
    strcpy(file->path, path);
    struct original **first = tsearch(file, &originals, compare_originals);
    if (!first || *first != file)
        free(file);
    return first ? (*first)->path : NULL;
}

static int open_source(const char *source)
{
    /* The program `files` has no scratch space, and may not own the file. */
    int flags = O_RDONLY | O_NONBLOCK | O_CLOEXEC | (machine.scratch < 0 ? 0 : O_NOATIME);
    return openat(machine.scratch, source, flags);
}

/* A regular file's extended attributes that are its user's, and not the overlay's. */
static int plan_attributes(const char *source, const struct stat *status)
{
    static char names[XATTR_LIST_MAX];
    scoped_fd int fd = open_source(source);
    ssize_t length = flistxattr(fd, names, sizeof names);
    for (char *name = NULL; length > 0 && (name = argz_next(names, (size_t)length, name));) {
        if (strncmp(name, "user.", 5) || !strncmp(name, "user.overlay.", 13))
            continue;
        if (plan(WIRE_RECORD_ATTRIBUTE, source, status, name))
            return -1;
    }
    return 0;
}

static int plan_file(const char *source, const struct stat *status)
{
    if (status->st_nlink > 1) {
        char path[2 * PATH_MAX];
        const char *first = first_name(guests_path(source, path), status);
        if (!first)
            return fail("list the hard links");
        if (strcmp(first, path))
            return plan(WIRE_RECORD_HARDLINK, source, status, first);
    }
    if (plan(WIRE_RECORD_FINISH, source, status, "") ||
        (S_ISREG(status->st_mode) &&
         (plan_attributes(source, status) || plan(WIRE_RECORD_DATA, source, status, ""))))
        return -1;
    return plan(WIRE_RECORD_CREATE, source, status, "");
}

static int plan_children(const char *source, int (*plan_child)(const char *))
{
    scoped_entries struct entries entries = read_entries(machine.scratch, source, false);
    if (entries.count < 0)
        return fail("list %s", source);
    for (int i = entries.count; i--;) {
        scoped_memory char *child = NULL;
        if (asprintf(&child, "%s/%s", source, entries.items[i]->d_name) < 0)
            return fail("list");
        if (plan_child(child))
            return -1;
    }
    return 0;
}

bool overlay_hides_lower(int parent, const char *path)
{
    scoped_fd int fd = openat(parent, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    const char *name = machine.owns_kernel ? "trusted.overlay.opaque" : "user.overlay.opaque";
    char value;
    return (fgetxattr(fd, name, &value, 1) == 1 && value == 'y') ||
           (machine.owns_kernel && fgetxattr(fd, "trusted.overlay.redirect", NULL, 0) >= 0);
}

static bool is_kernels(const char *source)
{
    return !strcmp(source, "upper/dev") || !strcmp(source, "upper/proc") ||
           (!strcmp(source, "upper/sys") && !machine.has_plain_sys);
}

static int plan_entry(const char *source)
{
    struct stat status;
    if (is_kernels(source))
        return 0;
    if (fstatat(machine.scratch, source, &status, AT_SYMLINK_NOFOLLOW))
        return fail("read %.200s", source);
    if (S_ISCHR(status.st_mode)) /* a whiteout */
        return plan(WIRE_RECORD_REMOVE, source, &status, "");
    if (!S_ISDIR(status.st_mode))
        return plan_file(source, &status);
    if (plan(WIRE_RECORD_FINISH, source, &status, "") || plan_children(source, plan_visit) ||
        plan(WIRE_RECORD_CREATE, source, &status, ""))
        return -1;
    bool is_new = *source != '/' && overlay_hides_lower(machine.scratch, source);
    return is_new ? plan(WIRE_RECORD_REMOVE, source, &status, "") : 0;
}

/* Those that no layer holds. */
static int plan_other_changes(void)
{
    bool is_recorded =
        machine.has_pristine && !faccessat(machine.scratch, "pristine" RECORD_PATH, F_OK, 0);
    if (is_recorded && plan_children("pristine", plan_visit))
        return -1;
    return plan_children("shm", plan_visit);
}

static void drop_step(void)
{
    free(steps[--step_count].source);
    next_offset = 0;
}

static int postpone_next(void)
{
    if (make_room(&postponed, postponed_count, &postponed_capacity))
        return -1;
    postponed[postponed_count++] = steps[--step_count];
    return 0;
}

/* Once the stack is empty, they become the stack. Returns whether there are any. */
static bool resume_postponed(void)
{
    if (!postponed_count)
        return false;
    free(steps);
    steps = postponed, step_count = postponed_count, step_capacity = postponed_capacity;
    postponed = NULL, postponed_count = postponed_capacity = 0;
    for (size_t low = 0, high = step_count - 1; low < high; low++, high--) {
        struct step lower = steps[low];
        steps[low] = steps[high];
        steps[high] = lower;
    }
    postpones = false;
    must_cut = true;
    return true;
}

static void forget_plan(void)
{
    while (step_count || resume_postponed())
        drop_step();
    has_stable_chunks = postpones = must_cut = false;
    tdestroy(originals, free);
    originals = NULL;
}

/* Reads the file's next extent, so that holes stay holes. */
static ssize_t read_extent(const struct step *step, char *data, size_t room, int64_t *offset)
{
    scoped_fd int fd = open_source(step->source);
    if (fd < 0)
        return -1;
    off_t start = lseek(fd, next_offset, SEEK_DATA);
    if (start < 0)
        return errno == ENXIO ? 0 : -1;
    size_t extent = (size_t)(lseek(fd, start, SEEK_HOLE) - start);
    ssize_t got = pread(fd, data, MIN(room, extent), start);
    *offset = start;
    next_offset = start + got;
    return got;
}

static ssize_t read_attribute(const struct step *step, char *data)
{
    scoped_fd int fd = open_source(step->source);
    char *value = stpcpy(data, step->name) + 1;
    ssize_t length = fgetxattr(fd, step->name, value, XATTR_SIZE_MAX);
    return length < 0 ? -1 : value + length - data;
}

static int visit_next(void)
{
    scoped_memory char *source = steps[--step_count].source;
    return plan_entry(source);
}

static int emit_next(void)
{
    const struct step *step = &steps[step_count - 1];
    const struct stat *status = &step->status;
    struct wire_record record = {(uint32_t)step->kind,
                                 status->st_mode,
                                 status->st_uid,
                                 status->st_gid,
                                 (uint32_t)strlen(step->path),
                                 0,
                                 status->st_size};
    char *data = mempcpy(chunk + chunk_length + sizeof record, step->path, record.path_length);
    size_t room = (size_t)(chunk + sizeof chunk - data);

    ssize_t length = 0;
    if (step->kind == WIRE_RECORD_DATA)
        length = read_extent(step, data, room, &record.number);
    else if (step->kind == WIRE_RECORD_ATTRIBUTE)
        length = read_attribute(step, data);
    else if (step->kind == WIRE_RECORD_HARDLINK)
        length = stpcpy(data, step->name) - data;
    else if (step->kind == WIRE_RECORD_FINISH)
        record.number = (int64_t)((uint64_t)status->st_mtim.tv_sec * 1000000000 +
                                  (uint64_t)status->st_mtim.tv_nsec);
    else if (step->kind == WIRE_RECORD_CREATE && S_ISLNK(status->st_mode))
        length = readlinkat(machine.scratch, step->source, data, room);
    if (length < 0)
        return fail("read %.200s", step->path);

    if (step->kind != WIRE_RECORD_DATA || length) {
        record.data_length = (uint32_t)length;
        memcpy(chunk + chunk_length, &record, sizeof record);
        chunk_length = (size_t)(data + length - chunk);
    }
    if (step->kind != WIRE_RECORD_DATA || !length)
        drop_step();
    return 0;
}

static bool has_room_for(const struct step *step)
{
    size_t value = step->kind == WIRE_RECORD_ATTRIBUTE ? XATTR_SIZE_MAX : 0;
    return sizeof chunk - chunk_length > 4 * PATH_MAX + value;
}

static int64_t data_bytes(const struct step *step)
{
    const struct stat *status = &step->status;
    bool has_data = step->kind == WIRE_RECORD_CREATE && S_ISREG(status->st_mode);
    return has_data ? MIN(status->st_size, status->st_blocks * 512) : 0;
}

/* The larger a file, the likelier it starts a chunk. */
static bool starts_chunk(const struct step *step)
{
    uint32_t hash = 2166136261; /* FNV-1a */
    for (const char *letter = step->path; *letter; letter++)
        hash = (hash ^ (uint8_t)*letter) * 16777619;
    return must_cut || hash % STABLE_CHUNK_BYTES < ENTRY_BYTES + data_bytes(step);
}

static int emit_chunk(struct call *call)
{
    chunk_length = 0;
    while ((step_count || resume_postponed()) && has_room_for(&steps[step_count - 1])) {
        const struct step *step = &steps[step_count - 1];
        bool is_entry = step->kind == WIRE_RECORD_CREATE || step->kind == WIRE_RECORD_FINISH;
        if (postpones && step->kind == WIRE_RECORD_FINISH) {
            if (postpone_next())
                return -1;
            continue;
        }
        if (has_stable_chunks && is_entry) {
            if (chunk_length && starts_chunk(step))
                break;
            must_cut = data_bytes(step) >= STABLE_CHUNK_BYTES;
        }
        if (step->kind == UNVISITED ? visit_next() : emit_next())
            return -1;
    }

    call->output = chunk;
    call->reply.length = (uint32_t)chunk_length;
    if (step_count)
        call->reply.flags = WIRE_MORE;
    else
        forget_plan();
    return 0;
}

static int plan_paths(const char *paths, size_t length)
{
    struct stat status;
    for_each_string (path, paths, length)
        if (!lstat(path, &status) && plan_visit(path))
            return -1;
    return 0;
}

int archive_pack(struct call *call)
{
    if (!call->request.arg) {
        forget_plan();
        has_stable_chunks = postpones = !*call->payload && !machine.owns_kernel;
        if (*call->payload ? plan_paths(call->payload, call->request.length)
                           : plan_other_changes() || plan_children("upper", plan_visit))
            return -1;
    }
    return emit_chunk(call);
}

int archive_pack_layer(struct call *call)
{
    if (!call->request.arg) {
        forget_plan();
        has_stable_chunks = postpones = true;
        if (plan_children("upper", plan_visit))
            return -1;
    }
    return emit_chunk(call);
}

/* The overlay counts no links of a directory that a lower layer has too. */
static bool is_merged(const char *source)
{
    struct stat status;
    return !lstat(source + strlen("upper"), &status) && status.st_nlink == 1;
}

/* Plans what would behave differently in a lower layer: a new directory, which could no longer be
 * renamed, and hard links, which would come apart.  */
static int plan_unshared(const char *source)
{
    struct stat status;
    if (is_kernels(source))
        return 0;
    if (fstatat(machine.scratch, source, &status, AT_SYMLINK_NOFOLLOW))
        return fail("read %.200s", source);
    if (S_ISDIR(status.st_mode) && is_merged(source)) {
        size_t before = step_count;
        if (plan(WIRE_RECORD_FINISH, source, &status, "") || plan_children(source, plan_unshared))
            return -1;
        if (step_count == before + 1)
            drop_step();
        return 0;
    }
    if (!S_ISDIR(status.st_mode) && status.st_nlink == 1) {
        shared_bytes += (uint64_t)MAX(status.st_blocks * 512, getpagesize());
        return 0;
    }
    if (argz_add(&copied, &copied_length, source))
        return fail("list the changed files");
    return plan_visit(source);
}

/* The overlay needs attributes for that, which a tmpfs has only from Linux 6.6. */
static bool can_remove_lower_folders(void)
{
    scoped_fd int upper = openat(machine.scratch, "upper", O_RDONLY | O_CLOEXEC);
    return fgetxattr(upper, "user.overlay.opaque", NULL, 0) >= 0 || errno == ENODATA;
}

int archive_split(struct call *call)
{
    forget_plan();
    copied_length = shared_bytes = 0;
    struct statvfs space;
    if (fstatvfs(machine.scratch, &space))
        return fail("measure the changes");
    uint64_t room =
        machine.disks ? (uint64_t)machine.disk_mib << 20 : space.f_blocks * space.f_bsize;
    uint64_t used =
        machine.disks ? (uint64_t)disk_limit_measure() : room - space.f_bfree * space.f_bsize;
    /* Shared files leave more room, which a task about a full disk would notice. */
    bool is_all = call->request.arg == WIRE_SPLIT_ALL, is_full = 2 * used > room;
    if (!machine.may_seal || machine.has_plain_sys ||
        (is_all ? !can_remove_lower_folders() : is_full))
        return fail_with(ENOTSUP, "share the changes");
    if (plan_other_changes())
        return -1;
    if (is_all)
        shared_bytes = used;
    else if (plan_children("upper", plan_unshared))
        return -1;
    call->reply.arg = shared_bytes;
    return 0;
}

/* After it, the machine's own root is in pieces. */
int archive_remove_copied(void)
{
    if (fchdir(machine.scratch))
        return fail("enter the scratch space");
    int result = 0;
    for (char *path = NULL; !result && (path = argz_next(copied, copied_length, path));)
        result = remove_tree(path) ? fail("remove %.200s", path) : 0;
    return chdir("/") ? fail("leave the scratch space") : result;
}
