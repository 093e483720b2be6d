"""A pytest plugin for ci/test-arm, since compiling under emulation is very slow.

On x86-64, a test only cross-builds the first chain that it would serve. On Arm, it serves that.
"""

import hashlib
from pathlib import Path

import pytest
from support import ON_ARM

from edgectl import testing
from edgectl._internal import places
from edgectl._internal.build import bundle, chain
from edgectl._internal.build.targets import AARCH64


@pytest.fixture(autouse=True)
def prebuilt(request, monkeypatch):
    # The features of the x86-64 processor mean nothing on Arm.
    monkeypatch.setattr(request.module, "CPU_FLAGS", [], raising=False)

    def place(path):
        key = hashlib.sha256(request.function.__name__.encode() + Path(path).read_bytes())
        return places.cache() / "prebuilt" / f"{key.hexdigest()}.bundle"

    def build(path, *_, **__):
        loaded = chain.load(path)
        built = bundle.seal(loaded, [AARCH64])
        # A bundle would leave its keys behind, so such a chain gains only a full cache.
        if not any(stage.secret_files for stage in loaded.stages):
            place(path).parent.mkdir(exist_ok=True)
            built.write(place(path))
        pytest.skip("built")

    def serve(*paths, **settings):
        return host(*(place(it) if place(it).exists() else it for it in paths), **settings)

    host = testing.Host
    monkeypatch.setattr(testing, "Host", serve if ON_ARM else build)
