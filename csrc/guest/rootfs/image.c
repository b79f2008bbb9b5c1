/* Attaches an image's layers as image/0, image/1 and so on in the staging directory, lowest first.
 * root.c stacks them. */
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include "base/folders.h"
#include "base/machine.h"
#include "rootfs/image.h"
#include "rootfs/mounts.h"

/* Makes the next one's folder. */
static const char *add_folder(void)
{
    static char path[32];
    snprintf(path, sizeof path, "image/%u", machine.image_folders);
    errno = E2BIG;
    return machine.image_folders++ == MAX_IMAGE_FOLDERS || mkdir(path, 0755) ? NULL : path;
}

/* They get a folder just below their layer's own, which decides how their parents look. */
static int add_whiteouts(int tree)
{
    FILE *list = fdopen(openat(tree, "removed", O_RDONLY | O_CLOEXEC), "r");
    if (!list)
        return -1;
    scoped_fd int stage = open(".", O_PATH | O_CLOEXEC);
    scoped_memory char *path = NULL;
    int result = 0;
    for (size_t size = 0, count = 0; !result && getdelim(&path, &size, '\0', list) > 0; count++) {
        const char *folder = count ? "." : add_folder();
        if (!folder || chdir(folder))
            result = -1;
        else if (mknod(path, S_IFCHR, 0))
            result = (make_parents(path), mknod(path, S_IFCHR, 0));
    }
    fclose(list);
    return result || fchdir(stage) ? -1 : 0;
}

static int add_tree(int base, const char *path)
{
    scoped_fd int tree = openat(base, path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (tree < 0 || add_whiteouts(tree))
        return -1;
    char files[48];
    snprintf(files, sizeof files, "/proc/self/fd/%d/files", tree);
    const char *folder = add_folder();
    return !folder || mount(files, folder, NULL, MS_BIND, NULL) || remount_read_only(folder) ? -1
                                                                                             : 0;
}

/* From folders of the host, as namespace/tree.py lays them out. Paths start at `base`. */
int image_attach_trees(int base, const char *const *trees, size_t count)
{
    umask(022);
    if (mkdir("image", 0755) || mount("image", "image", "tmpfs", 0, "mode=755,nr_inodes=0"))
        return fail("stage the image");
    for (size_t i = 0; i < count; i++)
        if (add_tree(base, trees[i]))
            return fail("stage the image's layer %zu", i);
    return remount_read_only("image") ? fail("seal the image") : 0;
}

static int add_device(const char *device)
{
    static const char *const types[] = {"erofs", "squashfs", "ext4"};
    const char *folder = add_folder(), *options = strstr(device, "pmem") ? "dax=always" : NULL;
    /* Without DAX, a pmem device still serves as a disk. */
    if (folder && options && !mount(device, folder, "erofs", MS_RDONLY | MS_SILENT, options))
        return 0;
    for (size_t i = 0; folder && i < COUNT(types); i++)
        if (!mount(device, folder, types[i], MS_RDONLY | MS_SILENT, NULL))
            return 0;
    return fail_with(
        0, "mount the root image, which is no squashfs, ext4 or erofs that this kernel has");
}

/* Each path is NUL-ended. */
int image_attach_devices(const char *paths, size_t length)
{
    mkdir("image", 0755);
    for (const char *path = paths; path < paths + length; path += strlen(path) + 1)
        if (add_device(path))
            return -1;
    return 0;
}
