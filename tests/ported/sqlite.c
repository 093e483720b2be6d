/* Runs each message as SQL on a table that init has filled, and replies with the last row. */
#include <fwp.h>
#include <sqlite3.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static sqlite3 *database;
static char row[1000];

static int keep_row(void *unused, int count, char **values, char **names)
{
    row[0] = 0;
    for (int i = 0; i < count; i++) {
        strlcat(row, i ? "|" : "", sizeof row);
        strlcat(row, values[i] ? values[i] : "NULL", sizeof row);
    }
    return 0;
}

static void on_init(void)
{
    const char *fill = "create table squares(n integer primary key, square);"
                       "with recursive numbers(n) as (select 1 union all select n + 1 from numbers"
                       " limit 20000) insert into squares select n, n * n from numbers;"
                       "create index by_square on squares(square)";
    if (sqlite3_open(":memory:", &database) || sqlite3_exec(database, fill, NULL, NULL, NULL))
        fwp_fail("SQLite: %s", sqlite3_errmsg(database));
}

static void on_message(struct fwp_msg *msg)
{
    char *sql = strndup((char *)msg->data, msg->len);
    strcpy(row, "no rows");
    if (sqlite3_exec(database, sql, keep_row, NULL, NULL))
        strlcpy(row, sqlite3_errmsg(database), sizeof row);
    fwp_reply(msg, row, strlen(row));
    free(sql);
}

FWP_STAGE(.on_init = on_init, .on_message = on_message);
