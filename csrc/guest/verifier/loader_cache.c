/* Gives the verifier the policy's /etc/ld.so.cache, by which the loader finds new libraries, less
 * the entries that would lead it away from one that the episode started with. */
#include <stdio.h>

#include "verifier/loader_cache.h"

#define NAME "ld.so.cache"

enum { MAX_BYTES = 4 << 20 };

/* As glibc lays it out. Offsets count from the header, which an older format may precede. */
static const char magic[] = "glibc-ld.so.cache1.1";
struct header {
    char magic[sizeof magic - 1];
    uint32_t count, string_bytes, flags, extension, unused[3];
};
struct library {
    uint32_t flags, name, path, unused;
    uint64_t capabilities;
};

struct cache {
    char *bytes; /* NUL-ended */
    size_t length;
};

static struct cache read_cache(int etc)
{
    scoped_fd int fd = openat(etc, NAME, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    struct cache cache = {calloc(MAX_BYTES + 1, 1), 0};
    ssize_t got = cache.bytes ? read(fd, cache.bytes, MAX_BYTES) : -1;
    char *start = got > 0 ? memmem(cache.bytes, (size_t)got, magic, sizeof magic - 1) : NULL;
    if (start) {
        cache.length = (size_t)(cache.bytes + got - start);
        memmove(cache.bytes, start, cache.length + 1);
    }
    return cache;
}

static bool has_string(const struct cache *cache, const char *text)
{
    return cache->length && memmem(cache->bytes, cache->length, text, strlen(text) + 1);
}

static bool is_harmless(const struct merge *merge, const struct cache *then, const char *name,
                        const char *path)
{
    const char *ending = strrchr(path, '/');
    if (!ending || strcmp(ending + 1, name))
        return false;
    return has_string(then, path) || !(has_string(then, ending) || shadows_a_library(merge, name));
}

/* Returns how many entries it has dropped. */
static uint32_t filter(const struct merge *merge, const struct cache *then, struct cache *now)
{
    struct header *header = (struct header *)now->bytes;
    struct library *libraries = (struct library *)(header + 1);
    uint32_t kept = 0, count = header->count;
    for (uint32_t i = 0; i < count && (char *)&libraries[i + 1] <= now->bytes + now->length; i++) {
        struct library library = libraries[i];
        /* A string among the entries would change as they move. */
        size_t strings = sizeof *header + count * sizeof library;
        if (MIN(library.name, library.path) >= strings &&
            MAX(library.name, library.path) < now->length &&
            is_harmless(merge, then, now->bytes + library.name, now->bytes + library.path))
            libraries[kept++] = library;
    }
    header->count = kept;
    header->extension = 0;
    return count - kept;
}

int loader_cache_merge(struct merge *merge, int live_etc, int pristine_etc)
{
    struct cache then = read_cache(pristine_etc), now = read_cache(live_etc);
    scoped_memory char *old_bytes = then.bytes, *new_bytes = now.bytes;
    bool is_readable = now.length >= sizeof(struct header);
    if (!is_readable || filter(merge, &then, &now))
        merge_withhold(merge, "/etc/" NAME);
    if (!is_readable || merge->mode != APPLY)
        return 0;
    scoped_fd int fd =
        openat(pristine_etc, NAME "~", O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    if (write_all(fd, new_bytes, now.length) ||
        renameat(pristine_etc, NAME "~", pristine_etc, NAME))
        return fail("give the verifier /etc/" NAME);
    return 0;
}
