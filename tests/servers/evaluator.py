"""Runs each line that a client sends, as JSON, and answers with the value of its last expression.

The command line's argument runs first, as the program's start-up. A warm-up's GET runs `on_get`.
"""

import ast
import errno
import json
import mmap
import os
import select
import signal
import socket
import sqlite3
import sys
import threading
import time
from pathlib import Path

GIVEN = [mmap, os, select, signal, socket, sqlite3, threading, time, Path]
names = {it.__name__: it for it in GIVEN}


def run(source, client):
    *statements, last = ast.parse(source).body
    names["client"] = client
    try:
        if not isinstance(last, ast.Expr):
            return exec(source, names)
        exec(compile(ast.Module(statements, []), "client", "exec"), names)
        return eval(compile(ast.Expression(last.value), "client", "eval"), names)
    except OSError as error:
        return errno.errorcode[error.errno]
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def serve(client):
    with client, client.makefile("rb") as lines:
        for line in lines:
            if line.startswith(b"GET "):
                names["on_get"](line.split()[1].decode())
                client.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
                return
            value = run(json.loads(line), client)
            client.sendall(json.dumps(value, default=repr).encode() + b"\n")


exec(sys.argv[1], names)
listener = socket.create_server(("", 8000))
while True:
    threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()
