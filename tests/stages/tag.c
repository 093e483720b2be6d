/* Adds its tag to whatever passes, either way. Its globals are not static, on purpose. */
#include <fwp.h>
#include <string.h>

char tag[8];

void on_init(void)
{
    strcpy(tag, fwp_setting("tag"));
}

void pass(struct fwp_msg *msg)
{
    char text[msg->len + sizeof tag];
    memcpy(text, msg->data, msg->len);
    strcpy(text + msg->len, tag);
    fwp_send(msg->conn, msg->direction, text, msg->len + strlen(tag));
}

FWP_STAGE(.on_init = on_init, .on_message = pass, .on_reply = pass);
