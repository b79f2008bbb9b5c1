#pragma once

#include "base/call.h"

int driver_start(struct call *call);
int driver_drive(struct call *call);
