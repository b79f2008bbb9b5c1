#pragma once

#include "base/call.h"

int archive_unpack(struct call *call);
int archive_unpack_as_user(struct call *call); /* It sets no owner, and replaces no directory. */
