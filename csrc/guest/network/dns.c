/* Answers the containers' DNS queries: for each other's names, and for those that the host admits.
 *
 * Such a name gets a stand-in address that leads to the gateway, so the host connects by name, and
 * a guest never learns a real address. The table is here because it must go into a VM's clones. */
#include <arpa/inet.h>
#include <arpa/nameser.h>
#include <ctype.h>
#include <fnmatch.h>
#include <strings.h>

#include "base/events.h"
#include "network/dns.h"
#include "network/networks.h"
#include "network/origin.h"
#include "network/relay.h"
#include "rootfs/network.h"

enum { FIRST_STAND_IN = 256, MAX_STAND_INS = 16384, MAX_PENDING = 256, MAX_NAME = 253 };

static struct server {
    struct watch watch; /* first, so that it leads back here */
    char *names;
    size_t names_length;
    bool is_closed;
} servers[MAX_NETWORKS];

static struct query {
    struct watch watch; /* for the host's answer */
    struct server *server;
    struct sockaddr_in client;
    uint8_t packet[NS_PACKETSZ];
    size_t length; /* up to the end of its question */
    char name[MAX_NAME + 2];
    unsigned origin_bit;
} pending[MAX_PENDING];

static struct stand_in {
    char *name;
    unsigned admitted; /* a bit for each origin, which then need not wait for the host */
} stand_ins[MAX_STAND_INS];
static bool has_admitted;

const char *dns_name_of(in_addr_t address)
{
    uint32_t index = ntohl(address) - STAND_INS - FIRST_STAND_IN;
    return index < MAX_STAND_INS ? stand_ins[index].name : NULL;
}

void dns_forget_answers(void)
{
    for (size_t i = 0; has_admitted && i < MAX_STAND_INS; i++)
        if (stand_ins[i].admitted)
            stand_ins[i].admitted = 0;
    has_admitted = false;
}

/* Its own, or a free one, or else one to take over. They follow from its hash, so that an address
 * in a snapshot's files does not come to mean another name. */
static struct stand_in *stand_in_for(const char *name)
{
    uint32_t hash = 2166136261; /* FNV-1a */
    for (const char *at = name; *at; at++)
        hash = (hash ^ (uint8_t)*at) * 16777619;
    struct stand_in *each = NULL;
    for (unsigned step = 0; step < 16; step++)
        if (!(each = &stand_ins[(hash + step) % MAX_STAND_INS])->name || !strcmp(each->name, name))
            break;
    return each;
}

static bool is_admitted(const struct query *query)
{
    const struct stand_in *known = stand_in_for(query->name);
    return known->admitted & query->origin_bit && !strcmp(known->name, query->name);
}

static in_addr_t admit(const struct query *query)
{
    struct stand_in *its = stand_in_for(query->name);
    if (!its->name || strcmp(its->name, query->name)) {
        free(its->name);
        *its = (struct stand_in){strdup(query->name), 0};
    }
    its->admitted |= its->name ? query->origin_bit : 0;
    has_admitted = true;
    return htonl(STAND_INS + FIRST_STAND_IN + (uint32_t)(its - stand_ins));
}

static bool parse(struct query *query, size_t size)
{
    const uint8_t *at = query->packet + NS_HFIXEDSZ, *end = query->packet + size;
    char *name = query->name;
    for (; at < end && *at; *name++ = '.') {
        size_t length = *at++;
        if (length > NS_MAXLABEL || at + length >= end || name + length > query->name + MAX_NAME)
            return false;
        for (; length--; at++)
            *name++ = isgraph(*at) && *at != '.' ? (char)tolower(*at) : '?';
    }
    name[name > query->name ? -1 : 0] = '\0';
    query->length = (size_t)(at - query->packet) + 1 + NS_QFIXEDSZ;
    return query->length <= size;
}

/* With no address, there is no such name. It has no records but that address. */
static void answer(struct query *query, in_addr_t address)
{
    /* The question's name, type A, class IN, and a second to live. */
    static const uint8_t record[] = {0xC0, NS_HFIXEDSZ, 0, ns_t_a, 0, ns_c_in, 0, 0, 0, 1, 0, 4};
    uint8_t *packet = query->packet, *end = packet + query->length;
    bool has_record = address && end[-4] == 0 && end[-3] == ns_t_a;
    const uint8_t header[NS_HFIXEDSZ - 2] = {0x80 | (packet[2] & 1),
                                             0x80 | (address ? ns_r_noerror : ns_r_nxdomain),
                                             0,
                                             1,
                                             0,
                                             has_record};
    memcpy(packet + 2, header, sizeof header);
    if (has_record)
        end = mempcpy(mempcpy(end, record, sizeof record), &address, sizeof address);
    sendto(query->server->watch.fd, packet, (size_t)(end - packet), 0,
           (struct sockaddr *)&query->client, sizeof query->client);
}

static void on_hosts_answer(struct watch *watch)
{
    struct query *query = (struct query *)watch;
    char verdict = 0;
    if (recv(watch->fd, &verdict, 1, MSG_DONTWAIT) < 0 && errno == EAGAIN)
        return;
    events_remove(watch);
    answer(query, verdict == 'y' ? admit(query) : 0);
}

static int ask_host(struct query *query, char origin)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return -1;
    scoped_fd int ours = ends[0], theirs = ends[1];
    if (relay_pass(theirs, origin, " resolve %s\n", query->name))
        return -1;
    return events_add(&query->watch, steal_fd(&ours), on_hosts_answer);
}

static in_addr_t own_address(const struct server *server, const char *name)
{
    size_t length = strlen(name);
    for_each_string (entry, server->names, server->names_length)
        if (!strncasecmp(entry, name, length) && entry[length] == ' ')
            return inet_addr(entry + length + 1);
    bool is_ours =
        length == strlen(host_name()) && !strncmp(name, HOST_PREFIX, strlen(HOST_PREFIX));
    return is_ours && server == servers ? inet_addr(HOST_ADDRESS) : 0;
}

/* The oldest query gives way to it, and its client asks again. */
static void on_query(struct watch *watch)
{
    static size_t next;
    struct query *query = &pending[next];
    events_remove(&query->watch);
    query->server = (struct server *)watch;
    ssize_t got = recvfrom(watch->fd, query->packet, sizeof query->packet, 0,
                           (struct sockaddr *)&query->client, &(socklen_t){sizeof query->client});
    if (got < NS_HFIXEDSZ || query->packet[2] & 0x80 || !parse(query, (size_t)got))
        return;
    in_addr_t address = own_address(query->server, query->name);
    if (address || query->server->is_closed || !fnmatch("*.arpa", query->name, 0)) {
        answer(query, address);
        return;
    }
    char origin = origin_of((unsigned)(query->server - servers), &query->client, NULL);
    query->origin_bit = 1U << (origin - WIRE_FROM_POLICY);
    if (is_admitted(query))
        answer(query, admit(query));
    else if (!ask_host(query, origin))
        next = (next + 1) % MAX_PENDING;
    else if (!relay_is_busy())
        answer(query, 0);
}

int dns_serve(unsigned network, int socket)
{
    return events_add(&servers[network].watch, socket, on_query);
}

void dns_set_names(unsigned network, const char *names, size_t length, bool asks_host)
{
    struct server *server = &servers[network];
    free(server->names);
    server->names = calloc(1, length + 1);
    server->names_length = server->names ? length : 0;
    server->is_closed = !asks_host;
    if (server->names)
        memcpy(server->names, names, length);
}
