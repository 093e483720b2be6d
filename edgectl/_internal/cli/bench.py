"""`edgectl bench`: takes all six of `Subject`'s measurements of a chain, and prints them."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from ipaddress import IPv4Network
from pathlib import Path

import click

from edgectl._internal.bench import servers, tables, traffic
from edgectl._internal.bench.results import Results
from edgectl._internal.bench.subject import CLIENTS, Subject, Unmeasurable
from edgectl._internal.cli import hosting, target
from edgectl._internal.cli.output import print_json, print_table
from edgectl._internal.cli.parameters import PATH, json_option, parsed
from edgectl._internal.client.temporary_host import HostError
from edgectl._internal.config import units
from edgectl._internal.errors import Mistake, printable, shown

_MAX_RATE = 1_000_000
_MAX_SECONDS = 600


def _rate(text: str) -> int:
    rate = units.count(text.strip().removesuffix("/s"))
    if not 1 <= rate <= _MAX_RATE:
        raise ValueError(f"{shown(text)} is not from 1 to {_MAX_RATE:,}")
    return rate


def _seconds(text: str) -> float:
    seconds = units.duration_ns(text) / units.SECOND
    if not 1 <= seconds <= _MAX_SECONDS:
        raise ValueError(f"{shown(text)} is not from 1s to 10min")
    return seconds


def _payload(text: str | None, file: Path | None, size: int | None) -> bytes | None:
    """The payload that an option gives. One that is too large is cut to one byte too many."""
    if len([given for given in (text, file, size) if given is not None]) > 1:
        raise click.UsageError("Give only one of --payload, --payload-file and --size.")
    if file is not None:
        with file.open("rb") as opened:
            return opened.read(traffic.MAX_PAYLOAD + 1)
    if size is not None:
        return b"x" * min(size, traffic.MAX_PAYLOAD + 1)
    return None if text is None else os.fsencode(text)


def _measure(
    subject: Subject, results: Results, rate: int | None, seconds: float, clients: int
) -> None:
    """Fills `results`, in about `seconds` in all. A figure that cannot be had becomes a note."""
    # The steps that leave the most instances behind on the host come last.
    steps: dict[str, Callable[[], object]] = {
        "memory per client": partial(subject.memory_per_client, clients=clients),
        "CPU per request": partial(
            subject.cpu_per_request, rate=rate, seconds=max(seconds / 20, 1), clients=clients
        ),
        "latency": partial(subject.latency, rate=rate, seconds=seconds / 8, clients=clients),
        "throughput": partial(subject.throughput, seconds=seconds / 4, clients=clients),
        "first reply": partial(subject.first_reply, rate=rate, seconds=seconds / 8),
        "churn": partial(subject.churn, seconds=seconds / 4),
    }
    with click.progressbar(
        steps,
        label="measuring",
        item_show_func=lambda name: name,
        show_eta=False,
        file=sys.stderr,
        hidden=not sys.stderr.isatty(),
    ) as names:
        for name in names:
            try:
                steps[name]()
            except Unmeasurable as error:
                results.notes.append(
                    f"{name} was not measured: {error.message.removeprefix('error: ')}"
                )


def _print_results(results: Results) -> None:
    click.echo(f"{results.name}: {results.about}\n")
    heading, *figures = tables.figures(tables.without_curves(results.as_json()["measurements"]))
    rows = [[title.upper() for title in heading]]
    rows += [[printable(cell) for cell in figure] for figure in figures]
    print_table(rows)
    for note in results.notes:
        click.echo(note)


@click.command("bench")
@click.argument("chain", metavar="CHAIN|BUNDLE", type=PATH)
@click.option(
    "--rate",
    metavar="N",
    callback=parsed(_rate),
    help="Requests a second for the latencies.  [default: up to 1000]",
)
@click.option(
    "--duration",
    metavar="TIME",
    default="20s",
    callback=parsed(_seconds),
    show_default=True,
    help="About how long it takes.",
)
@click.option(
    "--concurrency",
    type=click.IntRange(1, 4096),
    default=CLIENTS,
    show_default=True,
    help="The clients that stay.",
)
@click.option("--payload", metavar="TEXT", help="A request, or for HTTP the body of a POST.")
@click.option("--payload-file", metavar="FILE", type=PATH, help="The same, from a file.")
@click.option(
    "--size", metavar="BYTES", callback=parsed(units.size_bytes), help="The same, of so many x."
)
@click.option("--expect", metavar="TEXT", default="", help="What a right reply holds.")
@click.option("--path", help="Send HTTP requests for this.  [default: /]")
@click.option(
    "--domain", default="localhost", show_default=True, help="For TLS and the Host header."
)
@click.option(
    "--listen", metavar="PROTO/PORT", help="Which of the chain's ports.  [default: its first]"
)
@click.option(
    "--callee",
    "callees",
    metavar="CHAIN",
    type=PATH,
    multiple=True,
    help="Also serve this chain, which the measured one calls.",
)
@hosting.isolation_option
@hosting.secret_option
@click.option(
    "--host", metavar="URL|local", help="Measure the chain on this running host. It gets real load."
)
@click.option("--token", envvar="EDGECTL_TOKEN", help="For a URL. Better set EDGECTL_TOKEN.")
@click.option(
    "--ca",
    metavar="FILE",
    type=PATH,
    envvar="EDGECTL_CA",
    help="Who signed the host's certificate.",
)
@click.option("--address", help="With --host: where to send the load.  [default: the chain's]")
@click.option(
    "--sources",
    metavar="PREFIX",
    callback=parsed(IPv4Network),
    help="With --host: this machine's addresses, for clients.",
)
@click.option("--report", metavar="FILE", type=PATH, help="Also write an HTML page with plots.")
@json_option
def command(
    chain: Path,
    rate: int | None,
    duration: float,
    concurrency: int,
    payload: str | None,
    payload_file: Path | None,
    size: int | None,
    expect: str,
    path: str | None,
    domain: str,
    listen: str | None,
    callees: tuple[Path, ...],
    isolation: str | None,
    secret_files: tuple[str, ...],
    host: str | None,
    token: str | None,
    ca: Path | None,
    address: str | None,
    sources: IPv4Network | None,
    report: Path | None,
    as_json: bool,
) -> None:
    """Measure a chain's latency, throughput, churn, memory and CPU.

    It starts a host for the chain, unless it is given --host.

    Example: edgectl bench chains/https.yaml --report https.html
    """
    from edgectl._internal.bench import run  # slow to import

    if host is None and (address or sources):
        raise click.UsageError("--address and --sources need --host.")
    if host is not None and (isolation or secret_files or callees):
        raise click.UsageError(
            "--callee, --isolation and --secret do not go with --host, which has its own."
        )
    if report and (report.is_dir() or not os.access(report.parent, os.W_OK)):
        raise Mistake("it is not a file that can be written", where=str(report))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the host is stopped
    choices = traffic.Choices(
        _payload(payload, payload_file, size), os.fsencode(expect), path, domain, listen
    )
    manifest = servers.describe(chain, hosting.paths_of_secrets(secret_files))
    requests = traffic.for_chain(manifest, choices)
    try:
        with ExitStack() as stack:
            if host is None:
                options = [f"--secret={word}" for word in secret_files]
                server = servers.start(
                    stack, chain, manifest, requests, isolation or "auto", options, callees
                )
            else:
                api = target.make_api(host=host, pool=None, token=token, ca=ca)
                server = servers.running(manifest, api, address, sources)
            assert server.status
            about = f"{requests}, under {server.status()['isolation']} isolation."
            results = Results(f"{manifest['tenant']}/{manifest['name']}", about)
            subject = Subject(manifest["name"], server, requests, results)
            _measure(subject, results, rate, duration, concurrency)
    except HostError as error:
        raise Mistake("the host failed", fix=str(error).strip()) from None
    whole_run = run.of([results.as_json()])
    if as_json:
        print_json(whole_run)
    else:
        _print_results(results)
    if report:
        from edgectl._internal.bench import report as page  # slow to import

        page.write(whole_run, report)
