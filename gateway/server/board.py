"""What the workers of one server agree on, in their private folder. A new worker starts from it."""

import fcntl
import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from gateway.server.snapshot import Snapshot

T = TypeVar("T")


class Board:
    def __init__(self, shared_folder: Path) -> None:
        self.folder = shared_folder / "board"
        self.folder.mkdir(exist_ok=True)
        self._read: dict[str, tuple[object, Snapshot]] = {}

    def newest(self) -> Snapshot:
        return self._snapshot("newest")

    def applied(self) -> Snapshot:
        return self._snapshot("applied")

    def post_newest(self, snapshot: Snapshot) -> None:
        self._draft(snapshot).replace(self.folder / "newest")

    def post_applied(self, snapshot: Snapshot) -> None:
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not snapshot.number or snapshot.number > self.applied().number:
                self._draft(snapshot).replace(self.folder / "applied")

    def once(self, key: str, find: Callable[[], T]) -> T:
        """Every worker gets what the first one found for this key."""
        path = self.folder / hashlib.sha256(key.encode()).hexdigest()
        if not path.exists():
            draft = self._draft(found := find())
            try:
                os.link(draft, path)
                return found
            except FileExistsError:
                pass
            finally:
                draft.unlink()
        return cast(T, pickle.loads(path.read_bytes()))

    def _snapshot(self, name: str) -> Snapshot:
        status = (path := self.folder / name).stat()
        version = (status.st_ino, status.st_mtime_ns)
        if name not in self._read or self._read[name][0] != version:
            self._read[name] = version, pickle.loads(path.read_bytes())
        return self._read[name][1]

    def _draft(self, value: Any) -> Path:
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as draft:
            pickle.dump(value, draft)
        return Path(draft.name)
