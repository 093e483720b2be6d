/* Sockets between two ends in the same program. */
#include "cases.h"
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/un.h>

static struct sockaddr_in address; /* of the socket that `bound` last made */
static int client, server;
#define ADDRESS (void *)&address, sizeof address

static int bound(int type)
{
    int fd = socket(AF_INET, type, 0);
    address = (struct sockaddr_in){AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    bind(fd, ADDRESS);
    getsockname(fd, (void *)&address, &(socklen_t){sizeof address});
    return fd;
}

static void connect_pair(void)
{
    int listener = bound(SOCK_STREAM);
    listen(listener, 9);
    client = socket(AF_INET, SOCK_STREAM, 0);
    connect(client, ADDRESS);
    server = accept4(listener, NULL, NULL, SOCK_NONBLOCK);
    close(listener);
    signal(SIGPIPE, SIG_IGN);
}

static int option(int fd, int level, int name)
{
    int value = 0;
    return getsockopt(fd, level, name, &value, &(socklen_t){sizeof value}) ?: value;
}

static int set_option(int fd, int level, int name, int value)
{
    return setsockopt(fd, level, name, &value, sizeof value);
}

static int peer_name(int fd)
{
    socklen_t length = 200;
    return getpeername(fd, (void *)buffer, &length) ?: (int)length;
}

CASE(tcp_connecting)
{
    int listener = bound(SOCK_STREAM | SOCK_NONBLOCK), fd = socket(AF_INET, SOCK_STREAM, 0);
    SHOW(ready(fd));
    SHOW(recv(fd, buffer, 1, 0));
    SHOW(send(fd, "x", 1, MSG_NOSIGNAL));
    SHOW(peer_name(fd));
    SHOW(shutdown(socket(AF_INET, SOCK_STREAM, 0), SHUT_RDWR));
    SHOW(accept(listener, NULL, NULL));
    SHOW(bind(listener, ADDRESS));
    SHOW(bind(fd, ADDRESS));
    SHOW(connect(fd, ADDRESS));
    fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    SHOW(connect(fd, ADDRESS));
    SHOW(await(fd, POLLOUT));
    SHOW(option(fd, SOL_SOCKET, SO_ERROR));
    SHOW(option(fd, SOL_SOCKET, SO_ERROR));

    SHOW(listen(listener, 9));
    SHOW(option(listener, SOL_SOCKET, SO_ACCEPTCONN));
    SHOW(accept(listener, NULL, NULL));
    SHOW(recv(listener, buffer, 1, 0));
    fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    SHOW(connect(fd, ADDRESS));
    SHOW(await(fd, POLLOUT));
    SHOW(connect(fd, ADDRESS));
    SHOW(connect(fd, ADDRESS));
    SHOW(await(listener, POLLIN));

    /* A connection waits until there is a descriptor for it. */
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){fd + 1, limit.rlim_max});
    SHOW(accept(listener, NULL, NULL));
    setrlimit(RLIMIT_NOFILE, &limit);
    struct sockaddr_in seen, own;
    socklen_t length = sizeof seen;
    SHOW(fcntl(accept(listener, (void *)&seen, &length), F_GETFL));
    getsockname(fd, (void *)&own, &length);
    SHOW(memcmp(&seen, &own, sizeof own));

    fd = socket(AF_INET, SOCK_STREAM, 0);
    connect(fd, ADDRESS);
    await(listener, POLLIN);
    close(listener);
    SHOW(recv(fd, buffer, 1, 0));
}

CASE(tcp_streams)
{
    connect_pair();
    SHOW(ready(server));
    SHOW_TEXT(read_text(server));
    SHOW(send(client, "hello", 5, 0));
    SHOW(await(server, POLLIN));
    SHOW(recv(server, buffer, 2, MSG_PEEK));
    SHOW_TEXT(read_text(server));
    SHOW(recv(client, buffer, 1, MSG_DONTWAIT));
    setsockopt(client, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 9000}, sizeof(struct timeval));
    SHOW(recv(client, buffer, 1, 0));
    SHOW(shutdown(client, SHUT_WR));
    SHOW(await(server, POLLIN));
    SHOW(recv(server, buffer, 1, 0));
    SHOW(send(client, "x", 1, 0));
    long unread = 0;
    for (long length; (length = send(server, buffer, sizeof buffer, 0)) > 0;)
        unread += length;
    SHOW(errno);
    close(server);
    await(client, POLLIN);
    for (long length; (length = recv(client, buffer, sizeof buffer, 0));)
        unread -= length > 0 ? length : 0;
    SHOW(unread);
    SHOW(ready(client));
}

