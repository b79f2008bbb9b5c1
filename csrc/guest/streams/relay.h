#pragma once

#include "base/call.h"

int relay_start(void);
void relay_open(void);
int relay_hand_over(struct call *call);
int relay_offer_sockets(struct call *call);
