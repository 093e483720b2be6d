import os
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from edgectl._internal.caplets import channel, constraints
from edgectl._internal.caplets.token import MAX_TEXT, Item, Kind, Token, covers, word
from edgectl._internal.cli import procedures
from edgectl._internal.cli.output import print_json, print_table
from edgectl._internal.cli.parameters import PATH, adding, json_option, parsed
from edgectl._internal.config import units
from edgectl._internal.credentials import device_keys
from edgectl._internal.errors import Mistake, printable, shown, suggest


@contextmanager
def _mistakes(where: str = "") -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Mistake.of(error, where) from None


def read_token(given: str) -> Token:
    """A file, or the token itself."""
    if re.match(r"\s*cap\d+\.", given) and not os.path.exists(given):  # noqa: PTH110 (long names)
        with _mistakes():
            return Token.parse(given)
    with click.open_file(given, encoding="utf-8-sig", errors="replace") as file, _mistakes(given):
        return Token.parse(file.read(MAX_TEXT + 1))


def _check_offered(rights: list[Item], offered: list[str]) -> None:
    for right in (it for it in rights if it[0] == Kind.CAPABILITY):
        if not any(covers(right, (Kind.CAPABILITY, it.encode())) for it in offered):
            name = right[1].decode()
            raise Mistake(f"the chain has no procedure {shown(name)}", fix=suggest(name, offered))


def _read_key(path: Path, rights: list[Item]) -> bytes:
    if not (path.is_dir() or path.suffix.lower() in (".yaml", ".yml")):
        return device_keys.read(path)
    from edgectl._internal.build import chain  # slow to import

    loaded = chain.load(path)
    if loaded.service:
        _check_offered(rights, [*loaded.service.procedures, channel.REVOKE])
    guards = [it for it in loaded.stages if it.is_built_in("caplets")]
    if not (guards and guards[0].secret_files):
        cause = "its key is a secret that only a host has" if guards else "it has no `caplets`"
        raise Mistake(cause, where=str(path), fix="Give the key's file in place of the chain.")
    return device_keys.read(*guards[0].secret_files.values())


def _many(name: str, metavar: str, read: Callable[[str], object], help: str) -> Any:
    return click.option(name, metavar=metavar, multiple=True, callback=parsed(read), help=help)


_granting = adding(
    _many(
        "--allow",
        "PROCEDURE",
        lambda it: (Kind.CAPABILITY, word(it, may_be_wild=True)),
        "A capability. It may end in *.",
    ),
    _many("--name", "NAME", lambda it: (Kind.NAME, word(it)), "An identity that it proves."),
    _many("--expires", "WHEN", constraints.expires, "Such as 1h, or 2030-01-31T12:00Z."),
    click.option(
        "--source", metavar="PREFIX", callback=parsed(constraints.source), help="Only from there."
    ),
    _many("--identity", "NAME", constraints.identity, "Only with a token that has this --name."),
    _many("--program", "FILE.c", lambda it: constraints.program(Path(it)), "Only if it agrees."),
    click.option("-o", "--output", type=PATH, help="A new file, in place of standard output."),
)


def _grant(
    make: Callable[[list[Item], list[Item]], Token], output: Path | None, **given: Any
) -> None:
    limits = [*given["expires"], *filter(None, [given["source"]]), *given["identity"]]
    with _mistakes():
        token = make(given["allow"] + given["name"], limits + given["program"])
    if output:
        device_keys.write_private(output, token.text())
    else:
        click.echo(token.text())
    click.echo(f"id: {token.id.hex()}", err=True)


@click.group("cap")
def command() -> None:
    """Make and use the tokens that the `caplets` stage admits.

    A TOKEN is a file, - for standard input, or the token itself.

    Example: edgectl cap mint chain.yaml --allow '*' -o owner.cap
    """


@command.command("key")
@click.argument("path", metavar="FILE", type=PATH)
def key(path: Path) -> None:
    """Write a new key for one device.

    Example: edgectl cap key door.key
    """
    device_keys.make(path)


@command.command("mint")
@click.argument("path", metavar="KEY|CHAIN", type=PATH)
@_granting
def mint(path: Path, **given: Any) -> None:
    """Make a token from a device's key.

    Example: edgectl cap mint door.key --allow '*' -o owner.cap
    """
    if not (given["allow"] or given["name"]):
        raise click.UsageError("Give --allow or --name. --allow '*' allows everything.")
    _grant(lambda rights, limits: Token.mint(_read_key(path, rights), rights, limits), **given)


@command.command("derive")
@click.argument("token")
@_granting
def derive(token: str, **given: Any) -> None:
    """Make a weaker token, offline. Without --allow or --name it keeps every capability.

    Example: edgectl cap derive owner.cap --expires 1h -o guest.cap
    """
    _grant(read_token(token).derive, **given)


