"""A front and a per-key chain of diary.c, their clients, and tar files to import."""

import functools
import http.client
import io
import json
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from hosts import bundled
from support import STAGES, TIMEOUT

ROUTES = [
    {"path": "/me", "backend": "app", "key": "session"},
    {"path": "/room", "backend": "app", "key": {"header": "X-Key"}},
]


@functools.cache
def _bundle(text):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "chain0.yaml")).write_text(text)
        bundle = bundled(path, "process")
        assert bundle != path, "the chain has a mistake"
        return bundle


def _built(**keys):
    keys = {"pool": {"warm": 1}, "isolation": "process", **keys}
    return _bundle(json.dumps({name: it for name, it in keys.items() if it is not None}))


def app(name="app", **keys):
    stages = [{"use": "http"}, {"source": str(STAGES / "diary.c")}]
    return _built(**{"name": name, "instance": "per-key", "storage": "1MiB", **keys}, stages=stages)


def front(callee="app", port=7000, **keys):
    stages = [{"use": "tcp"}, {"use": "http"}, {"use": "route", "with": {"routes": ROUTES}}]
    keys = {"name": "front", "listen": f"tcp/{port}", "instance": "per-flow", **keys}
    return _built(**keys, backends={"app": f"chain://{callee}"}, stages=stages)


class Visitor:
    """A client that names a key, or without one is a browser that keeps its session's cookie."""

    def __init__(self, host, key=None, port=7000):
        self.address, self.port, self.key = host.address, port, key
        self.cookie_name = self.cookie = None

    def ask(self, method, name="", body=None):
        if self.key:
            path, headers = "/room", {"X-Key": self.key.encode()}
        else:
            path = "/me"
            headers = {"Cookie": f"{self.cookie_name}={self.cookie}"} if self.cookie else {}
        connection = http.client.HTTPConnection(self.address, self.port, timeout=TIMEOUT)
        with closing(connection):
            connection.request(method, f"{path}?{name}", body, headers)
            response = connection.getresponse()
            if cookie := response.getheader("Set-Cookie"):
                self.cookie_name, _, self.cookie = cookie.partition(";")[0].partition("=")
            return response.status, response.read()

    def put(self, value, name="note"):
        """Returns the key as the instance knows it."""
        status, key = self.ask("PUT", name, value)
        assert status == 200
        return key.decode()

    def get(self, name="note"):
        status, value = self.ask("GET", name)
        assert status in (200, 404)
        return value if status == 200 else None


def tar_of(path, files, **options):
    with tarfile.open(path, "w", **options) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def files_in(path):
    with tarfile.open(path) as tar:
        return {it.name: tar.extractfile(it).read() for it in tar if it.isreg()}
