/* stages/typed/relay.c as a stage of the harness. */
#include "../../stages/typed/relay.c"

/* Nothing times a caller out, so its connection may stay open like a WebSocket. */
unsigned open_websockets = 1;
