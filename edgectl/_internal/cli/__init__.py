"""The `edgectl` command.

Each name in `_COMMANDS` is a module here with a click command called `command`. A module is
imported only when it is used, which keeps start-up fast. The other modules here are helpers that
commands share. A command's docstring is its help text. No library code imports this package.
"""

import atexit
import difflib
import gc
import importlib

import click

from edgectl._internal.errors import Mistake

_COMMANDS = [
    "doctor",
    "init",
    "check",
    "build",
    "inspect",
    "run",
    "serve",
    "reload",
    "deploy",
    "rollback",
    "remove",
    "instances",
    "status",
    "top",
    "logs",
    "hosts",
    "token",
    "secret",
    "device",
    "client",
    "cap",
    "plugin",
    "flows",
    "capture",
    "replay",
    "bench",
    "schema",
]


class _Commands(click.Group):
    """A group that imports its commands lazily, and turns an OSError into a Mistake."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        # click suggests only commands that are loaded, and its older versions suggest none.
        word = args[0]
        if word not in _COMMANDS and not word.startswith("-") and not ctx.resilient_parsing:
            nearest = difflib.get_close_matches(word, _COMMANDS, n=1)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            ctx.fail(f"No such command {word!r}.{hint}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click ends quietly on this one
            raise
        except OSError as error:
            fix = "Check the path and its permissions. EDGECTL_HOME moves edgectl's own files."
            where = str(error.filename2 or error.filename or "")
            raise Mistake(error.strerror or str(error), where=where, fix=fix) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="edgectl")
def main() -> None:
    """Give every network client its own fresh, isolated copy of a service.

    Example: edgectl init hello && edgectl run hello
    """
    # A command spends most of its time on imports, whose objects never become garbage. So the
    # collector runs less often than by default, and not at exit.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
