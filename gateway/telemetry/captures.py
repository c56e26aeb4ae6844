"""Captured requests: their format, and a bounded folder of JSON lines that only this user can read."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from gateway.config.schema import CaptureConfig
from gateway.telemetry.logs import log
from gateway.telemetry.metrics import Metrics
from gateway.types.provenance import Provenance
from gateway.types.update import EndedBy, Truncation

VERSION = 1
FILES = "capture-*.jsonl"
_FILES_AT_MOST = 8  # of full size. The oldest goes whole
_MAX_WAITING_BYTES = 64 * 2**20


class CapturedChoice(Struct, frozen=True):
    prompt: int  # its place in `prompt_token_ids`
    token_ids: list[int]
    inserted_tokens: tuple[tuple[int, int], ...] = ()
    ended_by: EndedBy | None = None  # None: the request failed, or its client left
    stop_reason: str | int | None = None
    truncation: Truncation | None = None


class Capture(Struct, frozen=True):
    """With `custom_id`, `url` and `body`, it is also a line of OpenAI's batch format."""

    version: int
    custom_id: str
    time: str
    key: str | None  # its name
    url: str
    body: dict[str, Any]
    model: str
    backend: str
    replica: str | None
    provenance: Provenance | None
    sampling: dict[str, Any]
    notices: list[str]
    prompt_token_ids: list[list[int]]
    choices: list[CapturedChoice]
    token_texts: dict[int, str]  # of each id above, so that no tokenizer is needed to read it
    control_ids: list[int]


class Captures:
    """One thread writes, so no request waits for the disk or learns that it is full."""

    def __init__(self, config: CaptureConfig, metrics: Metrics) -> None:
        self.share = config.share
        self._folder, self._max_bytes = Path(config.path), config.max_bytes
        self._written, self._dropped = (metrics.captures.labels(result) for result in ("written", "dropped"))
        self._writer = ThreadPoolExecutor(1, "captures")
        self._lock, self._waiting = threading.Lock(), 0
        self._file: Path | None = None
        self._problem: str | None = None

    def add(self, make: Callable[[], Capture], size: int) -> None:
        """`size` is roughly what `make` holds in memory until it is called."""
        with self._lock:
            if self._waiting > _MAX_WAITING_BYTES:
                self._dropped.inc()
                return
            self._waiting += size
        self._writer.submit(self._write, make, size)

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, make: Callable[[], Capture], size: int) -> None:
        try:
            self._append(msgspec.json.encode(make()) + b"\n")
            self._written.inc()
            self._problem = None
        except Exception as error:  # nobody waits for this thread, so nothing else would report it
            self._dropped.inc()
            if (problem := getattr(error, "strerror", None) or type(error).__name__) != self._problem:
                log.warning("capture_failed", path=str(self._folder), problem=problem)
            self._problem = problem
        finally:
            with self._lock:
                self._waiting -= size

    def _append(self, line: bytes) -> None:
        if len(line) > self._max_bytes:
            raise OSError(0, "one request is larger than `capture.max_bytes`")
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        sizes = self._make_room(len(line))
        if not self._file or self._file not in sizes or sizes[self._file] >= self._max_bytes // _FILES_AT_MOST:
            self._file = self._folder / FILES.replace("*", f"{time.time_ns()}-{os.urandom(4).hex()}")
        with open(self._file, "ab", buffering=0, opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            end = file.tell()
            if file.write(line) < len(line):
                file.truncate(end)  # half a line would spoil the file
                raise OSError(0, "No space left on device")

    def _make_room(self, needed: int) -> dict[Path, int]:
        """Gives the size of each file that is left. Other workers and gateways write to the folder too."""
        found = []
        for path in self._folder.glob(FILES):
            with suppress(FileNotFoundError):
                status = path.stat()
                found.append((status.st_mtime_ns, path, status.st_size))
        sizes = {path: size for _, path, size in sorted(found)}
        excess = sum(sizes.values()) + needed - self._max_bytes
        for path, size in list(sizes.items()):
            if excess > 0:
                path.unlink(missing_ok=True)
                excess -= size
                del sizes[path]
        return sizes