@command.command("inspect")
@click.argument("token")
@json_option
def inspect(token: str, as_json: bool) -> None:
    """Show what each frame says. Only the device can tell whether it is genuine.

    Example: edgectl cap inspect guest.cap
    """
    found = read_token(token)
    frames = [
        [constraints.describe(it) for it in items if it[0] != Kind.NONCE] for items in found.grants
    ]
    if as_json:
        listed = [[{"kind": kind, "value": value} for kind, value in each] for each in frames]
        print_json({"device": found.device.hex(), "id": found.id.hex(), "frames": listed})
        return
    lines = (printable(", ".join(map(" ".join, each))) for each in frames)
    rows = [[f"frame {number}", line] for number, line in enumerate(lines, 1)]
    print_table([["device", found.device.hex()], ["id", found.id.hex()], *rows])


_calling = adding(
    click.option("--as", "identity", metavar="TOKEN", help="Prove an identity with this."),
    click.option("--bind", metavar="ADDRESS", help="Send from here."),
    click.option("--timeout", default="10s", callback=parsed(units.duration_ns), show_default=True),
)


def _connect(address: str, bind: str | None) -> socket.socket:
    try:
        parts = urlsplit("//" + address.strip().removeprefix("udp://"))
        if not (parts.hostname and parts.port):
            raise ValueError
        family, *_, remote = socket.getaddrinfo(parts.hostname, parts.port, type=socket.SOCK_DGRAM)[
            0
        ]
        sock = socket.socket(family, socket.SOCK_DGRAM)
        sock.bind((bind or "", 0))
        sock.connect(remote)
    except ValueError:
        raise click.UsageError("Write ADDRESS like 127.0.0.1:7000 or [::1]:7000.") from None
    except OSError as error:
        raise Mistake(f"cannot send to {shown(address)}: {error.strerror}") from None
    return sock


def _call(held: Token, address: str, procedure: str, body: bytes, **given: Any) -> bytes:
    timeout = given["timeout"]
    with _mistakes(), _connect(address, given["bind"]) as sock:
        held.check((Kind.CAPABILITY, word(procedure)))
        try:
            reply = channel.call(
                sock,
                held,
                procedure,
                body,
                identity=read_token(given["identity"]) if given["identity"] else None,
                forward_secrecy=given.get("forward_secrecy", False),
                timeout=timeout / units.SECOND,
            )
        except TimeoutError:
            fix = "It may be asleep. It is also silent to a token from another key."
            cause = f"no answer from {address} in {units.show_duration(timeout)}"
            raise Mistake(cause, fix=fix) from None
    if not reply.is_answer:
        raise Mistake(f"refused as {reply.status.name.lower()}: {channel.WHY[reply.status]}")
    return reply.body


@command.command("call")
@click.argument("token")
@click.argument("address")
@click.argument("procedure")
@click.argument("body", default="")
@click.option("--forward-secrecy", is_flag=True, help="Agree on a key with X25519 first.")
@click.option(
    "--service", "path", metavar="CHAIN|FILE.proto", type=PATH, help="BODY and the reply are JSON."
)
@_calling
def call(
    token: str, address: str, procedure: str, body: str, path: Path | None, **given: Any
) -> None:
    """Send one request to HOST:PORT, and print the reply.

    Example: edgectl cap call guest.cap 127.0.0.1:7000 Door.Open please
    """
    held = read_token(token)
    if not path:
        return click.echo(_call(held, address, procedure, os.fsencode(body), **given), nl=False)
    from edgectl._internal.proto.service import Failure  # slow to import

    service = procedures.read_service(path)
    with _mistakes():
        found = service.find(procedure)
        arguments = service.encode(found, procedures.read_json(body))
    try:
        print_json(service.result(found, _call(held, address, found.name, arguments, **given)))
    except Failure as failure:
        raise Mistake(f"failed: {failure}") from None


@command.command("revoke")
@click.argument("token")
@click.argument("address")
@click.argument("target", metavar="ID|TOKEN")
@_calling
def revoke(token: str, address: str, target: str, **given: Any) -> None:
    """End a token, and all that derive from it. The first needs the capability caplets.revoke.

    Example: edgectl cap revoke owner.cap 127.0.0.1:7000 guest.cap
    """
    held = read_token(token)
    if re.fullmatch(r"[0-9a-fA-F]{16}", target.strip()):
        ended = bytes.fromhex(target)
    elif (found := read_token(target)).device == held.device:
        ended = found.id
    else:
        raise Mistake("the two tokens are for different devices")
    _call(held, address, channel.REVOKE, ended, **given)
    click.echo(f"revoked {ended.hex()}")
