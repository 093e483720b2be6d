"""Writes lines to a descriptor that may block, from a thread, so that the caller never waits."""

import os
import select
import threading
from collections import deque

_MAX_QUEUED = 1 << 20  # bytes


class LineWriter:
    """A bounded queue of lines, and the thread that writes them.

    Making the descriptor non-blocking is no alternative, since other processes share its flags.
    """

    def __init__(self, descriptor: int) -> None:
        self.lost = 0  # lines that found the queue full, or whose write failed
        self._descriptor = descriptor
        self._lines = deque[bytes]()  # the first stays here until its write has ended
        self._queued_bytes = 0
        self._changed = threading.Condition()
        self._is_mid_line = False
        threading.Thread(target=self._run, name="line writer", daemon=True).start()

    def write(self, line: str) -> None:
        """Queues a line, or drops it if the queue is full."""
        data = f"{line}\n".encode(errors="backslashreplace")
        with self._changed:
            if self._queued_bytes + len(data) > _MAX_QUEUED:
                self.lost += 1
                return
            self._lines.append(data)
            self._queued_bytes += len(data)
            self._changed.notify_all()

    def flush(self, seconds: float) -> None:
        """Waits up to `seconds` for the queue to empty."""
        with self._changed:
            self._changed.wait_for(lambda: not self._lines, seconds)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
            is_written = self._write_whole(self._lines[0])
            with self._changed:
                self._queued_bytes -= len(self._lines.popleft())
                if not is_written:
                    self.lost += 1
                self._changed.notify_all()

    def _write_whole(self, line: bytes) -> bool:
        """Writes one line, and returns whether all of it was written.

        If a full disk cut the previous line short, a newline goes first, so that the two stay
        apart.
        """
        rest = b"\n" + line if self._is_mid_line else line
        while rest:
            try:
                count = os.write(self._descriptor, rest)
            except BlockingIOError:  # whoever started the host made the descriptor non-blocking
                select.select([], [self._descriptor], [])
            except OSError:
                return False
            else:
                self._is_mid_line = not rest[:count].endswith(b"\n")
                rest = rest[count:]
        return True
