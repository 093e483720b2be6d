/* The databases of users, groups and host names, which in a guest are empty. */
#include <grp.h>
#include <netdb.h>
#include <pwd.h>
#include <stddef.h>

#pragma clang diagnostic ignored "-Wunused-parameter"

struct passwd *getpwnam(const char *name)
{
    return NULL;
}

struct passwd *getpwuid(uid_t user)
{
    return NULL;
}

int getpwnam_r(const char *name, struct passwd *entry, char *text, size_t len, struct passwd **out)
{
    *out = NULL;
    return 0;
}

int getpwuid_r(uid_t user, struct passwd *entry, char *text, size_t len, struct passwd **out)
{
    *out = NULL;
    return 0;
}

struct group *getgrnam(const char *name)
{
    return NULL;
}

struct group *getgrgid(gid_t group)
{
    return NULL;
}

int getaddrinfo(const char *host, const char *service, const struct addrinfo *hints,
                struct addrinfo **out)
{
    return EAI_FAIL;
}

void freeaddrinfo(struct addrinfo *list)
{
}

int getnameinfo(const struct sockaddr *address, socklen_t address_len, char *host,
                socklen_t host_len, char *service, socklen_t service_len, int flags)
{
    return EAI_FAIL;
}

struct hostent *gethostbyname(const char *name)
{
    h_errno = NO_RECOVERY;
    return NULL;
}
