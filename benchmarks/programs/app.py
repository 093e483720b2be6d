"""A Flask app for the benchmarks: `app.py PORT [fork]`. `fork` gives each connection a child."""

import gc
import socketserver
import sys
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

from flask import Flask  # type: ignore[import-not-found]

app = Flask(__name__)
requests = 0


def hello() -> str:
    global requests
    requests += 1
    return f"hello {requests}\n"


def work(steps: int) -> str:
    value = 1
    for _ in range(steps):
        value = (value * 48271) % 2147483647
    return f"hello {value}\n"


app.add_url_rule("/", view_func=hello)
app.add_url_rule("/compute/<int:steps>", view_func=work)


class QuietHandler(WSGIRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


class Server(WSGIServer):
    request_queue_size = 1024

    def server_bind(self) -> None:
        # The base class would look the address up in the DNS.
        socketserver.TCPServer.server_bind(self)
        self.server_name, self.server_port = "localhost", self.server_address[1]
        self.setup_environ()


class ForkingServer(socketserver.ForkingMixIn, Server):
    pass


forks = "fork" in sys.argv
if forks:
    # The parent is warmed up, and its collector kept off the pages that children share.
    for _ in range(200):
        app.test_client().get("/")
    gc.freeze()
server = make_server("", int(sys.argv[1]), app, ForkingServer if forks else Server, QuietHandler)
print("listening", flush=True)
server.serve_forever()
