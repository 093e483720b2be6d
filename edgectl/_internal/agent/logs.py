"""The agent's log: lines of JSON on standard error. Logging never blocks."""

import functools
import json
import logging
import time
from datetime import UTC, datetime

from edgectl._internal.agent.line_writer import LineWriter

_STDERR = 2
_SPARING_SECONDS = 60
_quiet_until: dict[str, float] = {}  # by message: when `log_sparingly` may log it again


def timestamp(seconds: float | None = None, precision: str = "seconds") -> str:
    """Formats a Unix time, by default the present, as RFC 3339 in UTC."""
    when = datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC)
    return when.isoformat(timespec=precision).replace("+00:00", "Z")


@functools.cache
def writer() -> LineWriter:
    """The one writer of standard error. The first call starts its thread."""
    return LineWriter(_STDERR)


def log(level: str, message: str, **fields: object) -> None:
    """Logs a line of JSON, in the same form as `edged` does on the same standard error."""
    record = {"time": timestamp(precision="milliseconds"), "level": level, "message": message}
    writer().write(json.dumps(record | fields))


def log_sparingly(level: str, message: str, **fields: object) -> None:
    """Logs `message` at most once a minute, for a failure that may keep recurring.

    `message` must be a constant, since each distinct one is remembered for good.
    """
    if (now := time.monotonic()) >= _quiet_until.get(message, 0):
        _quiet_until[message] = now + _SPARING_SECONDS
        log(level, message, **fields)


def flush() -> None:
    """Waits for queued lines to be written, but only 1 s: nobody may be reading them."""
    writer().flush(1)


class _LibraryHandler(logging.Handler):
    """Passes the records of Python's `logging` to the agent's log."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and isinstance(record.exc_info[1], MemoryError):
            return log_sparingly("warning", "the agent is short of memory")
        level = "error" if record.levelno >= logging.ERROR else "warning"
        log_sparingly(level, f"a report from {record.name}", report=self.format(record))


def capture_library_logs() -> None:
    """Sends the reports of asyncio and other libraries to this log, and Python's warnings too."""
    writer()
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryHandler()], format="%(message)s")
    logging.captureWarnings(True)
