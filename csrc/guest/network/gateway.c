/* Takes the TCP connections that leave a container, and passes each to the host with its target.
 *
 * Routes lead them to the gateway, a network namespace that owns every address. It needs neither
 * netfilter nor a tun device, which few hosts give to a user namespace. It cannot listen on every
 * port, so it watches for a SYN, opens that port, and has the SYN sent again. The kernel's reset to
 * the first is lost, since only a socket that is bound to a link can find the way back. */
#include <arpa/inet.h>
#include <linux/filter.h>
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <stdio.h>

#include "base/events.h"
#include "network/dns.h"
#include "network/egress.h"
#include "network/gateway.h"
#include "network/netlink.h"
#include "network/networks.h"
#include "network/origin.h"
#include "network/relay.h"

enum { MAX_PORTS = 128, MAX_LOOPBACK_PORTS = 64, BACKLOG = 128, DNS_PORT = 53 };

static struct listener {
    struct watch watch; /* first, so that it leads back here */
    unsigned network;
    uint16_t port;
} on_demand[MAX_PORTS], on_loopback[MAX_LOOPBACK_PORTS], proxy_port;

static struct watch syns[MAX_NETWORKS];

static void on_connection(struct watch *watch)
{
    struct listener *listener = (struct listener *)watch;
    struct sockaddr_in client, server;
    scoped_fd int fd =
        accept4(watch->fd, (struct sockaddr *)&client, &(socklen_t){sizeof client}, SOCK_CLOEXEC);
    /* Routes alone would leave it the proxy, loopback's ports and others' stand-ins. */
    if (egress_is_closed(listener->network) ||
        getsockname(fd, (struct sockaddr *)&server, &(socklen_t){sizeof server}))
        return;
    char origin = origin_of(listener->network, &client, &server);
    const char *host = dns_name_of(server.sin_addr.s_addr) ?: inet_ntoa(server.sin_addr);
    if (listener == &proxy_port)
        relay_pass(fd, origin, " proxy\n");
    else
        relay_pass(fd, origin, " connect %s %u\n", host, listener->port);
}

/* Both take a socket, which may be a failed call's -1. */
static int bound(int socket, in_addr_t host, uint16_t port)
{
    scoped_fd int fd = socket;
    struct sockaddr_in address = {AF_INET, htons(port), {host}, {0}};
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    return bind(fd, (struct sockaddr *)&address, sizeof address) ? -1 : steal_fd(&fd);
}

static int listen_with(struct listener *listener, int socket, in_addr_t host, uint16_t port)
{
    scoped_fd int fd = bound(socket, host, port);
    if (fd < 0 || listen(fd, BACKLOG))
        return fail("listen on port %u", port);
    listener->port = port;
    return events_add(&listener->watch, steal_fd(&fd), on_connection);
}

static const char *link_to(unsigned network)
{
    static char name[16];
    sprintf(name, "to%u", network);
    return name;
}

static int socket_towards(unsigned network, int type, int protocol)
{
    scoped_fd int fd = networks_socket(GATEWAY, type, protocol);
    const char *link = link_to(network);
    return setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, link, (socklen_t)strlen(link))
               ? -1
               : steal_fd(&fd);
}

/* A link leaves that to the hardware, which it does not have. */
static uint16_t checksum_of(const struct iphdr *ip, const uint8_t *segment, size_t length)
{
    uint64_t sum = (uint64_t)ip->saddr + ip->daddr + htons(IPPROTO_TCP) + htons((uint16_t)length);
    for (size_t i = 0; i < length; i++)
        sum += htons((uint16_t)(i % 2 ? segment[i] : segment[i] << 8));
    while (sum >> 16)
        sum = (sum & 0xFFFF) + (sum >> 16);
    return (uint16_t)~sum;
}

