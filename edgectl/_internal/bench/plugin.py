"""pytest's side: its options, the `bench` fixture, and what becomes of a run's results."""

import inspect
import json
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from edgectl._internal import places
from edgectl._internal.bench import servers, tables, traffic
from edgectl._internal.bench.measurement import Measurement, merged
from edgectl._internal.bench.results import Results
from edgectl._internal.bench.subject import Subject
from edgectl._internal.errors import Mistake
from edgectl._internal.text_table import table

if TYPE_CHECKING:
    from edgectl._internal.bench.run import Saved

# Results travel in a test's report, which also gets them out of an xdist worker.
_PROPERTY = "edgectl"
_RESULTS = pytest.StashKey[Results]()
_SAVED: "pytest.StashKey[Saved]" = pytest.StashKey()


class Bench:
    """Makes a `Subject` of a chain's file, or of any server's URL."""

    def __init__(self, stack: ExitStack, folder: Path, results: Results) -> None:
        self._stack, self._folder, self._results = stack, folder, results
        self._names: list[str] = []

    def __call__(
        self,
        target: str | os.PathLike[str],
        *,
        name: str | None = None,
        payload: bytes | None = None,
        expect: bytes = b"",
        path: str | None = None,
        domain: str = "localhost",
        listen: str | None = None,
        isolation: str = "auto",
        options: Sequence[str] = (),
    ) -> Subject:
        wish = traffic.Wish(payload, expect, path, domain, listen)
        if isinstance(target, str) and "://" in target:
            host, sent = traffic.for_url(target, wish)
            server, own_name = (
                servers.Server(servers.elsewhere(host, None)),
                target.partition(":")[0] + " server",
            )
        else:
            chain = servers.describe(self._folder / target)
            sent, own_name = traffic.for_chain(chain, wish), chain["name"]
            server = servers.started(
                self._stack, self._folder / target, chain, sent, isolation, options
            )
        self._names.append(name := name or own_name)
        count = self._names.count(name)
        return Subject(f"{name} {count}" if count > 1 else name, server, sent, self._results)

    def in_turns(self, *measures: Callable[[], Measurement], rounds: int = 3) -> list[Measurement]:
        """Calls one after the other, round and round, so that a slow minute slows them all."""
        taken = [[measure() for measure in measures] for _ in range(rounds)]
        return [reduce(merged, each) for each in zip(*taken, strict=True)]


def results_of(request: pytest.FixtureRequest) -> Results:
    about = " ".join((inspect.getdoc(request.function) or "").split())
    results: Results = request.node.stash.setdefault(_RESULTS, Results(request.node.nodeid, about))
    return results


@pytest.fixture
def bench(request: pytest.FixtureRequest) -> Iterator[Bench]:
    """Measures chains, whose paths are relative to the test's file, and other servers."""
    with ExitStack() as stack:
        yield Bench(stack, request.path.parent, results_of(request))


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("edgectl", "what the `bench` fixture measures").addoption
    add("--edgectl-report", metavar="FILE", type=Path, help="Write it as HTML, with plots.")
    add("--edgectl-save", metavar="FILE", type=Path, help="Write it as JSON.")
    add(
        "--edgectl-compare",
        metavar="FILE",
        type=Path,
        help="Fail a test that does worse than in this saved run.",
    )
    add(
        "--edgectl-tolerance",
        metavar="RATIO",
        type=float,
        default=1.25,
        help="How many times as bad it may be (1.25).",
    )


class _Collector:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.all: list[dict[str, Any]] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call":
            self.all += [
                it
                for key, it in report.user_properties
                if key == _PROPERTY and isinstance(it, dict)
            ]

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if not self.all:
            return
        from edgectl._internal.bench import run  # slow to import

        for results in self.all:
            terminalreporter.section(results["name"], "-")
            rows = tables.figures([it for it in results["measurements"] if not it["axis"]])
            for line in [*table(rows), *table(tables.targets(results)), *results["notes"]]:
                terminalreporter.line(line)
        whole = run.of(self.all)
        if path := self.config.option.edgectl_save:
            with places.writing(path) as temporary:
                temporary.write_text(json.dumps(whole))
            terminalreporter.line(f"saved in {path}")
        if path := self.config.option.edgectl_report:
            from edgectl._internal.bench import report  # slower still

            report.write(whole, path)
            terminalreporter.line(f"the report is {path}")


def pytest_configure(config: pytest.Config) -> None:
    for path in filter(None, (config.option.edgectl_save, config.option.edgectl_report)):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise pytest.UsageError(f"{path} is not a file that can be written")
    if not config.option.edgectl_tolerance > 0:
        raise pytest.UsageError("--edgectl-tolerance must be a ratio, such as 1.25")
    if config.option.edgectl_compare:
        from edgectl._internal.bench.run import Saved  # slow to import

        try:
            config.stash[_SAVED] = Saved(config.option.edgectl_compare)
        except Mistake as mistake:
            raise pytest.UsageError(mistake.message) from None
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Collector(config))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    results, saved, worse = item.stash.get(_RESULTS, None), item.config.stash.get(_SAVED, None), []
    try:
        yield
    except BaseException as error:
        if results:
            results.notes.append(f"It ended early: {str(error).partition(chr(10))[0]}")
        raise
    finally:
        if results and (results.measurements or results.notes):
            for text, times in saved.compare(results.as_json()) if saved else ():
                results.notes.append(f"{text}.")
                if times is not None and times > item.config.option.edgectl_tolerance:
                    worse.append(f"{text}: {times:.2f} times as bad")
            item.user_properties.append((_PROPERTY, results.as_json()))
    if worse:
        pytest.fail("\n".join(worse), pytrace=False)
