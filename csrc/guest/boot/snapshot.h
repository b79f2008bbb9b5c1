#pragma once

#include "base/call.h"

int snapshot_count_processes(struct call *call);
int snapshot_freeze(struct call *call);
int snapshot_thaw(struct call *call);
int snapshot_renew_identity(struct call *call);
