"""Asks the user before a command destroys data. Without a terminal, an option has to say so."""

import sys

import click

from edgectl._internal.errors import Mistake, printable

yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")


def _require_terminal(cause: str, fix: str) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise Mistake(f"{cause}, and there is no terminal to ask on", fix=f"Nothing changed. {fix}")


def confirm(consequence: str) -> None:
    """Returns only if the user agrees. `consequence` completes "This ..."."""
    _require_terminal(f"this {consequence}", "Add --yes to go ahead.")
    click.confirm(printable(f"This {consequence}. Go on?"), abort=True, err=True)


def choose(situation: str, question: str, choices: list[str], *, fix: str) -> str:
    """Returns one of `choices`, unless the user cancels. `fix` names the options that answer."""
    _require_terminal(situation, fix)
    kind = click.Choice([*choices, "cancel"], case_sensitive=False)
    answer: str = click.prompt(f"{situation}. {question}", "cancel", type=kind, err=True)
    if answer == "cancel":
        raise click.Abort
    return answer
