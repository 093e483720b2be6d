"""What the tests of `route`'s keys and sessions share: chains of keyed.c, and their client."""

from collections import namedtuple

from routing import HTTP
from web import read_message, request

NONE, NAME, SESSION, ACCOUNT = range(4)
Who = namedtuple("Who", "visits kind key")


def callee(chain, name="app", **keys):
    return chain(HTTP, "keyed.c", name=name, listen=None, **{"instance": "per-key", **keys})


def caller(chain, *routes, before=(), after=(), group="main", backends=(), **keys):
    """A front whose routes go to the chain `app` by default."""
    routes = [{"backend": "app", **it} for it in routes]
    route = {"use": "route", "group": group, "with": {"routes": routes}}
    backends = {"app": "chain://app", **dict(backends)}
    keys = {"name": "front", "listen": "tcp/7000", "backends": backends, **keys}
    return chain("tcp", *before, HTTP, route, *after, **keys)


def who_of(body):
    visits, kind, key = body.decode().split(" ", 2)
    return Who(int(visits), int(kind), key)


def ask(sock, target="/", *headers, body=b"", **keys):
    """The response's head, with its `body`; and, if keyed.c has answered, with `who`."""
    length = [f"Content-Length: {len(body)}"] * bool(body)
    sock.sendall(request(target, *headers, *length, **keys) + body)
    head, body = read_message(sock)
    head.body, head.who = body, who_of(body) if head["Opened"] else None
    return head
