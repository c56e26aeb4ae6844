"""Writes lines without ever waiting for their reader, and without raising."""

import atexit
import os
import select
import stat
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

_MAX_WAITING_BYTES = 8 * 2**20
_GATHER_SECONDS = 0.01  # so that a busy server wakes the thread once for many lines
_PATIENCE_SECONDS = 3  # at the exit, for a reader that takes nothing


class LineWriter:
    """A file has no reader to wait for, and gets each line at once. Anything else is written by a thread.

    The descriptor stays blocking, because other processes share that setting.
    """

    def __init__(self, descriptor: int) -> None:
        self.on_drop: Callable[[int], object] = lambda _: None
        self._descriptor = descriptor
        self._waiting: deque[bytes] = deque()
        self._taken = self._done = 0  # bytes
        self._lock, self._has_lines = threading.RLock(), threading.Event()
        self._is_file = True
        with suppress(OSError):  # it is closed, and each line fails at once
            self._is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        if not self._is_file:
            threading.Thread(target=self._run, daemon=True, name="lines").start()
            atexit.register(self.flush)

    def write(self, line: bytes) -> None:
        line += b"\n"
        if self._is_file:
            self._send(line)
        elif self._taken - self._done > _MAX_WAITING_BYTES:
            self.on_drop(1)
        else:
            with self._lock:
                self._taken += len(line)
                self._waiting.append(line)
            if not self._has_lines.is_set():
                self._has_lines.set()

    debug = info = warning = error = critical = write  # as structlog calls it

    def flush(self) -> None:
        """Waits for as long as the reader goes on reading."""
        done, deadline = -1, 0.0
        while self._done < self._taken:
            if done != self._done:
                done, deadline = self._done, time.monotonic() + _PATIENCE_SECONDS
            elif time.monotonic() > deadline:
                return
            time.sleep(_GATHER_SECONDS)

    def _run(self) -> None:
        waiting = self._waiting
        while self._has_lines.wait():
            time.sleep(_GATHER_SECONDS)
            self._has_lines.clear()
            while waiting:
                batch = waiting.popleft()
                # A longer write to a pipe could be mixed with another worker's.
                while waiting and len(batch) + len(waiting[0]) <= select.PIPE_BUF:
                    batch += waiting.popleft()
                self._send(batch)
                self._done += len(batch)

    def _send(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # another process has changed the setting
                time.sleep(_GATHER_SECONDS)
            except OSError:
                self.on_drop(data.count(b"\n"))
                return
