/* Lists the names in one folder: all of them, or those that the overlay's upper layers have. From
 * these the host tells where two machines of one image can differ, and reads nothing else. */
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/folders.h"
#include "base/machine.h"
#include "files/files.h"
#include "files/names.h"
#include "files/pack.h"

static int listed = -1;

static int add_names(FILE *list, int parent, const char *path, bool is_upper)
{
    scoped_listing DIR *listing = open_listing(parent, path, O_NOFOLLOW);
    if (!listing)
        return errno == ENOENT ? 0 : -1;
    for (struct dirent *entry; (errno = 0, entry = next_entry(listing));) {
        struct stat status = {.st_mode = DTTOIF(entry->d_type)};
        if (entry->d_type == DT_UNKNOWN &&
            fstatat(dirfd(listing), entry->d_name, &status, AT_SYMLINK_NOFOLLOW))
            return -1;
        bool is_folder = S_ISDIR(status.st_mode) &&
                         !(is_upper && overlay_hides_lower(dirfd(listing), entry->d_name));
        fprintf(list, "%s%s%c", entry->d_name, is_folder ? "/" : "", 0);
    }
    return errno ? -1 : 0;
}

/* Whether a layer of changes leaves the image's folder of this path in sight. */
static bool shows_lower(int changes, char *path)
{
    for (char *end = path; *end;) {
        char was = *(end = strchrnul(end + 1, '/'));
        *end = '\0';
        bool hides = overlay_hides_lower(changes, path + 1);
        *end = was;
        if (hides)
            return false;
    }
    return true;
}

static int add_changed_names(FILE *list, int folder, char *path)
{
    struct stat root, status;
    if (stat("/", &root) || fstat(folder, &status))
        return -1;
    for (size_t i = 0; i < machine.change_count; i++) {
        if (status.st_dev != root.st_dev || !shows_lower(machine.changes[i], path))
            return errno = EXDEV, -1;
        if (add_names(list, machine.changes[i], path + 1, true))
            return -1;
    }
    return 0;
}

static int write_list(char *path, bool only_changed)
{
    scoped_fd int folder =
        open_resolving(AT_FDCWD, path, O_PATH | O_DIRECTORY | O_CLOEXEC, 0, NO_SYMLINKS);
    close_and_clear(&listed);
    if (folder < 0 || (listed = memfd_create("names", MFD_CLOEXEC)) < 0)
        return -1;
    FILE *list = fdopen(fcntl(listed, F_DUPFD_CLOEXEC, 0), "w");
    if (!list)
        return -1;
    int result =
        only_changed ? add_changed_names(list, folder, path) : add_names(list, folder, ".", false);
    return fclose(list) ? -1 : result;
}

int names_list(struct call *call)
{
    if (!call->request.arg && write_list(call->payload, call->request.op == WIRE_CHANGED_NAMES))
        return fail("list %.200s", call->payload);
    int result = file_read_chunk(listed, "the list of names", call);
    if (!call->reply.flags)
        close_and_clear(&listed);
    return result;
}
