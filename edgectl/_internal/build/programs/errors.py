"""The error of this package, and how it comes to be reported at a line of chain.yaml."""

from collections.abc import Iterator
from contextlib import contextmanager

from edgectl._internal.build.stages import Stage
from edgectl._internal.errors import Mistake

MAX_NAMED = 5  # files in one message
_MAX_QUOTED = 200  # characters


class ProgramError(Exception):
    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.fix = fix


@contextmanager
def blaming(stage: Stage, *key: str | int) -> Iterator[None]:
    """Reports the block's ProgramError at the line of one of the stage's keys."""
    try:
        yield
    except ProgramError as error:
        where = stage.document.where((*stage.key, *key))
        raise Mistake(error.cause, where=where, fix=error.fix) from None


def quoted(path: object) -> str:
    """A path in backticks. Of a long path this keeps both ends, since the end has the name."""
    text = str(path).replace("\n", "\\n")
    if len(text) > _MAX_QUOTED:
        text = f"{text[: _MAX_QUOTED // 2]}...{text[-_MAX_QUOTED // 2 :]}"
    return f"`{text}`"
