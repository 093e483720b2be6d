"""A front chain and a `per-key` chain behind it, and an HTTP client that names a key."""

import http.client
from collections import namedtuple
from contextlib import closing

from support import TIMEOUT

PORT = 7000
Answer = namedtuple("Answer", "status body")


def front(chain, *names, **keys):
    """Writes a chain that sends /NAME/... to the chain NAME, with the key in the header `Key`."""
    routes = [
        {"path": f"/{name}", "backend": name, "key": {"header": "Key"}, "strip_prefix": True}
        for name in names
    ]
    route = {"use": "route", "with": {"routes": routes}}
    backends = {name: f"chain://{name}" for name in names}
    keys = {"name": "front", "listen": f"tcp/{PORT}", "isolation": "process", **keys}
    return chain("tcp", "http", route, backends=backends, **keys)


def keyed(chain, *stages, **keys):
    """Writes a `per-key` chain of `http` and these stages."""
    keys = {"name": "app", "instance": "per-key", "isolation": "process", **keys}
    return chain("http", *stages, listen=None, **keys)


class Caller(http.client.HTTPConnection):
    """One connection to the front of a `Host` or a `Node`, whose requests are for one key."""

    def __init__(self, host, key, name="app"):
        super().__init__(host.address, PORT, timeout=TIMEOUT)
        self.key, self.name = key, name

    def ask(self, target, body=b""):
        self.request("POST", f"/{self.name}{target}", body, {"Key": self.key})
        response = self.getresponse()
        return Answer(response.status, response.read())


def ask(host, key, target, body=b"", name="app"):
    with closing(Caller(host, key, name)) as caller:
        return caller.ask(target, body)
