"""The errors that the agent expects. Each has the HTTP status with which the API reports it."""

from collections.abc import Iterator
from contextlib import contextmanager


class Problem(Exception):
    """A refusal or an expected failure. Its message's first line is the cause; the rest, a fix."""

    status = 400


class Unauthorized(Problem):
    status = 401


class Forbidden(Problem):
    status = 403


class NotFound(Problem):
    status = 404


class TooSlow(Problem):
    status = 408


class Incomplete(Problem):
    """An upload leaves out a blob that the host does not have."""

    status = 409


class TooLarge(Problem):
    status = 413


class Misdirected(Problem):
    """A request concerns keys that another host owns by now. It may be sent there."""

    status = 421


class Busy(Problem):
    """Another change is under way."""

    status = 423


class TooMany(Problem):
    status = 429


class Unavailable(Problem):
    """Something that the host relies on does not answer."""

    status = 503


class DiskError(Problem):
    status = 507


@contextmanager
def storing(what: str = "bundle") -> Iterator[None]:
    """Turns the block's failure to write a file into a DiskError."""
    try:
        yield
    except OSError as error:
        raise DiskError(
            f"cannot store the {what}: {error.strerror}\nNothing was changed."
        ) from None
