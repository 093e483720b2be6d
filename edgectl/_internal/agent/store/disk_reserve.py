"""A file that holds back some of the disk, for the writes that must work when it is full."""

import os
from contextlib import suppress
from pathlib import Path

SIZE = 4 << 20
STEP = 16 << 10


class DiskReserve:
    def __init__(self, path: Path) -> None:
        self._path = path

    def refill(self) -> None:
        """Takes back as much as the disk has room for."""
        with suppress(OSError), self._path.open("ab") as file:
            for offset in range(file.tell(), SIZE, STEP):
                os.posix_fallocate(file.fileno(), offset, min(STEP, SIZE - offset))

    def release(self, size: int) -> bool:
        """Gives the disk up to `size` bytes. False if there is nothing left to give."""
        try:
            held = self._path.stat().st_size
            os.truncate(self._path, max(held - size, 0))
        except OSError:
            return False
        return held > 0
