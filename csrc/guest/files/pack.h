#pragma once

#include "base/call.h"

bool overlay_hides_lower(int parent, const char *path); /* for a folder of an upper layer */
int archive_pack(struct call *call);
int archive_pack_layer(struct call *call);
int archive_split(struct call *call);
int archive_remove_copied(void);
