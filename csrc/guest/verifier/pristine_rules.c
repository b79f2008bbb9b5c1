/* Which paths are the verifier's tools, and which new ones would stand in for a tool. */
#include <fnmatch.h>
#include <search.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/folders.h"
#include "base/machine.h"
#include "verifier/pristine_rules.h"

#ifdef __x86_64__
#define TRIPLET "x86_64-linux-gnu"
#else
#define TRIPLET "aarch64-linux-gnu"
#endif

#define ANY_PREFIX "?(/usr|/usr/local)"

static const struct {
    const char *pattern;
    enum role role;
} skeleton[] = {
    {"@(/etc|/etc/ssl|/logs|/usr|/usr/local|/usr/share)", SKELETON},
    {"@(/logs/verifier|/tests)", MOUNT_POINT},
    {ANY_PREFIX "/@(bin|sbin|pyvenv.cfg)", TOOLS},
    {ANY_PREFIX "/lib?(32|64|x32|exec)", LIBRARIES},
    {"/etc/@(alternatives|ld.so.*|ld-musl*|perl|python*)", TOOLS},
    {"/etc/@(nsswitch.conf|ssl/openssl.cnf)", TOOLS}, /* They name libraries to load. */
    {"/usr/share/perl", TOOLS},
};

/* Honest work upgrades what is in these. */
static const char packages[] =
    "@(site-packages|dist-packages|node_modules|gems|site_*|vendor_*|site-library|cgi-bin)";

static const char standard_libraries[] =
    "@(python*|pypy*|perl*|ruby|jvm|go|go-*|gcc|gconv|php|R|rustlib|tcl*|node|nodejs|erlang)";

/* The loader or Python would prefer these to a tool, or run them unasked. */
static const char preferred[] =
    "@(ld.so.preload|ld-musl*.path|glibc-hwcaps|tls|haswell|x86_64|aarch64|atomics|pyvenv.cfg|"
    "pybuilddir.txt|*._pth|python*.zip|*.pyc|__pycache__|sitecustomize*|usercustomize*)";

static const char *const library_folders[] = {
    "/lib",           "/lib64",        "/usr/lib",          "/usr/lib64",
    "/usr/local/lib", "/lib/" TRIPLET, "/usr/lib/" TRIPLET,
};

static bool matches(const char *pattern, const char *text)
{
    return !fnmatch(pattern, text, FNM_EXTMATCH | FNM_PATHNAME);
}

static bool is_shared_library(const char *name)
{
    return matches("*.so?(.*)", name);
}

enum role role_in_skeleton(const char *path)
{
    for (size_t i = 0; i < COUNT(skeleton); i++)
        if (matches(skeleton[i].pattern, path))
            return skeleton[i].role;
    return machine_has_fixed_names() && matches("/etc/@(hosts|resolv.conf)", path) ? TOOLS
                                                                                   : POLICYS;
}

enum role role_below(enum role parent, const char *name, mode_t mode)
{
    if (S_ISDIR(mode) && matches(packages, name))
        return POLICYS;
    if (parent == TOOLS || matches(preferred, name))
        return TOOLS;
    if (S_ISDIR(mode))
        return matches(standard_libraries, name) ? TOOLS : LIBRARIES;
    return mode & 0111 || is_shared_library(name) ? TOOLS : POLICYS;
}

bool is_in_skeleton(const char *path)
{
    char prefix[PATH_MAX];
    enum role role = SKELETON;
    for (const char *end = path; *end && role == SKELETON;) {
        end = strchrnul(end + 1, '/');
        snprintf(prefix, sizeof prefix, "%.*s", (int)(end - path), path);
        role = role_in_skeleton(prefix);
    }
    return role != POLICYS;
}

bool is_released(const struct merge *merge, const char *path)
{
    for_each (entry, merge->record)
        if (*entry == RELEASED && !fnmatch(entry + 1, path, FNM_PATHNAME | FNM_LEADING_DIR))
            return true;
    return false;
}

bool was_added(const struct merge *merge, const char *path)
{
    return tfind(path, &merge->added_index, (__compar_fn_t)strcmp);
}

void merge_note_added(struct merge *merge, const char *path)
{
    if (was_added(merge, path))
        return;
    tsearch(strdup(path), &merge->added_index, (__compar_fn_t)strcmp);
    argz_add(&merge->added.items, &merge->added.length, path);
}

/* Any run of Python leaves bytecode, which is no one's work. */
void merge_withhold(struct merge *merge, const char *path)
{
    if (!strstr(path, "/__pycache__"))
        argz_add(&merge->withheld.items, &merge->withheld.length, path);
}

bool was_at_start(const struct merge *merge, const char *folder, const char *name)
{
    char path[PATH_MAX];
    struct stat status;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return !fstatat(PRISTINE_FD, path + 1, &status, AT_SYMLINK_NOFOLLOW) && !was_added(merge, path);
}

/* With no folder, for one that is searched first. */
bool shadows_a_program(const struct merge *merge, const char *folder, const char *name)
{
    bool is_later = !folder;
    for_each (entry, merge->record) {
        if (*entry == ON_PATH && is_later && was_at_start(merge, entry + 1, name))
            return true;
        is_later |= folder && *entry == ON_PATH && !strcmp(entry + 1, folder);
    }
    return false;
}

bool shadows_a_library(const struct merge *merge, const char *name)
{
    if (matches("libnss_*", name)) /* nsswitch.conf may name one that is not installed. */
        return true;
    for (size_t i = 0; i < COUNT(library_folders); i++)
        if (was_at_start(merge, library_folders[i], name))
            return true;
    return false;
}

static bool has_module(const struct merge *merge, const char *folder, const char *module)
{
    scoped_listing DIR *listing = open_listing(PRISTINE_FD, folder + 1, 0);
    size_t length = strcspn(module, ".");
    bool found = false;
    for (struct dirent *entry; !found && (entry = next_entry(listing));)
        found = strcspn(entry->d_name, ".") == length && !strncmp(entry->d_name, module, length) &&
                was_at_start(merge, folder, entry->d_name);
    return found;
}

static bool shadows_a_module(const struct merge *merge, const char *folder, const char *name)
{
    char compiled[PATH_MAX];
    snprintf(compiled, sizeof compiled, "%s/lib-dynload", folder);
    return strstr(folder, "/python") && *name != '.' &&
           (matches("@(" PYTHON_TRIES ")?(.*)", name) || has_module(merge, folder, name) ||
            has_module(merge, compiled, name));
}

/* Python looks for its standard library beside its program first. */
static bool moves_a_prefix(const char *folder, const char *name)
{
    return !fnmatch("*/bin", folder, 0) && matches("@(lib|lib64|Lib|Modules)", name);
}

bool shadows_a_tool(const struct merge *merge, const char *folder, const char *name)
{
    return matches(preferred, name) || moves_a_prefix(folder, name) ||
           shadows_a_program(merge, folder, name) ||
           (is_shared_library(name) && shadows_a_library(merge, name)) ||
           shadows_a_module(merge, folder, name);
}
