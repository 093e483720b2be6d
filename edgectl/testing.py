"""A pytest plugin that serves chains to distinct clients, and measures them.

def test_counts_alone(serve):
    host = serve("chain.yaml")
    first, second = host.client(), host.client()
    assert first.request(b"") == b"1\\n"
    assert second.request(b"") == b"1\\n"

def test_starts_soon(bench):
    bench("chain.yaml").first_reply().assert_at_most("2ms", percentile=99)
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from edgectl._internal.bench.measurement import Measurement
from edgectl._internal.bench.plugin import Bench, bench
from edgectl._internal.bench.subject import Subject
from edgectl._internal.client.temporary_host import Client, Host, HostError

__all__ = ["Bench", "Client", "Host", "HostError", "Measurement", "Subject", "bench", "serve"]


@pytest.fixture
def serve(request: pytest.FixtureRequest) -> Iterator[Callable[..., Host]]:
    """Starts a `Host` that lasts for the test. Paths are relative to the test's file."""
    with ExitStack() as stack:

        def start(*chains: str | Path, **settings: Any) -> Host:
            paths = [request.path.parent / chain for chain in chains]
            return stack.enter_context(Host(*paths, **settings))

        yield start
