/* Takes the TCP connections that leave a container, and passes each to the host with its target.
 *
 * Routes lead them to the gateway, a network namespace that owns every address. It needs neither
 * netfilter nor a tun device, which few hosts give to a user namespace. It cannot listen on every
 * port, so it opens one when it sees a SYN for it. The kernel's reset to that is lost, since only a
 * socket that is bound to a link can find the way back.
 *
 * A listener takes only the SYNs that we send again, with a mark. Until then the client waits, so
 * we can see whose it is, and hold it back while the host is busy. */
#include <arpa/inet.h>
#include <linux/filter.h>
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <stdio.h>

#include "base/events.h"
#include "network/dns.h"
#include "network/gateway.h"
#include "network/netlink.h"
#include "network/networks.h"
#include "network/origin.h"
#include "network/relay.h"

enum { MAX_PORTS = 128, MAX_LOOPBACK_PORTS = 64, BACKLOG = 128, DNS_PORT = 53 };
enum {
    FLAGS_OFFSET = 13,
    MARK_OFFSET = 18
}; /* The mark is an urgent pointer, which means nothing. */

static struct listener {
    struct watch watch; /* first, so that it leads back here */
    unsigned network;
    in_addr_t host;
    uint16_t port;
    int ipv6; /* A socket that only holds the port of ::1, or 0 */
} on_demand[MAX_PORTS], on_loopback[1 + MAX_LOOPBACK_PORTS], *const proxy_port = on_loopback;

static struct watch syns[MAX_NETWORKS], loopback_syns;
static bool is_closed[MAX_NETWORKS];

void gateway_admit(unsigned network, bool has_way_out)
{
    is_closed[network] = !has_way_out;
}

static void on_connection(struct watch *watch)
{
    struct listener *listener = (struct listener *)watch;
    struct sockaddr_in client, server;
    scoped_fd int fd =
        accept4(watch->fd, (struct sockaddr *)&client, &(socklen_t){sizeof client}, SOCK_CLOEXEC);
    /* Routes alone would leave it the proxy, loopback's ports and others' stand-ins. */
    if (is_closed[listener->network] ||
        getsockname(fd, (struct sockaddr *)&server, &(socklen_t){sizeof server}))
        return;
    char origin = origin_recall(listener->network, &client, &server);
    const char *host = dns_name_of(server.sin_addr.s_addr) ?: inet_ntoa(server.sin_addr);
    if (listener == proxy_port)
        relay_pass(fd, origin, " proxy\n");
    else
        relay_pass(fd, origin, " connect %s %u\n", host, listener->port);
}

/* A raw socket's packets start with their IP header, and it gets only the unmarked SYNs. A listener
 * gets all others. */
static int filter_syns(int socket, bool is_raw)
{
    struct sock_filter steps[] = {
        BPF_STMT(is_raw ? BPF_LDX | BPF_B | BPF_MSH : BPF_LDX | BPF_IMM, 0),
        BPF_STMT(BPF_LD | BPF_B | BPF_IND, FLAGS_OFFSET),
        BPF_STMT(BPF_ALU | BPF_AND | BPF_K, TH_SYN | TH_ACK),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, TH_SYN, 0, 3),
        BPF_STMT(BPF_LD | BPF_H | BPF_IND, MARK_OFFSET),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 0, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, is_raw ? UINT32_MAX : 0),
        BPF_STMT(BPF_RET | BPF_K, is_raw ? 0 : UINT32_MAX),
    };
    struct sock_fprog filter = {COUNT(steps), steps};
    return setsockopt(socket, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter);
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
    if (filter_syns(fd, false) || listen(fd, BACKLOG))
        return fail("listen on port %u", port);
    listener->host = host;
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

