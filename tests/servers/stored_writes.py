"""Keeps the writes of tests/stored_writes.py in SQLite, on /data."""

import sqlite3
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock

JOURNAL_MODES = {"a": "delete", "b": "truncate", "c": "wal", "d": "wal"}  # by key
one_at_a_time = Lock()


def store(database, number, parts, size):
    with database:
        for part in range(int(parts)):
            name = f"{number}/{part}"
            content = (name * int(size))[: int(size)].encode()
            database.execute("insert into parts values (?, ?)", (name, content))
    return ""


def listing(database):
    verdict = database.execute("pragma integrity_check").fetchall()
    if verdict != [("ok",)]:
        raise sqlite3.DatabaseError(verdict)
    rows = database.execute("select name, content from parts")
    return "".join(f"{name} {len(content)} {zlib.adler32(content)}\n" for name, content in rows)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    database = None  # stays open, so that a kill finds a write-ahead log in use

    def answer(self, action):
        _, _, key, *arguments = self.path.split("/")
        with one_at_a_time:
            try:
                status, body = 200, action(self.opened(key), *arguments)
            except sqlite3.Error as error:
                status, body = 507, str(error)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    @classmethod
    def opened(cls, key):
        if not cls.database:
            database = sqlite3.connect("/data/writes.db", check_same_thread=False)
            database.execute(f"pragma journal_mode = {JOURNAL_MODES[key]}")
            database.execute("create table if not exists parts (name text primary key, content)")
            cls.database = database
        return cls.database

    def do_POST(self):
        self.answer(store)

    def do_GET(self):
        self.answer(listing)

    def log_message(self, *_):
        pass


ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
