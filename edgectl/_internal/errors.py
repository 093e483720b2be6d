"""The one kind of error that users see, and helpers that word its message."""

import difflib
from collections.abc import Iterable
from typing import IO, Any, Self

import click

_MAX_COMPARED = 64  # characters of a wrong word that are compared with the choices
_MAX_QUOTED = 60  # characters of a long value that a message keeps


class Mistake(click.ClickException):
    """An error that the user can mend. It is printed without a traceback, and exits 1.

    The message is `WHERE: error: CAUSE`, with the `fix` on the lines after that.
    """

    def __init__(self, cause: str, *, where: str = "", fix: str = "") -> None:
        lines = [f"{where}: error: {cause}" if where else f"error: {cause}", fix]
        super().__init__(printable("\n".join(filter(None, lines))))

    @classmethod
    def of(cls, error: ValueError | str, where: str) -> Self:
        """Makes one from a message whose first line is the cause, and whose rest is the fix."""
        cause, _, fix = str(error).partition("\n")
        return cls(cause, where=where, fix=fix)

    def show(self, file: IO[Any] | None = None) -> None:
        click.echo(self.message, file=file, err=True)


def printable(text: str) -> str:
    """Escapes each character that a terminal would act on, except newlines and tabs."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a wrong `word`, or else lists all choices."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word.lower()[:_MAX_COMPARED], choices, n=1)
    return f"Did you mean `{nearest[0]}`?" if nearest else f"Choose from: {', '.join(choices)}."


def shown(value: object) -> str:
    """A user's value in backticks, on one line and short enough to quote in a message."""
    text = str(value).replace("\n", "\\n")
    if len(text) > _MAX_QUOTED + len("..."):
        text = f"{text[:_MAX_QUOTED]}..."
    return f"`{text}`"
