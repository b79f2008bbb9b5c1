#pragma once

#include <netinet/in.h>

#include "base/system.h"

#define DNS_ADDRESS "127.0.0.11" /* Docker's, which servers' settings often name */

/* A range that is set aside for benchmarks. Its first 256 addresses are for the gateway's links. */
enum { STAND_IN_BITS = 16 };
#define STAND_INS 0xC6120000U /* 198.18.0.0 */

int dns_serve(unsigned network, int socket); /* It takes the socket, which may be -1. */
/* Each is "NAME ADDRESS", and NUL-ended. Unless it `asks_host`, there are no other names. */
void dns_set_names(unsigned network, const char *names, size_t length, bool asks_host);
void dns_forget_answers(void);              /* of the host's, whose rules may have changed */
const char *dns_name_of(in_addr_t address); /* that it stands in for, or NULL */
