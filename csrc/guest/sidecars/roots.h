#pragma once

#include "base/call.h"

int roots_add(struct call *call);
int roots_mount_image(struct call *call);
int roots_focus(struct call *call);
int roots_pack(struct call *call);
int roots_unpack(struct call *call);
bool roots_has(uint64_t number); /* of a sidecar */
/* For a sidecar's first process. The settings are those of a wire_sidecar. */
int roots_enter(unsigned number, const struct wire_sidecar *sidecar, const char *settings);