CASE(tcp_endings)
{
    connect_pair();
    close(client);
    SHOW(await(server, POLLIN));
    SHOW(peer_name(server));
    SHOW(send(server, "x", 1, 0));
    SHOW(await(server, POLLHUP));
    SHOW(recv(server, buffer, 1, 0));
    SHOW(send(server, "x", 1, 0));
    SHOW(ready(server));
    SHOW(shutdown(server, SHUT_RDWR));

    for (int lingers = 0; lingers < 2; lingers++) { /* the two ways to cause a reset */
        connect_pair();
        if (lingers)
            setsockopt(client, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, 8);
        else
            send(server, "unread", 6, 0), await(client, POLLIN);
        close(client);
        SHOW(await(server, POLLIN));
        SHOW(peer_name(server));
        SHOW(recv(server, buffer, 1, 0));
        SHOW(recv(server, buffer, 1, 0));
        SHOW(send(server, "x", 1, 0));
    }
}

CASE(socket_options)
{
    connect_pair();
    int names[] = {SO_TYPE, SO_DOMAIN, SO_PROTOCOL, SO_KEEPALIVE, SO_REUSEADDR, SO_RCVLOWAT};
    for (size_t i = 0; i < COUNT(names); i++)
        SHOW(option(server, SOL_SOCKET, names[i]));
    SHOW(set_option(server, IPPROTO_TCP, TCP_NODELAY, 1));
    SHOW(option(server, IPPROTO_TCP, TCP_NODELAY));
    SHOW(set_option(server, IPPROTO_TCP, TCP_KEEPIDLE, 30));
    SHOW(option(server, IPPROTO_TCP, TCP_KEEPIDLE));
    SHOW(set_option(server, SOL_SOCKET, SO_RCVBUF, 50000));
    SHOW(option(server, SOL_SOCKET, SO_RCVBUF));
    SHOW(option(server, IPPROTO_TCP, TCP_MAXSEG) > 500);
    SHOW(option(server, IPPROTO_TCP, TCP_INFO) & 0xff); /* the connection's state */
    SHOW(setsockopt(server, SOL_SOCKET, SO_KEEPALIVE, buffer, 1));
    SHOW(option(server, SOL_SOCKET, 9999));
    SHOW(set_option(server, IPPROTO_TCP, 9999, 1));
    SHOW(set_option(server, IPPROTO_IPV6, IPV6_V6ONLY, 1));
    SHOW(set_option(bound(SOCK_DGRAM), IPPROTO_TCP, TCP_NODELAY, 1));
    SHOW(option(open(".", O_RDONLY), SOL_SOCKET, SO_TYPE));
    SHOW(socket(AF_INET, SOCK_STREAM, IPPROTO_UDP));
    SHOW(socket(999, SOCK_STREAM, 0));
}

CASE(udp)
{
    int other = bound(SOCK_DGRAM), fd = bound(SOCK_DGRAM | SOCK_NONBLOCK);
    SHOW(ready(fd));
    SHOW(listen(fd, 1));
    SHOW(send(other, "x", 1, 0));
    SHOW(sendto(other, buffer, 65508, 0, ADDRESS));
    SHOW(sendto(other, "", 0, 0, ADDRESS));
    SHOW(await(fd, POLLIN));
    SHOW(recv(fd, buffer, 9, 0));

    SHOW(set_option(fd, IPPROTO_IP, IP_PKTINFO, 1));
    SHOW(connect(other, ADDRESS));
    SHOW(send(other, "too long", 8, 0));
    await(fd, POLLIN);
    SHOW(recv(fd, buffer, 1, MSG_PEEK | MSG_TRUNC));
    struct sockaddr_in sender;
    long control[16] = {0};
    struct msghdr message = {.msg_name = &sender, .msg_namelen = sizeof sender};
    message.msg_iov = &(struct iovec){buffer, 3}, message.msg_iovlen = 1;
    message.msg_control = control, message.msg_controllen = sizeof control;
    SHOW(recvmsg(fd, &message, 0));
    SHOW(message.msg_flags);
    SHOW(message.msg_controllen);
    printf("%lx %lx %lx %lx\n", control[0], control[1], control[2], control[3]);
    SHOW_TEXT(inet_ntoa(sender.sin_addr));
    SHOW(sendmsg(fd, &message, 0));
    SHOW_TEXT(read_text(other));

    struct mmsghdr batch[3] = {0};
    for (int i = 0; i < 3; i++)
        batch[i].msg_hdr.msg_iov = message.msg_iov, batch[i].msg_hdr.msg_iovlen = 1;
    SHOW(sendmmsg(other, batch, 1, 0));
    await(fd, POLLIN);
    SHOW(recvmmsg(fd, batch, 3, 0, NULL));
    SHOW(batch[0].msg_len);

    close(fd);
    SHOW(send(other, "x", 1, 0));
    SHOW(await(other, POLLERR));
    SHOW(recv(other, buffer, 1, MSG_DONTWAIT));
    SHOW(connect(other, &(struct sockaddr){AF_UNSPEC, {0}}, sizeof(struct sockaddr)));
    SHOW(peer_name(other));
}

