/* All that lwIP needs to know of this platform. */
#include <fwp.h>

#define LWIP_NO_UNISTD_H 1
#define LWIP_PLATFORM_DIAG(arguments)
#define LWIP_PLATFORM_ASSERT(text) fwp_fail("lwIP: %s", text)
