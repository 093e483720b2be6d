"""Measures edgectl beside its peers. Needs root, cargo, a C compiler and two quiet cores."""

import json
import os
import sys
from collections.abc import Callable

import cache
import click
import crowds
import deadlines
import deploys
import devices
import instances
import micro_vms
import middlebox
import pools
import web
from rig import Rig, output

BENCHMARKS: dict[str, Callable[[Rig, list[str], float], None]] = {
    each.__name__.replace("_", "-"): each
    for each in (
        *(instances.first_reply, instances.cycle, instances.density, instances.idle),
        *(deadlines.mixed, deadlines.loops, deadlines.decisions),
        *(crowds.parked, crowds.churn, crowds.flood),
        *(micro_vms.warm_pool, micro_vms.isolations),
        *(web.new_clients, web.keep_alive, web.idle_clients, web.inference),
        *(cache.memcached, cache.tenants),
        *(middlebox.copying, middlebox.switch, middlebox.forwarding),
        *(middlebox.lengths, middlebox.firewalls),
        *(deploys.updates, deploys.deploy, deploys.many_chains, pools.pool),
        *(devices.firmware, devices.tokens, devices.guarded_calls),
    )
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option(
    "--isolation", "isolations", multiple=True, help="[default: process, and kvm if it works]"
)
@click.option("--scale", default=1.0, help="Shrinks every count, for a quick try.")
def main(names: tuple[str, ...], isolations: tuple[str, ...], scale: float) -> None:
    if os.geteuid():
        raise click.ClickException("network namespaces need root")
    checks = json.loads(output(sys.executable, "-Pm", "edgectl", "doctor", "--json"))["checks"]
    chosen = list(isolations) or [name for name in ("process", "kvm") if checks[name]["ok"]]
    with Rig() as rig:
        for name in names or BENCHMARKS:
            print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
            BENCHMARKS[name](rig, chosen, scale)


if __name__ == "__main__":
    main()
