#pragma once

#include "base/call.h"

int readiness_await(struct call *call);
