"""The agent's own log, which never blocks, and times as it writes them."""

import functools
import json
import logging
import time
from datetime import UTC, datetime

from edgectl._internal.agent.line_writer import LineWriter

_SPARING_SECONDS = 60
_quiet_until: dict[str, float] = {}  # by message


def timestamp(seconds: float | None = None, precision: str = "seconds") -> str:
    when = datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC)
    return when.isoformat(timespec=precision).replace("+00:00", "Z")


@functools.cache
def writer() -> LineWriter:
    """The first call starts a thread."""
    return LineWriter(2)


def log(level: str, message: str, **more: object) -> None:
    """A line of JSON, like those of `edged` on the same standard error."""
    record = {"time": timestamp(precision="milliseconds"), "level": level, "message": message}
    writer().write(json.dumps(record | more))


def log_sparingly(level: str, message: str, **more: object) -> None:
    """At most once a minute, for what may happen without pause. `message` must be a constant."""
    if (now := time.monotonic()) >= _quiet_until.get(message, 0):
        _quiet_until[message] = now + _SPARING_SECONDS
        log(level, message, **more)


def flush() -> None:
    """Before the agent ends. It gives up on a standard error that is not read."""
    writer().flush(1)


class _Libraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and isinstance(record.exc_info[1], MemoryError):
            return log_sparingly("warning", "the agent is short of memory")
        level = "error" if record.levelno >= logging.ERROR else "warning"
        log_sparingly(level, f"a report from {record.name}", report=self.format(record))


def take_over() -> None:
    """Sends the reports of asyncio and other libraries to this log, and Python's warnings too."""
    writer()
    logging.basicConfig(level=logging.WARNING, handlers=[_Libraries()], format="%(message)s")
    logging.captureWarnings(True)
