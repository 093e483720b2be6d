"""Chooses which of a compiler's warnings a build prints.

A warning in the stage's own code is printed in every build, until it is fixed. A warning in a
library is printed once. A file counts as the stage's own if it mentions fwp.h or FWP_STAGE.
"""

import re
from pathlib import Path

from edgectl._internal.build import cache

# One warning of clang's: the includes, the warning's line, and then its excerpts and notes.
_WARNING = re.compile(
    r"^(?:In file included from .*\n)*(?P<line>(?P<file>[^ \n].*?):\d+:\d+: warning: .*\n)"
    r"(?:(?:In file included from .*\n)*.*: note: .*\n| .*\n)*",
    re.MULTILINE,
)
_COUNT = re.compile(r"^\d+ warnings? generated\.\n", re.MULTILINE)


def worth_printing(output: str, folder: Path) -> str:
    """Returns a compiler's output without the libraries' warnings that were returned before.

    Paths in the output start at `folder`.
    """

    def unless_seen(warning: re.Match[str]) -> str:
        if _is_stage_code(folder / warning["file"]):
            return warning[0]
        marker = cache.entry("warning", folder.resolve(), warning["line"])
        if marker.exists():
            return ""
        marker.touch()
        return warning[0]

    return _COUNT.sub("", _WARNING.sub(unless_seen, output + "\n")).strip()


def _is_stage_code(file: Path) -> bool:
    try:
        content = file.read_bytes()
    except OSError:  # a name from `#line`, or of a generated file
        return False
    return b"fwp.h" in content or b"FWP_STAGE" in content
