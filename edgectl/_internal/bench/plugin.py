"""The pytest plugin: the `bench` fixture, its options, and the summary, report and comparison."""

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
        self._stack = stack
        self._folder = folder
        self._results = results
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
        callees: Sequence[str | os.PathLike[str]] = (),
    ) -> Subject:
        choices = traffic.Choices(payload, expect, path, domain, listen)
        if isinstance(target, str) and "://" in target:
            host, requests = traffic.for_url(target, choices)
            server = servers.Server(servers.generator_for(host, sources=None))
            default_name = target.partition(":")[0] + " server"
        else:
            file = self._folder / target
            chain = servers.describe(file)
            requests = traffic.for_chain(chain, choices)
            others = [self._folder / callee for callee in callees]
            server = servers.start(self._stack, file, chain, requests, isolation, options, others)
            default_name = chain["name"]
        name = name or default_name
        self._names.append(name)
        count = self._names.count(name)
        return Subject(f"{name} {count}" if count > 1 else name, server, requests, self._results)

    def in_turns(self, *measures: Callable[[], Measurement], rounds: int = 3) -> list[Measurement]:
        """Calls all `measures` in each round, so that a slow minute slows them all.

        Returns a measurement for each, with its rounds merged.
        """
        by_round = [[measure() for measure in measures] for _ in range(rounds)]
        return [reduce(merged, by_measure) for by_measure in zip(*by_round, strict=True)]


def results_of(request: pytest.FixtureRequest) -> Results:
    """The requesting test's results, which its docstring describes."""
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
    """Gathers every test's results in the main process, and reports them at the end."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.all_results: list[dict[str, Any]] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call":
            for key, value in report.user_properties:
                if key == _PROPERTY and isinstance(value, dict):
                    self.all_results.append(value)

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if not self.all_results:
            return
        from edgectl._internal.bench import run  # slow to import

        for results in self.all_results:
            terminalreporter.section(results["name"], "-")
            rows = tables.figures(tables.without_curves(results["measurements"]))
            for line in [*table(rows), *table(tables.targets(results)), *results["notes"]]:
                terminalreporter.line(line)
        whole_run = run.of(self.all_results)
        if path := self.config.option.edgectl_save:
            with places.writing(path) as temporary:
                temporary.write_text(json.dumps(whole_run))
            terminalreporter.line(f"saved in {path}")
        if path := self.config.option.edgectl_report:
            from edgectl._internal.bench import report  # slow to import

            report.write(whole_run, path)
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
    if not hasattr(config, "workerinput"):  # which only an xdist worker has
        config.pluginmanager.register(_Collector(config))


def _compare(results: Results, saved: "Saved", tolerance: float) -> list[str]:
    """Adds each comparison to the notes of `results`. Returns those that are past `tolerance`."""
    regressions = []
    for text, times_as_bad in saved.compare(results.as_json()):
        results.notes.append(f"{text}.")
        if times_as_bad is not None and times_as_bad > tolerance:
            regressions.append(f"{text}: {times_as_bad:.2f} times as bad")
    return regressions


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Puts a test's results in its report, and fails it if it did worse than the saved run."""
    __tracebackhide__ = True
    results = item.stash.get(_RESULTS, None)
    saved = item.config.stash.get(_SAVED, None)
    regressions = []
    try:
        yield
    except BaseException as error:
        if results:
            first_line = str(error).partition("\n")[0]
            results.notes.append(f"It ended early: {first_line}")
        raise
    finally:
        if results and (results.measurements or results.notes):
            if saved:
                regressions = _compare(results, saved, item.config.option.edgectl_tolerance)
            item.user_properties.append((_PROPERTY, results.as_json()))
    if regressions:
        pytest.fail("\n".join(regressions), pytrace=False)
