#pragma once

#include "base/call.h"

_Noreturn void layer_serve(int channel, int scratch);
int layer_seal(struct call *call);
