"""The numbers that host and guest share, read from libs/runtime/abi.h, which defines them."""

import re

from edgectl._internal.places import LIBS

_HEADER = (LIBS / "runtime/abi.h").read_text()

# Each `#define ABI_NAME NUMBER`, by NAME.
ABI = {
    name: int(value, 0)
    for name, value in re.findall(r"^#define ABI_(\w+) (\w+)", _HEADER, re.MULTILINE)
}
