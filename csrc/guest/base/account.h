#pragma once

#include "base/system.h"

struct account {
    uid_t uid;
    gid_t gid, groups[64];
    size_t group_count;
    char name[64], home[256];
};

int account_find(const char *name, struct account *account);
int account_become(const char *name, struct account *account);
int as_user_main(char **words);
