#pragma once

#include "base/call.h"

int egress_open(struct call *call);
int egress_add_network(struct call *call);
