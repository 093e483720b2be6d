/* Leaves everything to the defaults. */
#include <fwp.h>

FWP_STAGE(.on_message = NULL);
