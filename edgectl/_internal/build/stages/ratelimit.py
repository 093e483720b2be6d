"""The build's part of the `ratelimit` stage: `rate` is the default of both `up` and `down`."""

from edgectl._internal.build.chain import Chain
from edgectl._internal.build.stages import Stage


def encode(stage: Stage) -> None:
    if rate := stage.settings.pop("rate", None):
        stage.settings = {"up": rate, "down": rate} | stage.settings


def prepare(stage: Stage, _: Chain) -> None:
    encode(stage)
