"""Reloads that succeed or fail, for the tests of what one daemon hands the next."""

import json
from contextlib import contextmanager

from reloading import Upgradable

QUICK = ("--watch", "0")
LASTING = {"idle_timeout": "1h"}
# The new daemon can take no more files, and finds that out only when the old one has frozen.
STARVED = """import resource
limit = lambda daemon: resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (3, 3))
before('take_over', limit)"""


def started(stack, folder, *paths, link=None, **settings):
    """Starts a host with these chains. With `link`, the host is in that link's namespace."""
    node = stack.enter_context(Upgradable(folder, **settings))
    if link:
        node.command[:0] = link.prefix(link.edge)
    node.start()
    for path in paths:
        node.cli("deploy", path, *QUICK)
    return node


def configure(node, **changes):
    node.settings |= changes
    node.file.write_text(json.dumps(node.settings))


@contextmanager
def reloading(node, **changes):
    """In the block, the new daemon has loaded every chain, and the old one still serves."""
    configure(node, **changes)
    before = node.api.status()
    assert before["packet_path_allocations"] == 0
    with node.waiting_before("take_over") as outcome:
        yield
    assert not outcome.result()["ended"]
    after = node.api.status()
    assert (after["pid"] != before["pid"], after["packet_path_allocations"]) == (True, 0)


def reload(node, **changes):
    with reloading(node, **changes):
        pass


def fail_to_reload(node, **changes):
    """The reload fails at its last step, while clients wait."""
    settings = dict(node.settings)
    configure(node, **changes)
    node.install(STARVED)
    assert "open files" in node.cli("reload", status=1)
    node.install()
    configure(node, **settings)
