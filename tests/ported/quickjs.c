/* Runs each message as JavaScript, and replies with the result or the exception. */
#include <fwp.h>
#include <quickjs.h>
#include <stdlib.h>
#include <string.h>

static JSContext *context;

static void on_init(void)
{
    JSRuntime *runtime = JS_NewRuntime();
    JS_SetMaxStackSize(runtime, 512 << 10); /* its default is the whole of a stage's stack */
    context = JS_NewContext(runtime);
}

static void on_message(struct fwp_msg *msg)
{
    char *code = strndup((char *)msg->data, msg->len);
    JSValue result = JS_Eval(context, code, strlen(code), "message", JS_EVAL_TYPE_GLOBAL);
    if (JS_IsException(result))
        result = JS_GetException(context);
    const char *text = JS_ToCString(context, result);
    fwp_reply(msg, text, strlen(text));
    JS_FreeCString(context, text);
    JS_FreeValue(context, result);
    free(code);
}

FWP_STAGE(.on_init = on_init, .on_message = on_message);
