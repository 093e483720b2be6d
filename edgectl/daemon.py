"""Asks `edged`: the program for one-off jobs, or the running host through its control socket."""

import functools
import http.client
import importlib.metadata
import json
import os
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from edgectl import places
from edgectl.errors import Mistake


@functools.cache
def program() -> Path:
    """The `edged` that was installed with this package, whatever PATH says."""
    for file in importlib.metadata.files("edgectl") or []:
        if file.name == "edged" and Path(file.locate()).is_file():
            return Path(file.locate()).resolve()
    raise Mistake("the daemon `edged` is missing", fix="Install edgectl again with pip.")


def output(*arguments: str | Path) -> bytes:
    done = subprocess.run(
        [program(), *arguments], capture_output=True, stdin=subprocess.DEVNULL, close_fds=False
    )
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().removeprefix("error: ")
        raise Mistake(said or f"edged ended with status {done.returncode}")
    return done.stdout


def ask(*arguments: str | Path) -> Any:
    return json.loads(output(*arguments))


@contextmanager
def request(
    runtime_folder: Path, route: str, body: object = None
) -> Iterator[http.client.HTTPResponse]:
    with closing(http.client.HTTPConnection("localhost")) as connection:
        try:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(10 if body is None else 120)
            folder = os.open(runtime_folder, os.O_PATH)
            try:  # by way of the descriptor, because a socket's path may be only 107 bytes long
                connection.sock.connect(f"/proc/self/fd/{folder}/control.sock")
            finally:
                os.close(folder)
            connection.request(
                *(("GET", route) if body is None else ("POST", route, json.dumps(body)))
            )
            response = connection.getresponse()
        except (FileNotFoundError, ConnectionError, http.client.HTTPException):
            fix = "Start one with `edgectl run CHAIN`, as this user and with the same EDGECTL_HOME."
            raise Mistake(f"no host is running at {runtime_folder}", fix=fix) from None
        except OSError as error:
            raise Mistake(f"cannot reach the host at {runtime_folder}: {error}") from None
        with response:
            if response.status != 200:
                raise Mistake(json.load(response)["error"])
            yield response


def get(runtime_folder: Path, route: str, body: object = None) -> Any:
    with request(runtime_folder, route, body) as response:
        try:
            return json.load(response)
        except (OSError, http.client.HTTPException) as error:
            raise Mistake(f"the host at {runtime_folder} stopped answering: {error}") from None


def steer(changes: Sequence[object]) -> Any:
    """Has the running host make all of them or none. They are in force when this returns."""
    return get(places.runtime(), "/v1/steering", changes)
