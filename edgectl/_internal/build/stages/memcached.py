"""The build's part of the `memcached` stage: how many bytes of items fit in its heap."""

from edgectl._internal.build.chain import Chain
from edgectl._internal.build.stages import Stage


def prepare(stage: Stage, chain: Chain) -> None:
    """Leaves part of the heap for connections, and for the gaps between items."""
    reserve = max(stage.memory // 8, min(stage.memory // 2, 2 << 20))
    stage.settings["capacity"] = str(stage.memory - reserve)
