/* Users and groups, read from the image's own files: a static program has no NSS. */
#include <grp.h>
#include <pwd.h>
#include <stdio.h>

#include "base/account.h"
#include "base/machine.h"

#define ONLY_ROOT "this host maps only root into guests; see `agentenv doctor`"

static bool parse_id(const char *word, unsigned *id)
{
    char *end;
    unsigned long number = strtoul(word, &end, 10);
    *id = (unsigned)number;
    return *word && !*end && number < UINT_MAX;
}

/* As in Docker, a number needs no entry. */
static bool find_user(const char *user, struct account *account)
{
    bool is_number = parse_id(user, &account->uid), found = false;
    FILE *file = fopen("/etc/passwd", "re");
    for (struct passwd *entry; !found && file && (entry = fgetpwent(file));) {
        if (is_number ? entry->pw_uid != account->uid : strcmp(entry->pw_name, user) != 0)
            continue;
        account->uid = entry->pw_uid;
        account->gid = entry->pw_gid;
        snprintf(account->name, sizeof account->name, "%s", entry->pw_name);
        snprintf(account->home, sizeof account->home, "%s", entry->pw_dir);
        found = true;
    }
    if (file)
        fclose(file);
    return found || is_number || !strcmp(user, "root");
}

/* A named group replaces all of the user's own. */
static bool find_groups(const char *group, struct account *account)
{
    if (*group && parse_id(group, &account->gid))
        return true;
    bool found = !*group;
    FILE *file = fopen("/etc/group", "re");
    for (struct group *entry; file && (entry = fgetgrent(file));) {
        if (!found && !strcmp(entry->gr_name, group)) {
            account->gid = entry->gr_gid;
            found = true;
        }
        for (char **member = entry->gr_mem; !*group && *member; member++)
            if (!strcmp(*member, account->name) && account->group_count < COUNT(account->groups))
                account->groups[account->group_count++] = entry->gr_gid;
    }
    if (file)
        fclose(file);
    return found;
}

/* `name` is USER or USER:GROUP, each a name or a number. */
int account_find(const char *name, struct account *account)
{
    char user[sizeof account->name];
    const char *colon = strchrnul(name, ':');
    snprintf(user, sizeof user, "%.*s", (int)(colon - name), name);
    *account = (struct account){.home = "/"};
    bool found = find_user(user, account) && find_groups(colon + !!*colon, account);
    if (!found)
        return fail_with(0, "become user %.80s: the image has no such account", name);
    if (machine.single_id && account->uid)
        return fail_with(0, "become user %.80s: " ONLY_ROOT, name);
    return 0;
}

int account_become(const char *name, struct account *account)
{
    if (setgroups(account->group_count, account->groups) || setgid(account->gid) ||
        setuid(account->uid))
        return fail("become user %.80s", name);
    if (getuid() != account->uid)
        return fail_with(0, "become user %.80s: " ONLY_ROOT, name);

    const char *home = getenv("HOME");
    if (account->uid && (!home || !strcmp(home, "/root")))
        setenv("HOME", account->home, 1);
    if (*account->name)
        setenv("USER", account->name, 1);
    return 0;
}

/* The command `as-user USER COMMAND...`. */
int as_user_main(char **words)
{
    struct account account;
    if (!words[0] || !words[1])
        return fail_with(0, "usage: as-user USER[:GROUP] COMMAND [ARGUMENT...]");
    if (account_find(words[0], &account) || account_become(words[0], &account))
        return -1;
    execvp(words[1], words + 1);
    return fail("%s", words[1]);
}