static void on_syn(struct watch *watch)
{
    static size_t oldest;
    union {
        struct iphdr ip;
        uint8_t bytes[2048];
    } packet;
    unsigned network = (unsigned)(watch - syns);
    ssize_t got = recv(watch->fd, &packet, sizeof packet, 0),
            start = got > 0 ? packet.ip.ihl * 4 : 0;
    if (got < start + (ssize_t)sizeof(struct tcphdr))
        return;
    struct tcphdr *tcp = (struct tcphdr *)(packet.bytes + start);
    for (struct listener *each = on_demand; each < on_demand + MAX_PORTS; each++)
        if (each->watch.on_ready && each->network == network && each->port == ntohs(tcp->dest))
            return;
    struct listener *listener = &on_demand[oldest++ % MAX_PORTS];
    if (listen_with(listener, socket_towards(network, SOCK_STREAM, 0), INADDR_ANY,
                    ntohs(tcp->dest)))
        return;
    listener->network = network;

    tcp->check = 0;
    tcp->check = checksum_of(&packet.ip, packet.bytes + start, (size_t)(got - start));
    scoped_fd int sender = networks_socket(network, SOCK_RAW, IPPROTO_RAW);
    struct sockaddr_in target = {.sin_family = AF_INET, .sin_addr.s_addr = packet.ip.daddr};
    sendto(sender, &packet, (size_t)got, 0, (struct sockaddr *)&target, sizeof target);
}

static int watch_syns(unsigned network)
{
    enum { FLAGS_OFFSET = 13 };
    struct sock_filter only_syns[] = {
        BPF_STMT(BPF_LDX | BPF_B | BPF_MSH, 0), /* the length of the IP header */
        BPF_STMT(BPF_LD | BPF_B | BPF_IND, FLAGS_OFFSET),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, TH_SYN, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, UINT16_MAX),
        BPF_STMT(BPF_RET | BPF_K, 0),
    };
    struct sock_fprog filter = {COUNT(only_syns), only_syns};
    scoped_fd int fd = socket_towards(network, SOCK_RAW, IPPROTO_TCP);
    if (setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter))
        return fail("watch for connections");
    return events_add(&syns[network], steal_fd(&fd), on_syn);
}

#define SETTINGS "/proc/sys/net/ipv4/conf/"

/* Every sender's address is the gateway's own too, and the DNS server's is one of loopback. */
static int set_up_gateways_end(unsigned network)
{
    return networks_enter(GATEWAY) || netlink_own_all_addresses() ||
           write_file(SETTINGS "all/rp_filter", "0") ||
           write_file(SETTINGS "default/rp_filter", "0") ||
           write_file(SETTINGS "all/accept_local", "1") ||
           write_file(SETTINGS "all/route_localnet", "1") || netlink_raise(link_to(network), 0, 0);
}

static int set_up_containers_end(unsigned network)
{
    in_addr_t address = htonl(STAND_INS + 2 + network);
    return networks_enter(network) || write_file(SETTINGS GATEWAY_LINK "/route_localnet", "1") ||
           netlink_raise(GATEWAY_LINK, address, address) ||
           netlink_add_route(GATEWAY_LINK, inet_addr(DNS_ADDRESS), 32) ||
           netlink_add_route(GATEWAY_LINK, htonl(STAND_INS), STAND_IN_BITS);
}

int gateway_join(unsigned network)
{
    if (syns[network].on_ready)
        return 0;
    if (networks_add_pair(network, GATEWAY_LINK, GATEWAY, link_to(network)) ||
        networks_leave(set_up_gateways_end(network) || set_up_containers_end(network)))
        return -1;
    int dns = bound(socket_towards(network, SOCK_DGRAM, 0), inet_addr(DNS_ADDRESS), DNS_PORT);
    return dns_serve(network, dns) || watch_syns(network) ? -1 : 0;
}

int gateway_listen_on_loopback(in_addr_t address, uint16_t port)
{
    struct listener *listener = port == WIRE_PROXY_PORT ? &proxy_port : on_loopback;
    if (listener == &proxy_port && listener->watch.on_ready)
        return 0;
    while (listener->watch.on_ready)
        if (++listener == on_loopback + MAX_LOOPBACK_PORTS)
            return fail_with(E2BIG, "listen on port %u", port);
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    return listen_with(listener, fd, address, port);
}

void gateway_close_loopback(void)
{
    for (size_t i = 0; i < MAX_LOOPBACK_PORTS; i++)
        events_remove(&on_loopback[i].watch);
}
