"""The layouts of an instance image and of a move's messages change only with `image::FORMAT`."""

import re

from support import ROOT

# The types that pass between daemons, by their files.
TYPES = {
    "edged/src/image/batch.rs": "Origin Record Line",
    "edged/src/image/streams.rs": "StreamRecord",
    "edged/src/image/processor.rs": "Processor",
    "edged/src/keys/key.rs": "Key KeyUse",
    "edged/src/control/moves/messages.rs": "FromSource FromTarget Offer Subject OfferedVersion"
    " BatchHeader",
    "switch/src/client_key.rs": "ClientKey Origin",
    "switch/src/flow_table/saved.rs": "SavedFlow",
    "switch/src/activity.rs": "SavedActivity ClientState Speaker",
    "switch/src/route.rs": "Route MacPair",
    "switch/src/flow_key.rs": "FlowKey",
    "switch/src/stream/saved.rs": "Header",
    "switch/src/stream/mod.rs": "Half",
    "mma/src/pipe/saved.rs": "Header",
}


def source(path):
    return (ROOT / path).read_text()


def constant(path, name):
    return int(re.search(rf"const {name}: u32 = (\d+);", source(path))[1])


def layout(path, name):
    """A type's fields or variants in order, without comments, layout or visibility."""
    body = re.search(rf"(?:struct|enum) {name} {{\n(.*?)\n}}", source(path), re.DOTALL)[1]
    words = re.sub(r"//.*|\bpub(\(\w+\))? ", "", body).split()
    return f"{name}: " + " ".join(words).replace(", }", " }").removesuffix(",")


def test_the_layouts_are_those_of_the_format():
    """A change needs a new `FORMAT` with a list of its own, and code that reads the older ones."""
    listed = source(f"tests/image_formats/{constant('edged/src/image/mod.rs', 'FORMAT')}.txt")
    layouts = [layout(path, name) for path, names in TYPES.items() for name in names.split()]
    assert layouts == listed.splitlines()


def test_the_docs_have_the_current_versions():
    rows = [it.split(" | ") for it in source("docs/compatibility.md").splitlines()]
    for link, path, name in [
        ("images.md#the-format", "edged/src/image/mod.rs", "FORMAT"),
        ("edged/src/reload/messages.rs", "edged/src/reload/messages.rs", "PROTOCOL"),
    ]:
        assert [it[2] for it in rows if link in it[0]] == [str(constant(path, name))]
