/* Keeps each container's routes equal to what the host has listed. The host checks every connection
 * again, so these only let one that has no chance fail at once. */
#include <arpa/inet.h>
#include <stdio.h>

#include "network/dns.h"
#include "network/egress.h"
#include "network/gateway.h"
#include "network/netlink.h"
#include "network/networks.h"

static char *listed; /* as WIRE_EGRESS last had them */
static size_t listed_length;
static enum { ABSENT, OPEN, CLOSED } ways_out[GATEWAY];

static int change_routes(unsigned network, int (*change)(const char *, in_addr_t, unsigned))
{
    char address[INET_ADDRSTRLEN];
    unsigned bits;
    int result = networks_enter(network);
    for_each_string (entry, listed, listed_length)
        if (!result && sscanf(entry, "%15[0-9.]/%u", address, &bits) == 2)
            result = change(GATEWAY_LINK, inet_addr(address), bits);
    return networks_leave(result);
}

static int change_all_routes(int (*change)(const char *, in_addr_t, unsigned))
{
    for (unsigned network = 0; network < COUNT(ways_out); network++)
        if (ways_out[network] == OPEN && change_routes(network, change))
            return -1;
    return 0;
}

/* A port that the guest already uses stays its own, but for the proxy's clients. */
static void open_loopback(void)
{
    char address[INET_ADDRSTRLEN];
    uint16_t port;
    gateway_close_loopback();
    for_each_string (entry, listed, listed_length)
        if (sscanf(entry, "%15[0-9.]%*[ ]%hu", address, &port) == 2)
            gateway_listen_on_loopback(inet_addr(address), port);
}

int egress_open(struct call *call)
{
    size_t length = call->request.length;
    if (gateway_listen_on_loopback(htonl(INADDR_LOOPBACK), WIRE_PROXY_PORT))
        return -1;
    dns_forget_answers();
    if (!listed || length != listed_length || memcmp(listed, call->payload, length)) {
        change_all_routes(netlink_remove_route);
        free(listed);
        if (!(listed = malloc(length + 1)))
            return fail("keep the routes");
        memcpy(listed, call->payload, (listed_length = length) + 1);
        open_loopback();
    }
    if (gateway_join(0)) {
        call->reply.status = ENOTSUP;
        call->output = failure();
        call->reply.length = (uint32_t)MIN(strlen(failure()), call->request.reply_limit);
        return 0;
    }
    ways_out[0] = ways_out[0] ?: OPEN;
    return change_all_routes(netlink_add_route);
}

int egress_add_network(struct call *call)
{
    unsigned network = (unsigned)call->request.arg;
    if (network >= COUNT(ways_out) || !call->request.length)
        return fail_with(EBADMSG, "add a network");
    if (gateway_join(network))
        return -1;
    bool is_open = *call->payload, was_open = ways_out[network] == OPEN;
    ways_out[network] = is_open ? OPEN : CLOSED;
    gateway_admit(network, is_open);
    dns_set_names(network, call->payload + 1, call->request.length - 1, is_open);
    if (is_open == was_open)
        return 0;
    return change_routes(network, is_open ? netlink_add_route : netlink_remove_route);
}
