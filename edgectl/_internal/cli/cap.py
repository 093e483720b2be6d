"""`edgectl cap`: makes device keys and capability tokens, and calls a device with a token."""

import os
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from edgectl._internal.caplets import channel, constraints
from edgectl._internal.caplets.token import MAX_TEXT, Item, Kind, Token, covers, encode_name
from edgectl._internal.cli import procedures
from edgectl._internal.cli.output import print_json, print_table
from edgectl._internal.cli.parameters import PATH, combined, json_option, parsed
from edgectl._internal.config import units
from edgectl._internal.credentials import device_keys
from edgectl._internal.errors import Mistake, printable, shown, suggest


@contextmanager
def _as_mistakes(where: str = "") -> Iterator[None]:
    """Turns the library's ValueError into a Mistake."""
    try:
        yield
    except ValueError as error:
        raise Mistake.of(error, where) from None


def read_token(given: str) -> Token:
    """Reads a TOKEN argument: a file, `-` for standard input, or the token itself."""
    # A token may be too long for a file's name, for which `Path.exists` would raise.
    if re.match(r"\s*cap\d+\.", given) and not os.path.exists(given):  # noqa: PTH110
        with _as_mistakes():
            return Token.parse(given)
    with (
        click.open_file(given, encoding="utf-8-sig", errors="replace") as file,
        _as_mistakes(given),
    ):
        return Token.parse(file.read(MAX_TEXT + 1))


def _check_offered(rights: list[Item], offered: list[str]) -> None:
    """Refuses a capability that matches none of the `offered` procedures."""
    capabilities = [Item(Kind.CAPABILITY, procedure.encode()) for procedure in offered]
    for right in rights:
        if right.kind != Kind.CAPABILITY:
            continue
        if not any(covers(right, capability) for capability in capabilities):
            name = right.value.decode()
            raise Mistake(f"the chain has no procedure {shown(name)}", fix=suggest(name, offered))


def _read_key(path: Path, rights: list[Item]) -> bytes:
    """Reads a key's file, or a chain's key. A chain's `service` must offer the `rights`."""
    if not (path.is_dir() or path.suffix.lower() in (".yaml", ".yml")):
        return device_keys.read(path)
    from edgectl._internal.build import chain  # slow to import

    loaded = chain.load(path)
    if loaded.service:
        _check_offered(rights, [*loaded.service.procedures, channel.REVOKE])
    caplets_stages = [stage for stage in loaded.stages if stage.is_built_in("caplets")]
    if not (caplets_stages and caplets_stages[0].secret_files):
        cause = (
            "its key is a secret that only a host has" if caplets_stages else "it has no `caplets`"
        )
        raise Mistake(cause, where=str(path), fix="Give the key's file in place of the chain.")
    return device_keys.read(*caplets_stages[0].secret_files.values())


def _repeatable(name: str, metavar: str, read: Callable[[str], object], help: str) -> Any:
    return click.option(name, metavar=metavar, multiple=True, callback=parsed(read), help=help)


_grant_options = combined(
    _repeatable(
        "--allow",
        "PROCEDURE",
        lambda text: Item(Kind.CAPABILITY, encode_name(text, allow_wildcard=True)),
        "A capability. It may end in *.",
    ),
    _repeatable(
        "--name",
        "NAME",
        lambda text: Item(Kind.NAME, encode_name(text)),
        "An identity that it proves.",
    ),
    _repeatable("--expires", "WHEN", constraints.expires, "Such as 1h, or 2030-01-31T12:00Z."),
    click.option(
        "--source", metavar="PREFIX", callback=parsed(constraints.source), help="Only from there."
    ),
    _repeatable(
        "--identity", "NAME", constraints.identity, "Only with a token that has this --name."
    ),
    _repeatable(
        "--program", "FILE.c", lambda text: constraints.program(Path(text)), "Only if it agrees."
    ),
    click.option("-o", "--output", type=PATH, help="A new file, in place of standard output."),
)


@dataclass(frozen=True)
class _Grant:
    """The values of `_grant_options`: a new frame's items, and where the token goes."""

    allow: list[Item]
    name: list[Item]
    expires: list[Item]
    source: Item | None
    identity: list[Item]
    program: list[Item]
    output: Path | None

    @property
    def rights(self) -> list[Item]:
        return self.allow + self.name

    @property
    def constraints(self) -> list[Item]:
        source = [self.source] if self.source else []
        return self.expires + source + self.identity + self.program


def _write_token(token: Token, output: Path | None) -> None:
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
@_grant_options
def mint(path: Path, **options: Any) -> None:
    """Make a token from a device's key.

    Example: edgectl cap mint door.key --allow '*' -o owner.cap
    """
    grant = _Grant(**options)
    if not grant.rights:
        raise click.UsageError("Give --allow or --name. --allow '*' allows everything.")
    with _as_mistakes():
        minted = Token.mint(_read_key(path, grant.rights), grant.rights, grant.constraints)
    _write_token(minted, grant.output)


