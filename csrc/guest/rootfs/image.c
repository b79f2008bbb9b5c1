/* Attaches the layers of a machine's images as image/0, image/1 and so on in the staging directory,
 * lowest first. The first image is the root's, and the others are for mounts and sidecars. */
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include "base/folders.h"
#include "rootfs/image.h"
#include "rootfs/mounts.h"

/* Each image's folders begin where those of the one before it end. */
static unsigned ends[WIRE_MAX_IMAGES], last_image;

bool image_has_others(void)
{
    return last_image;
}

int image_list_layers(uint64_t image, char list[IMAGE_LIST_BYTES])
{
    if (image > last_image)
        return fail_with(0, "find image %u", (unsigned)image);
    unsigned first = image ? ends[image - 1] : 0;
    *list = '\0';
    for (unsigned number = ends[image]; number-- > first;)
        list += sprintf(list, "image/%u%s", number, number > first ? ":" : "");
    return 0;
}

static int begin_image(void)
{
    if (last_image + 1 == COUNT(ends))
        return fail_with(E2BIG, "add an image");
    last_image++;
    ends[last_image] = ends[last_image - 1];
    return 0;
}

/* Makes the next one's folder. */
static const char *add_folder(void)
{
    static char path[32];
    snprintf(path, sizeof path, "image/%u", ends[last_image]);
    unsigned count = ends[last_image]++ - (last_image ? ends[last_image - 1] : 0);
    errno = E2BIG;
    return count == MAX_IMAGE_FOLDERS || mkdir(path, 0755) ? NULL : path;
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
int image_attach_trees(int base, const char *trees, size_t length)
{
    umask(022);
    if (mkdir("image", 0755) || mount("image", "image", "tmpfs", 0, "mode=755,nr_inodes=0") ||
        mkdir(EMPTY_LAYER, 0755))
        return fail("stage the image");
    for_each_string (tree, trees, length)
        if (*tree ? add_tree(base, tree) : begin_image())
            return fail("stage the image's layer %.200s", tree);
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

int image_attach_devices(const char *paths, size_t length)
{
    mkdir("image", 0755);
    mkdir(EMPTY_LAYER, 0755);
    for_each_string (path, paths, length)
        if (*path ? add_device(path) : begin_image())
            return -1;
    return 0;
}
