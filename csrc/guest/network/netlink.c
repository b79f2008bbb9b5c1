/* Makes point-to-point links, with their addresses and routes. */
#include <net/if.h>

#include <linux/rtnetlink.h>
#include <linux/veth.h>

#include "network/netlink.h"

/* With the same address at both ends, a link needs no ARP. */
static const uint8_t hardware_address[] = {0x02, 0, 0, 0, 0, 1};

static struct {
    struct nlmsghdr header;
    char bytes[512];
} message;

static char *message_end(void)
{
    return (char *)&message + message.header.nlmsg_len;
}

static void append(const void *data, size_t size)
{
    memcpy(message_end(), data, size);
    message.header.nlmsg_len += (uint32_t)NLMSG_ALIGN(size);
}

static void begin(uint16_t type, uint16_t flags, const void *header, size_t size)
{
    memset(&message, 0, sizeof message);
    message.header = (struct nlmsghdr){NLMSG_HDRLEN, type, NLM_F_REQUEST | NLM_F_ACK | flags, 0, 0};
    append(header, size);
}

static struct rtattr *add(unsigned short type, const void *data, size_t size)
{
    struct rtattr *attribute = (struct rtattr *)message_end();
    append(&(struct rtattr){(unsigned short)RTA_LENGTH(size), type}, sizeof *attribute);
    append(data, size);
    return attribute;
}

static void add_number(unsigned short type, uint32_t number)
{
    add(type, &number, sizeof number);
}

/* It then holds all that was added after it. */
static void end_nested(struct rtattr *attribute)
{
    attribute->rta_len = (unsigned short)(message_end() - (char *)attribute);
}

static int request(void)
{
    scoped_fd int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
    if (send(fd, &message, message.header.nlmsg_len, 0) < 0 ||
        recv(fd, &message, sizeof message, 0) < 0)
        return -1;
    errno = -((struct nlmsgerr *)message.bytes)->error;
    return errno ? -1 : 0;
}

static void describe_end(const char *name)
{
    add(IFLA_IFNAME, name, strlen(name) + 1);
    add(IFLA_ADDRESS, hardware_address, sizeof hardware_address);
    add_number(IFLA_NUM_TX_QUEUES, 1); /* or else there is one for each of the host's CPUs */
    add_number(IFLA_NUM_RX_QUEUES, 1);
}

int netlink_add_pair(const char *name, const char *peer_name, int peer_namespace)
{
    const struct ifinfomsg link = {0};
    begin(RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, &link, sizeof link);
    describe_end(name);
    struct rtattr *info = add(IFLA_LINKINFO, "", 0);
    add(IFLA_INFO_KIND, "veth", sizeof "veth");
    struct rtattr *data = add(IFLA_INFO_DATA, "", 0),
                  *peer = add(VETH_INFO_PEER, &link, sizeof link);
    describe_end(peer_name);
    add_number(IFLA_NET_NS_FD, (uint32_t)peer_namespace);
    end_nested(peer);
    end_nested(data);
    end_nested(info);
    return request() ? fail("make a link, for which the kernel needs its module veth") : 0;
}

int netlink_raise(const char *name, in_addr_t address, in_addr_t peer)
{
    const unsigned flags = IFF_UP | IFF_NOARP, index = if_nametoindex(name);
    const struct ifinfomsg link = {
        .ifi_index = (int)index, .ifi_flags = flags, .ifi_change = flags};
    begin(RTM_NEWLINK, 0, &link, sizeof link);
    if (request())
        return fail("bring up %s", name);
    if (!address)
        return 0;
    const struct ifaddrmsg header = {
        .ifa_family = AF_INET, .ifa_prefixlen = 32, .ifa_index = index};
    begin(RTM_NEWADDR, NLM_F_CREATE, &header, sizeof header);
    add_number(IFA_LOCAL, address);
    add_number(IFA_ADDRESS, peer);
    return request() ? fail("give %s its address", name) : 0;
}

static int route(uint16_t action, uint8_t type, const char *name, in_addr_t address, unsigned bits)
{
    /* Only a route in the local table wins over loopback's own. */
    bool is_local = type == RTN_LOCAL || ntohl(address) >> 24 == IN_LOOPBACKNET;
    const struct rtmsg header = {.rtm_family = AF_INET,
                                 .rtm_dst_len = (uint8_t)bits,
                                 .rtm_table = is_local ? RT_TABLE_LOCAL : RT_TABLE_MAIN,
                                 .rtm_protocol = RTPROT_STATIC,
                                 .rtm_scope = type == RTN_LOCAL ? RT_SCOPE_HOST : RT_SCOPE_LINK,
                                 .rtm_type = type};
    /* It comes after a link's own route to the same address. */
    begin(action, action == RTM_NEWROUTE ? NLM_F_CREATE | NLM_F_APPEND : 0, &header, sizeof header);
    add_number(RTA_DST, address);
    add_number(RTA_OIF, if_nametoindex(name));
    return request() && errno != EEXIST ? fail("change a route by %s", name) : 0;
}

int netlink_add_route(const char *name, in_addr_t address, unsigned bits)
{
    return route(RTM_NEWROUTE, RTN_UNICAST, name, address, bits);
}

int netlink_remove_route(const char *name, in_addr_t address, unsigned bits)
{
    return route(RTM_DELROUTE, RTN_UNICAST, name, address, bits);
}

int netlink_own_all_addresses(void)
{
    return route(RTM_NEWROUTE, RTN_LOCAL, "lo", INADDR_ANY, 0);
}