/* A DTLS or QUIC server may give each client a socket of its own, on the same port. */
CASE(a_connected_udp_socket_comes_first)
{
    int sender = bound(SOCK_DGRAM);
    struct sockaddr_in from = address;
    int any = bound(SOCK_DGRAM), own = socket(AF_INET, SOCK_DGRAM, 0);
    set_option(any, SOL_SOCKET, SO_REUSEADDR, 1);
    set_option(own, SOL_SOCKET, SO_REUSEADDR, 1);
    SHOW(bind(own, ADDRESS));
    SHOW(connect(own, (void *)&from, sizeof from));
    sendto(sender, "x", 1, 0, ADDRESS);
    SHOW(await(own, POLLIN));
    SHOW(ready(any));
}

CASE(unix_sockets)
{
    int types[] = {SOCK_STREAM, SOCK_DGRAM, SOCK_SEQPACKET}, ends[2];
    for (size_t i = 0; i < COUNT(types); i++) {
        SHOW(socketpair(AF_UNIX, types[i] | SOCK_NONBLOCK, 0, ends));
        SHOW(write(ends[0], "one", 3) + write(ends[0], "two", 3));
        SHOW_TEXT(read_text(ends[1]));
        SHOW(peer_name(ends[0]));
        close(ends[0]);
        SHOW(ready(ends[1]));
        SHOW_TEXT(read_text(ends[1]));
        SHOW_TEXT(read_text(ends[1]));
        SHOW(send(ends[1], "x", 1, MSG_NOSIGNAL));
    }
    struct sockaddr_un path = {AF_UNIX, "socket"};
    int listener = socket(AF_UNIX, SOCK_STREAM, 0), fd = socket(AF_UNIX, SOCK_STREAM, 0);
    SHOW(connect(fd, (void *)&path, sizeof path));
    SHOW(bind(listener, (void *)&path, sizeof path));
    SHOW(bind(fd, (void *)&path, sizeof path));
    SHOW(connect(fd, (void *)&path, sizeof path));
    SHOW(listen(listener, 1));
    SHOW(connect(fd, (void *)&path, sizeof path));
    SHOW(peer_name(fd));
    SHOW(option(accept(listener, NULL, NULL), SOL_SOCKET, SO_PEERCRED) == getpid());
    SHOW(open("socket", O_RDONLY));
}

CASE(interfaces_and_names)
{
    struct ifaddrs *all = NULL;
    SHOW(getifaddrs(&all));
    for (struct ifaddrs *it = all; it; it = it->ifa_next) {
        struct sockaddr_in *ip = (void *)it->ifa_addr, *mask = (void *)it->ifa_netmask;
        if (ip && ip->sin_family == AF_INET && ip->sin_addr.s_addr == htonl(INADDR_LOOPBACK))
            printf("%s %#x %s\n", it->ifa_name, it->ifa_flags, inet_ntoa(mask->sin_addr));
    }
    SHOW(if_nametoindex("lo"));
    SHOW(if_nametoindex("missing"));
    SHOW_TEXT(if_indextoname(1, buffer) ?: "");
    struct ifreq request = {.ifr_name = "lo"};
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    SHOW(ioctl(fd, SIOCGIFFLAGS, &request) ?: request.ifr_flags);
    SHOW(ioctl(fd, SIOCGIFMTU, &request) ?: request.ifr_mtu);
    SHOW(ioctl(fd, SIOCGIFHWADDR, &request) ?: request.ifr_hwaddr.sa_family);
    struct ifconf list = {.ifc_len = sizeof buffer, .ifc_buf = buffer};
    SHOW(ioctl(fd, SIOCGIFCONF, &list));
    SHOW_TEXT(list.ifc_req->ifr_name);
    struct addrinfo *found, hints = {.ai_family = AF_INET};
    if (!SHOW(getaddrinfo("localhost", "80", &hints, &found)))
        SHOW_TEXT(inet_ntoa(((struct sockaddr_in *)found->ai_addr)->sin_addr));
}
