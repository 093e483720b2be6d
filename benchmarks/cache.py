"""The `memcached` stage beside the real one, over UDP: 135-byte values, 95% gets."""

from pathlib import Path

from rig import SERVICE, Rig, Server, Tally, in_turns, show


def _real(rig: Rig, count: int) -> Server:
    # Without its background threads, which would only get in each other's way on one core.
    command = f"memcached -u root -t 1 -m 64 -p 0 -l {SERVICE}"
    command += " -o no_lru_maintainer,no_lru_crawler,no_slab_reassign,no_slab_automove"
    return lambda: rig.peers(*([*command.split(), "-U", str(7000 + n)] for n in range(count)))


def chains(rig: Rig, count: int) -> list[Path]:
    return [
        rig.chain(
            "udp",
            "memcached",
            name=f"cache{n}",
            tenant=f"tenant{n}",
            listen=f"udp/{7000 + n}",
            instance="shared",
            memory="64MiB",
        )
        for n in range(count)
    ]


def memcached(rig: Rig, isolations: list[str], scale: float) -> None:
    """One cache, with 128 requests in flight."""
    servers = {"memcached": _real(rig, 1)} | rig.servers(chains(rig, 1), isolations)
    show(in_turns(servers, lambda: rig.tally("cache_load", 1, 3 * scale), scale))


def tenants(rig: Rig, isolations: list[str], scale: float) -> None:
    """500 caches, at a steady rate that is a part of the most that the real ones can answer."""
    count = int(500 * scale)
    real = _real(rig, count)
    with real():
        most = rig.tally("cache_load", count, 3 * scale)["rate"]
    servers = {"memcached": real} | rig.servers(chains(rig, count), isolations)
    parts = (0.5, 0.9)

    # Starting so many takes long, so each start serves both rates.
    def measure() -> Tally:
        tallies = {
            part: rig.tally("cache_load", count, 3 * scale, "--rate", part * most) for part in parts
        }
        return {f"{part} {key}": tallies[part][key] for part in parts for key in tallies[part]}

    both = in_turns(servers, measure, scale)
    for part in parts:
        print(f"{part:.0%} of {most:.0f}/s:")
        show({name: _with_prefix(f"{part} ", tally) for name, tally in both.items()}, "p99")


def _with_prefix(prefix: str, tally: Tally) -> Tally:
    return {key.removeprefix(prefix): it for key, it in tally.items() if key.startswith(prefix)}
