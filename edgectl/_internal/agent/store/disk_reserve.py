"""A file that reserves disk space, for the database's writes that must work on a full disk."""

import os
from contextlib import suppress
from pathlib import Path

SIZE = 4 << 20
STEP = 16 << 10  # the bytes that are allocated at a time, and the least that are released


class DiskReserve:
    def __init__(self, path: Path) -> None:
        self._path = path

    def refill(self) -> None:
        """Grows the file toward SIZE, as far as the disk has room."""
        with suppress(OSError), self._path.open("ab") as file:
            for offset in range(file.tell(), SIZE, STEP):
                os.posix_fallocate(file.fileno(), offset, min(STEP, SIZE - offset))

    def has_over_half(self) -> bool:
        try:
            return self._path.stat().st_size > SIZE // 2
        except OSError:
            return False

    def release(self, size: int) -> bool:
        """Frees up to `size` bytes. Returns False if the reserve had none left."""
        try:
            held = self._path.stat().st_size
            os.truncate(self._path, max(held - size, 0))
        except OSError:
            return False
        return held > 0
