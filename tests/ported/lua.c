/* Runs each message as Lua, and replies with the result or the error. */
#include <fwp.h>
#include <lauxlib.h>
#include <lualib.h>

static lua_State *lua;

static void on_init(void)
{
    lua = luaL_newstate();
    if (!lua)
        fwp_fail("Lua did not start");
    luaL_openlibs(lua);
}

static void on_message(struct fwp_msg *msg)
{
    if (luaL_loadbuffer(lua, (char *)msg->data, msg->len, "=message") == LUA_OK)
        lua_pcall(lua, 0, 1, 0);
    size_t len;
    const char *text = luaL_tolstring(lua, -1, &len);
    fwp_reply(msg, text, len);
    lua_settop(lua, 0);
}

FWP_STAGE(.on_init = on_init, .on_message = on_message);
