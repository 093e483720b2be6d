"""Decides from a new version's counters whether it has failed its watch. It does no I/O."""

from edgectl._internal.agent.problems import Problem
from edgectl._internal.daemon_protocol import VersionReply

_CONCLUSIVE_CRASHES = 5  # with this many, a version can fail before its watch is over
_MIN_RESPONSES = 10  # fewer are too few to judge
# With this many 5xx, and after this many seconds, a version can fail before its watch is over. The
# time lets it get over a bad start, which under load is many responses.
_CONCLUSIVE_5XX = 20
_CONCLUSIVE_SECONDS = 1
# The new version's share of 5xx must exceed the old one's by more than this, which allows for the
# old one's being a small sample.
_MARGIN = 0.25
_OUTAGE_STREAK = 5  # an old version whose last so many responses were all 5xx is failing now


def check_crashes(new: VersionReply, elapsed: float, *, is_over: bool) -> None:
    """Raises Problem if most instances or most requests have crashed.

    `is_over` says that the watch has ended.
    """
    crashed, started, responses = new["crashed"], new["started"], new["responses"]
    is_conclusive = crashed >= _CONCLUSIVE_CRASHES
    fix = "`edgectl logs` shows where."
    if 2 * crashed > started and (is_conclusive or is_over):
        raise Problem(f"it crashed on {crashed} of its first {started} clients\n{fix}")
    # Clients that send no request, such as a load balancer's TCP checks, can be most instances.
    has_had_time = is_over or elapsed >= _CONCLUSIVE_SECONDS
    if new["reports_responses"] and crashed > responses and is_conclusive and has_had_time:
        cause = f"it crashed {crashed} times, and answered {responses} of its requests"
        raise Problem(f"{cause}\n{fix}")


def is_mostly_abandoned(new: VersionReply) -> bool:
    """Whether most requests ended without a response, as they do when a version hangs.

    That earns only a warning, since any client can send a healthy version requests and leave.
    """
    abandoned = new["abandoned_requests"]
    return abandoned > new["responses"] and abandoned >= _MIN_RESPONSES


def answers_mostly_5xx(new: VersionReply, elapsed: float, *, is_over: bool) -> bool:
    """Whether most responses were 5xx, and that is enough to go by after `elapsed` seconds."""
    errors, responses = new["responses_5xx"], new["responses"]
    is_conclusive = errors >= _CONCLUSIVE_5XX and elapsed >= _CONCLUSIVE_SECONDS
    return 2 * errors > responses and responses >= _MIN_RESPONSES and (is_conclusive or is_over)


def check_5xx(new: VersionReply, old: VersionReply | None) -> None:
    """For a version that `answers_mostly_5xx`: raises Problem unless the old one does no better.

    If both fail, as when their backend is down, going back would mend nothing.
    """
    errors, responses = new["responses_5xx"], new["responses"]
    cause = f"it answered {errors} of its first {responses} requests with 5xx"
    if recent := old["recent_5xx"] if old else []:
        is_in_outage = all(recent[:_OUTAGE_STREAK])
        if is_in_outage or errors / responses <= sum(recent) / len(recent) + _MARGIN:
            return
        cause += f", and the old version {sum(recent)} of its last {len(recent)}"
    fix = "`edgectl logs` may show why. If that is expected, deploy with `--watch 0`."
    raise Problem(f"{cause}\n{fix}")