@command.command("derive")
@click.argument("token")
@_grant_options
def derive(token: str, **options: Any) -> None:
    """Make a weaker token, offline. Without --allow or --name it keeps every capability.

    Example: edgectl cap derive owner.cap --expires 1h -o guest.cap
    """
    grant = _Grant(**options)
    parent = read_token(token)
    with _as_mistakes():
        derived = parent.derive(grant.rights, grant.constraints)
    _write_token(derived, grant.output)


@command.command("inspect")
@click.argument("token")
@json_option
def inspect(token: str, as_json: bool) -> None:
    """Show what each frame says. Only the device can tell whether it is genuine.

    Example: edgectl cap inspect guest.cap
    """
    held = read_token(token)
    frames = [
        [constraints.describe(item) for item in items if item.kind != Kind.NONCE]
        for items in held.grants
    ]
    if as_json:
        listed = [[{"kind": kind, "value": value} for kind, value in frame] for frame in frames]
        print_json({"device": held.device.hex(), "id": held.id.hex(), "frames": listed})
        return
    rows = [["device", held.device.hex()], ["id", held.id.hex()]]
    for number, frame in enumerate(frames, 1):
        items_text = ", ".join(f"{kind} {value}" for kind, value in frame)
        rows.append([f"frame {number}", printable(items_text)])
    print_table(rows)


_call_options = combined(
    click.option("--as", "identity", metavar="TOKEN", help="Prove an identity with this."),
    click.option("--bind", metavar="ADDRESS", help="Send from here."),
    click.option("--timeout", default="10s", callback=parsed(units.duration_ns), show_default=True),
)


def _connect(address: str, bind: str | None) -> socket.socket:
    try:
        parts = urlsplit("//" + address.strip().removeprefix("udp://"))
        if not (parts.hostname and parts.port):
            raise ValueError
        candidates = socket.getaddrinfo(parts.hostname, parts.port, type=socket.SOCK_DGRAM)
        family, *_, remote = candidates[0]
        sock = socket.socket(family, socket.SOCK_DGRAM)
        sock.bind((bind or "", 0))
        sock.connect(remote)
    except ValueError:
        raise click.UsageError("Write ADDRESS like 127.0.0.1:7000 or [::1]:7000.") from None
    except OSError as error:
        raise Mistake(f"cannot send to {shown(address)}: {error.strerror}") from None
    return sock


def _call(
    held: Token,
    address: str,
    procedure: str,
    body: bytes,
    *,
    identity: str | None,
    bind: str | None,
    timeout: int,
    forward_secrecy: bool = False,
) -> bytes:
    """Calls a procedure, and returns the reply's body. `timeout` is in nanoseconds."""
    with _as_mistakes(), _connect(address, bind) as sock:
        held.check(Item(Kind.CAPABILITY, encode_name(procedure)))
        try:
            reply = channel.call(
                sock,
                held,
                procedure,
                body,
                identity=read_token(identity) if identity else None,
                forward_secrecy=forward_secrecy,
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
@_call_options
def call(
    token: str, address: str, procedure: str, body: str, path: Path | None, **options: Any
) -> None:
    """Send one request to HOST:PORT, and print the reply.

    Example: edgectl cap call guest.cap 127.0.0.1:7000 Door.Open please
    """
    held = read_token(token)
    if not path:
        click.echo(_call(held, address, procedure, os.fsencode(body), **options), nl=False)
        return
    from edgectl._internal.proto.service import Failure  # slow to import

    service = procedures.read_service(path)
    with _as_mistakes():
        method = service.find(procedure)
        arguments = service.encode(method, procedures.read_json(body))
    try:
        print_json(service.result(method, _call(held, address, method.name, arguments, **options)))
    except Failure as failure:
        raise Mistake(f"failed: {failure}") from None


@command.command("revoke")
@click.argument("token")
@click.argument("address")
@click.argument("target", metavar="ID|TOKEN")
@_call_options
def revoke(token: str, address: str, target: str, **options: Any) -> None:
    """End a token, and all that derive from it. The first needs the capability caplets.revoke.

    Example: edgectl cap revoke owner.cap 127.0.0.1:7000 guest.cap
    """
    held = read_token(token)
    if re.fullmatch(r"[0-9a-fA-F]{16}", target.strip()):
        revoked_id = bytes.fromhex(target)
    elif (revoked := read_token(target)).device == held.device:
        revoked_id = revoked.id
    else:
        raise Mistake("the two tokens are for different devices")
    _call(held, address, channel.REVOKE, revoked_id, **options)
    click.echo(f"revoked {revoked_id.hex()}")
