#pragma once

#include "base/call.h"

int names_list(struct call *call);