static bool open_on_demand(unsigned network, uint16_t port)
{
    static size_t oldest;
    for (struct listener *each = on_demand; each < on_demand + MAX_PORTS; each++)
        if (each->watch.on_ready && each->network == network && each->port == port)
            return true;
    struct listener *listener = &on_demand[oldest++ % MAX_PORTS];
    if (listen_with(listener, socket_towards(network, SOCK_STREAM, 0), INADDR_ANY, port))
        return false;
    listener->network = network;
    return true;
}

static bool is_on_loopback(in_addr_t host, uint16_t port)
{
    for (struct listener *each = on_loopback; each < on_loopback + COUNT(on_loopback); each++)
        if (each->watch.on_ready && each->host == host && each->port == port)
            return true;
    return false;
}

/* If we drop it, the client sends it again in a second or more. */
static void on_syn(struct watch *watch)
{
    union {
        struct iphdr ip;
        uint8_t bytes[2048];
    } packet;
    unsigned network = watch == &loopback_syns ? 0 : (unsigned)(watch - syns);
    ssize_t got = recv(watch->fd, &packet, sizeof packet, 0),
            start = got > 0 ? packet.ip.ihl * 4 : 0;
    if (got < start + (ssize_t)sizeof(struct tcphdr))
        return;
    struct tcphdr *tcp = (struct tcphdr *)(packet.bytes + start);
    struct sockaddr_in client = {AF_INET, tcp->source, {packet.ip.saddr}, {0}},
                       server = {AF_INET, tcp->dest, {packet.ip.daddr}, {0}};
    bool is_ours = watch == &loopback_syns ? is_on_loopback(packet.ip.daddr, ntohs(tcp->dest))
                                           : open_on_demand(network, ntohs(tcp->dest));
    if (!is_ours || relay_is_busy())
        return;
    origin_remember(network, &client, &server);
    tcp->urg_ptr = 1;
    tcp->check = 0;
    tcp->check = checksum_of(&packet.ip, packet.bytes + start, (size_t)(got - start));
    scoped_fd int sender = networks_socket(network, SOCK_RAW, IPPROTO_RAW);
    sendto(sender, &packet, (size_t)got, 0, (struct sockaddr *)&server, sizeof server);
}

static int watch_syns(struct watch *watch, int socket)
{
    scoped_fd int fd = socket;
    return filter_syns(fd, true) ? fail("watch for connections")
                                 : events_add(watch, steal_fd(&fd), on_syn);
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
    if (dns_serve(network, dns))
        return -1;
    return watch_syns(&syns[network], socket_towards(network, SOCK_RAW, IPPROTO_TCP));
}

/* Clients of `localhost` try that first, where the policy could otherwise answer. */
static int hold_ipv6_port(uint16_t port)
{
    struct sockaddr_in6 address = {AF_INET6, htons(port), 0, IN6ADDR_LOOPBACK_INIT, 0};
    scoped_fd int fd = move_to_spare_fd(socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0));
    return bind(fd, (struct sockaddr *)&address, sizeof address) ? 0 : steal_fd(&fd);
}

int gateway_listen_on_loopback(in_addr_t address, uint16_t port)
{
    const int flags = SOCK_CLOEXEC | SOCK_NONBLOCK;
    if (is_on_loopback(address, port))
        return 0;
    if (!loopback_syns.on_ready &&
        watch_syns(&loopback_syns, socket(AF_INET, SOCK_RAW | flags, IPPROTO_TCP)))
        return -1;
    struct listener *listener = on_loopback;
    while (listener->watch.on_ready)
        if (++listener == on_loopback + COUNT(on_loopback))
            return fail_with(E2BIG, "listen on port %u", port);
    if (listen_with(listener, socket(AF_INET, SOCK_STREAM | flags, 0), address, port))
        return -1;
    listener->ipv6 = listener == proxy_port ? 0 : hold_ipv6_port(port);
    return 0;
}

void gateway_close_loopback(void)
{
    for (struct listener *each = proxy_port + 1; each < on_loopback + COUNT(on_loopback); each++) {
        if (each->watch.on_ready && each->ipv6)
            close(each->ipv6);
        events_remove(&each->watch);
    }
}
