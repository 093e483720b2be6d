"""`edgectl instances`: lists and manages the keys of a per-key chain, and backs their data up."""

import itertools
import json
import re
import time
from collections.abc import Iterable
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

import click
from click.shell_completion import CompletionItem

from edgectl._internal.abi import ABI
from edgectl._internal.cli import private_files, questions, target
from edgectl._internal.cli.chain_names import find_chain, full_name
from edgectl._internal.cli.output import print_json, print_table, show_stored
from edgectl._internal.cli.parameters import PATH, combined, json_option, parsed
from edgectl._internal.client.api import Api, Refused
from edgectl._internal.client.instances import Instances, OfAgent, keyed_chains
from edgectl._internal.config import fields, units
from edgectl._internal.daemon_protocol import (
    HAS_DATA,
    MAX_PAGE,
    NO_SUCH_KEY,
    STORE_IS_NOT_EMPTY,
    KeyRow,
)
from edgectl._internal.errors import Mistake, printable, shown

_BACKUP_SUFFIX = ".backup"
_WIDEST_KEY = 48  # characters; a longer key shifts only its own row


def _text(word: str) -> str:
    try:
        word.encode()
    except UnicodeEncodeError:
        raise ValueError("it is not UTF-8") from None
    return word


_chain_argument = click.argument("name", metavar="CHAIN", shell_complete=target.complete_chain)
_key_arguments = combined(_chain_argument, click.argument("key", callback=parsed(_text)))
_force_option = click.option("--force", is_flag=True, help="Replace the file if it exists.")


