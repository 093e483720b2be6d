"""The times of a host's orderly stop, which `run` and `serve` share."""

from edgectl._internal.config import units

DEFAULT_DELAY_NS = 5 * units.SECOND  # for which health checks fail before anything else changes
DEFAULT_TIMEOUT_NS = 30 * units.SECOND  # for the requests in flight
NOTICE_SECONDS = 60  # the most that the daemon then spends on giving instances notice
_LONGEST_NS = 3600 * units.SECOND


def read_time(value: object) -> int:
    """Reads a delay or a timeout, in nanoseconds."""
    ns = 0 if value == "0" else units.duration_ns(value)
    if ns > _LONGEST_NS:
        raise ValueError(f"{units.show_duration(ns)} is out of range\nChoose from 0s to 1h.")
    return ns
