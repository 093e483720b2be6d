"""The messages between the two agents of a reload, which may be of different releases.

| Message | From | Meaning |
| --- | --- | --- |
| hello | New | It has read its settings. `Hello` lists its versions of this protocol. |
| offer | Old | `Offer`. Attached are the runtime folder's lock, the local socket and the rest. |
| prepared | New | It accepts the offer, and has opened its other sockets. |
| paused | Old | It changes no chain in its daemon from now on. `Paused` says what that has. |
| daemon | New | It has started its daemon, whose pidfd is attached. |
| loaded | New | The new daemon has loaded every chain. |
| go | Old | The new daemon may take the clients. |
| committed | New | It has done so, and there is no way back. `TakeOverReport` is the daemon's. |
| released | Old | It has closed its databases and stopped its tasks. `Released` is what it knew. |
| serving | New | It answers requests. `Serving` has its warnings. |

A new agent that cannot go on says why on its standard error, and exits. Each side ignores keys that
it does not know, so adding one needs no new version. `Hello` must never change.

A message is one packet on a SOCK_SEQPACKET socket, which holds the message's name. Its JSON is in
an attached memory file, so it may have any size and sending never blocks.
"""

import json
import os
import socket
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

from edgectl._internal import syscalls
from edgectl._internal.agent import settings
from edgectl._internal.agent.devices import journal
from edgectl._internal.agent.problems import Problem
from edgectl._internal.agent.store import records
from edgectl._internal.daemon_protocol import LoadReply
from edgectl._internal.errors import shown

VERSIONS = [1]
FORMATS = {"host.sqlite": records.FORMAT, "devices.sqlite": journal.FORMAT}  # of this release
_MAX_NAME = 64  # bytes
_MAX_DESCRIPTORS = 16


class Hello(TypedDict):
    versions: list[int]
    release: str  # of edgectl


class Offer(TypedDict):
    version: int  # of this protocol, for all later messages
    fixed: dict[str, str | None]  # see `fixed_settings`
    key: str  # the fingerprint of `secrets_key`
    formats: dict[str, int]  # of each database, by its file's name
    pool_id: str | None  # of its host pool, if it is in touch with one
    object_store: str | None  # `ObjectStore.fingerprint`


class Paused(TypedDict):
    slots: dict[str, LoadReply]  # of the version that serves, by chain


class Released(TypedDict):
    store: dict[str, Any]  # from `Store.hand_over`
    hub: dict[str, Any]  # from `Hub.hand_over`
    reloads: int  # this one included
    log_lines_lost: int
    connections_dropped: int


class Serving(TypedDict):
    warnings: list[str]


class Message(NamedTuple):
    body: Any
    descriptors: list[int]


def fixed_settings(host: settings.Host) -> dict[str, str | None]:
    """The settings that a reload cannot change, by their keys in host.yaml."""
    pool = host.pool
    fixed = {
        "name": host.name,
        "interface": host.interface,
        "uplink": host.uplink,
        "pool.name": pool.name if pool else None,
    }
    if pool and pool.storage:  # so a reload may add one
        fixed["pool.storage.url"] = pool.storage.url
    return fixed


def send(
    channel: socket.socket, name: str, body: object = None, descriptors: Sequence[int] = ()
) -> None:
    with os.fdopen(syscalls.memfd_create("edgectl"), "w") as file:
        json.dump(body, file)
        file.seek(0)
        socket.send_fds(channel, [name.encode()], [file.fileno(), *descriptors])


def receive(channel: socket.socket, expected: str) -> Message:
    """Reads the next message, which must be `expected`. Raises ConnectionError at the end."""
    descriptors = array("i")
    room = socket.CMSG_SPACE(_MAX_DESCRIPTORS * descriptors.itemsize)
    name, ancillary, flags, _ = channel.recvmsg(_MAX_NAME, room, socket.MSG_CMSG_CLOEXEC)
    if not name:
        raise ConnectionResetError("the other agent has ended")
    for _, _, data in ancillary:
        descriptors.frombytes(data)
    try:
        if flags & socket.MSG_CTRUNC:
            raise ValueError("this process has too many open files")
        if name != expected.encode() or not descriptors:
            raise ValueError(f"it is {shown(name.decode(errors='replace'))}")
        with os.fdopen(descriptors.pop(0)) as file:
            return Message(json.load(file), list(descriptors))
    except ValueError as error:
        for descriptor in descriptors:
            os.close(descriptor)
        raise Problem(f"cannot read the other agent's message `{expected}`: {error}") from None