class _ListByDefault(click.Group):
    """Takes `instances CHAIN` for `instances list CHAIN`, and the chain before a command too."""

    ignore_unknown_options = True

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in self.commands:
            if len(args) > 1 and args[1] in self.commands and not args[0].startswith("-"):
                args = [args[1], args[0], *args[2:]]
            else:
                args = ["list", *args]
        return super().resolve_command(ctx, args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        chains = target.complete_chain(ctx, click.Argument(["name"]), incomplete)
        return [*super().shell_complete(ctx, incomplete), *map(CompletionItem, chains)]


@click.group(
    "instances",
    cls=_ListByDefault,
    invoke_without_command=True,
    subcommand_metavar="[CHAIN | COMMAND [ARGS]...]",
)
@click.pass_context
def command(context: click.Context) -> None:
    """List and manage the keys of a per-key chain.

    With only CHAIN, it lists that chain's keys. A KEY is written as the list shows it.

    Example: edgectl instances notes-app
    """
    if context.invoked_subcommand is None:
        with list_all.make_context("list", [], parent=context) as inner:
            list_all.invoke(inner)


def _open(api: Api, name: str) -> Instances:
    kind, chains = keyed_chains(api)
    if not any(name in (chain["name"], full_name(chain)) for chain in chains):
        others = api.get("/v1/chains") if kind is OfAgent else api.status()["chains"]
        known = {full_name(chain): chain for chain in chains + others}
        other = full_name(find_chain(name, list(known.values())))
        fix = "It lacks `instance: per-key`. `edgectl instances` lists the chains that have keys."
        raise Mistake(f"chain {other} has no keys", fix=fix)
    return kind(api, full_name(find_chain(name, chains)))


def _open_for_login(api: Api, name: str) -> Instances:
    """As `_open`, but also with a token that may only bind, and so cannot list chains."""
    try:
        return _open(api, name)
    except Refused as refusal:
        if refusal.status != HTTPStatus.FORBIDDEN:
            raise
    return OfAgent(api, quote(name if "/" in name else f"{api.get('/v1/self')['tenant']}/{name}"))


def _say(answer: dict[str, Any], text: str, as_json: bool) -> None:
    if as_json:
        print_json(answer)
    else:
        click.echo(printable(text))


def _note_missing_kind(key: str) -> None:
    """For a key that was not found: the user may have left out its kind."""
    if ":" not in key:
        click.echo(
            f"note: {shown(key)} was taken as a name. An account's key starts with `account:`, "
            "and a session's with `session:`.",
            err=True,
        )


def _time(seconds: int | None) -> str:
    return "-" if seconds is None else time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _print_keys(keys: Iterable[KeyRow]) -> None:
    """Prints a table as its rows arrive. The first page sets the width of the keys' column."""
    keys = iter(keys)
    first = list(itertools.islice(keys, MAX_PAGE))
    width = min(max([len("KEY"), *(len(printable(row["key"])) for row in first)]), _WIDEST_KEY)
    line = f"{{:{width}}}  {{:7}}  {{:10}}  {{:20}}  {{}}".format
    click.echo(line("KEY", "STATE", "SIZE", "LAST USED", "EXPIRES"))
    page = first
    while page:
        lines = []
        for row in page:
            times = _time(row["last_used"]), _time(row["expires"])
            size = units.show_size(row["size"])
            lines.append(line(printable(row["key"]), row["state"], size, *times))
        click.echo("\n".join(lines))
        page = list(itertools.islice(keys, MAX_PAGE))


def _print_keys_as_json(keys: Iterable[KeyRow]) -> None:
    """Prints an array as its items arrive, each on a line."""
    before = "["
    for row in keys:
        click.echo(f"{before}\n  {json.dumps(row)}", nl=False)
        before = ","
    click.echo("[]" if before == "[" else "\n]")


def _print_chains(api: Api, as_json: bool) -> None:
    kind, chains = keyed_chains(api)
    rows = [["CHAIN", "STATE", "HOST", "KEYS", "SIZE"]]
    for chain in chains:
        try:
            chain |= kind(api, full_name(chain)).summary()
            amounts = [chain["count"], units.show_size(chain["size"])]
        except Refused as refusal:
            click.echo(refusal.message.replace("error", "warning", 1), err=True)
            chain |= {"count": None, "size": None}
            amounts = ["-", "-"]
        rows.append([full_name(chain), chain["state"], chain["host"] or "-", *amounts])
    if as_json:
        print_json(chains)
    else:
        print_table(rows)


@command.command("list")
@click.argument("name", metavar="[CHAIN]", required=False, shell_complete=target.complete_chain)
@click.option("--limit", type=click.IntRange(1, 10**18), help="Stop after this many keys.")
@json_option
@target.options
def list_all(api: Api, name: str | None, limit: int | None, as_json: bool) -> None:
    """Show a chain's keys, or the chains that have keys.

    Example: edgectl instances list notes-app --json
    """
    if name is None:
        return _print_chains(api, as_json)
    keys = itertools.islice(_open(api, name).rows(min(limit or MAX_PAGE, MAX_PAGE)), limit)
    return _print_keys_as_json(keys) if as_json else _print_keys(keys)


@command.command("end")
@_key_arguments
@json_option
@target.options
def end(api: Api, name: str, key: str, as_json: bool) -> None:
    """End a key's instance. Its data stays.

    Example: edgectl instances end chat lobby
    """
    answer = _open(api, name).end(key)
    _say(answer, f"{answer['key']}: {'ended' if answer['ended'] else 'has no instance'}", as_json)
    if not answer["ended"]:
        _note_missing_kind(key)


@command.command("delete")
@_key_arguments
@questions.yes_option
@json_option
@target.options
def delete(api: Api, name: str, key: str, yes: bool, as_json: bool) -> None:
    """End a key's instance, and delete its data.

    Example: edgectl instances delete notes-app account:alice
    """
    instances = _open(api, name)
    if not yes:
        questions.confirm(f"deletes the data of {_named(key)} in {instances.chain} for good")
    answer = instances.delete(key)
    _say(answer, f"{answer['key']}: {'deleted' if answer['deleted'] else 'has no data'}", as_json)
    if not answer["deleted"]:
        _note_missing_kind(key)


def _named(key: str) -> str:
    """A key for a message, with no more of a session's hash than a list shows."""
    return shown(key[: len("session:") + 16] if key.startswith("session:") else key)


@command.command("export")
@_key_arguments
@click.option("-o", "--output", metavar="FILE", type=PATH, required=True, help="Or - for a pipe.")
@_force_option
@target.options
def export(api: Api, name: str, key: str, output: Path, force: bool) -> None:
    """Write a key's data as a tar file.

    Example: edgectl instances export notes-app account:alice -o alice.tar
    """
    with private_files.creating(output, force=force) as file:
        try:
            _open(api, name).export(key, file)
        except Refused as refusal:
            if NO_SUCH_KEY in refusal.message:
                _note_missing_kind(key)
            raise


@command.command("import")
@_key_arguments
@click.argument("path", metavar="FILE", type=PATH)
@questions.yes_option
@json_option
@target.options
def import_(api: Api, name: str, key: str, path: Path, yes: bool, as_json: bool) -> None:
    """Give a key the data of an export or a tar file.

    It ends the key's instance, and asks before it replaces data. FILE - is standard input.

    Example: edgectl instances import notes-app account:alice alice.tar
    """
    if path.is_dir():
        fix = "Give a tar file of it, from `tar -cf FILE -C FOLDER .`"
        raise Mistake("it is a folder", where=str(path), fix=fix)
    instances = _open(api, name)
    with private_files.seekable(path) as archive:
        try:
            answer = instances.import_(key, archive, replace=yes)
        except Refused as refusal:
            if yes or HAS_DATA not in refusal.message:
                raise
            questions.confirm(f"replaces the data of {_named(key)} in {instances.chain} for good")
            answer = instances.import_(key, archive, replace=True)
    _say(answer, f"{answer['key']}: imported {units.show_size(answer['size'])}", as_json)


def _back_up_all(api: Api, output: Path) -> None:
    kind, chains = keyed_chains(api)
    for chain in chains:
        if chain["state"] != "deployed":
            warning = f"warning: the data of {full_name(chain)} is left out"
            click.echo(f"{warning}, since no per-key chain of that name is deployed", err=True)
    chains = [chain for chain in chains if chain["state"] == "deployed"]
    if not chains:
        raise Mistake("there is no per-key chain to back up")
    failures = []
    with private_files.creating_folder(output) as folder:
        for name in map(full_name, chains):
            if not re.fullmatch(f"{fields.NAME}/{fields.NAME}", name):
                raise Mistake(f"the host lists a chain {shown(name)}, which is not a valid name")
            path = folder / f"{name}{_BACKUP_SUFFIX}"
            path.parent.mkdir(0o700, exist_ok=True)
            try:
                with private_files.creating(path, force=False) as file:
                    kind(api, name).backup(file)
                click.echo(f"{name}: {units.show_size(path.stat().st_size)}")
            except Refused as refusal:
                failures.append(f"{name}: {refusal.message.removeprefix('error: ')}")
    if failures:
        raise Mistake(f"{output} lacks some chains", fix="\n".join(failures))


@command.command("backup")
@click.argument("name", metavar="[CHAIN]", required=False, shell_complete=target.complete_chain)
@click.option(
    "-o",
    "--output",
    metavar="FILE|FOLDER",
    type=PATH,
    required=True,
    help="A file for CHAIN, or - for a pipe. Without CHAIN, a new folder.",
)
@_force_option
@target.options
def backup(api: Api, name: str | None, output: Path, force: bool) -> None:
    """Copy the data of a chain, or of all, as they serve.

    A backup holds the session secret, with which anyone can pose as any user.

    Example: edgectl instances backup notes-app -o notes.backup
    """
    click.echo("note: a backup holds all users' data and the session secret; guard it", err=True)
    if name is None:
        return _back_up_all(api, output)
    with private_files.creating(output, force=force) as file:
        return _open(api, name).backup(file)


@command.command("restore")
@click.argument("words", metavar="[CHAIN] FILE|FOLDER", nargs=-1, required=True)
@json_option
@target.options
def restore(api: Api, words: tuple[str, ...], as_json: bool) -> None:
    """Restore a backup to chains that have no data yet.

    Deploy the chains first. Give CHAIN and its file, or only the folder of a backup of all.

    Example: edgectl instances restore notes-app notes.backup
    """
    if len(words) == 2:
        if Path(words[1]).is_dir():
            fix = f"Give the chain's TENANT/NAME{_BACKUP_SUFFIX} in it, or leave out the chain."
            raise Mistake("it is a folder", where=words[1], fix=fix)
        files = {words[0]: Path(words[1])}
    elif len(words) == 1 and Path(words[0]).is_dir():
        paths = sorted(Path(words[0]).glob(f"*/*{_BACKUP_SUFFIX}"))
        files = {f"{path.parent.name}/{path.stem}": path for path in paths}
        if not files:
            raise Mistake(f"it has no TENANT/NAME{_BACKUP_SUFFIX}", where=words[0])
    else:
        raise click.UsageError("Give CHAIN and FILE, or the FOLDER of a backup of all chains.")
    restored, failures = [], []
    for name, path in files.items():  # a chain that fails does not hold up the others
        try:
            instances = _open(api, name)
            with private_files.seekable(path) as file:
                restored.append({"chain": instances.chain, **instances.restore(file)})
        except Mistake as error:
            failures.append(f"{name}: {error.message.removeprefix('error: ')}")
            if STORE_IS_NOT_EMPTY in error.message:
                failures.append(
                    f"To give up that data, run `edgectl remove {name} --delete-data`. Then deploy "
                    "the chain again, and restore it before any client reaches it."
                )
        else:
            if not as_json:
                click.echo(f"{instances.chain}: restored {show_stored(instances.summary())}")
    if as_json:
        print_json(restored)
    if failures:
        raise Mistake("\n".join(failures))


@command.command("bind")
@_chain_argument
@click.argument("account", callback=parsed(_text))
@click.option(
    "--session",
    metavar="FILE",
    type=click.File("rb"),
    help="The client's cookie, or - for standard input. A new account takes over its data.",
)
@json_option
@target.options
def bind(api: Api, name: str, account: str, session: IO[bytes] | None, as_json: bool) -> None:
    """Print a new cookie that stands for an account.

    Whoever has the cookie is that user, so give it only to a client that has logged in.

    Example: edgectl instances bind notes-app alice
    """
    cookie = session and session.read(2 * ABI["MAX_COOKIE"]).decode(errors="replace").strip()
    answer = _open_for_login(api, name).bind(account.removeprefix("account:"), cookie or None)
    _say(answer, answer["cookie"], as_json)
    if session and not answer["adopted"]:
        click.echo(
            "note: no data was adopted. The account has its own, or the file is not just the "
            "cookie's value of a session that has data.",
            err=True,
        )


@command.command("logout")
@_key_arguments
@json_option
@target.options
def log_out(api: Api, name: str, key: str, as_json: bool) -> None:
    """Revoke all cookies of an account or a session.

    It ends the key's instance. The data stays.

    Example: edgectl instances logout notes-app account:alice
    """
    answer = _open_for_login(api, name).log_out(key)
    _say(answer, f"{answer['key']}: logged out", as_json)
