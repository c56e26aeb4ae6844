"""Takes snapshots of the configuration file and its key files. One process does that for all workers."""

import errno
from pathlib import Path
from typing import Any

from msgspec import Struct

from gateway.access.keys import Keyring
from gateway.config.load import read_yaml
from gateway.config.schema import Config, KeyConfig
from gateway.server.config_file import ConfigFile
from gateway.server.grants import Grants, read_grants, readable_entries
from gateway.types.errors import SetupError

LOOK_SECONDS = 0.25
_MOST_PROBLEMS = 20
_Content = bytes | str  # or why the file cannot be read
_KEYS_ARE_GONE = "the file has no `keys`, so nobody is admitted. To serve anyone, set `server.allow_anonymous: true`"


class Snapshot(Struct, frozen=True):
    number: int
    content: bytes
    grants: Grants  # of the last file that was YAML
    problem: str | None = None  # refuses it, whatever else the content says


WITHOUT_FILE = Snapshot(0, b"", Grants(Keyring({}, is_open=True)))


class Watcher:
    """By content, since Kubernetes swaps a link and editors replace the file."""

    def __init__(self, file: ConfigFile, config: Config) -> None:
        self._path, self._may_stay_open = file.path, config.server.on_loopback
        self._document, self._entries = self._parsed = self._parse(file.content) or ({}, [])
        self._seen: tuple[_Content, dict[str, _Content]] = (file.content, _key_files(self._entries))
        self._taken: object = self._seen
        self.newest = WITHOUT_FILE
        self._take(0)
        if self.newest.problem:
            raise SetupError(self.newest.problem)

    def look(self, *, is_asked: bool) -> bool:
        """Whether there is a new snapshot."""
        before = self._seen
        try:
            content = _read(self._path)
            parsed = self._parsed if content == before[0] else self._parse(content) or (self._document, self._entries)
            self._parsed, self._seen = parsed, (content, _key_files(parsed[1]))
        except OSError:
            return False
        # A half-written file can be valid and lack its keys, so a change must stand for two looks.
        if not (is_asked or self._taken != self._seen == before):
            return False
        self._take(self.newest.number + 1)
        return True

    def _parse(self, content: _Content) -> tuple[dict[str, Any], list[KeyConfig]] | None:
        try:
            document = read_yaml(content if isinstance(content, bytes) else b"", joins_repeats=True)
        except SetupError:
            return None
        return document, list(readable_entries(document, self._path.absolute().parent))

    def _take(self, number: int) -> None:
        content, files = self._taken = self._seen
        self._document, self._entries = self._parsed
        keyring, problems = Keyring.of(self._entries, {p: c for p, c in files.items() if isinstance(c, bytes)})
        problems = [each for each in (content, *files.values()) if isinstance(each, str)] + problems
        grants = read_grants(self._document, keyring, may_stay_open=self._may_stay_open)
        self._may_stay_open &= grants.keyring.is_open
        if "keys" not in self._document and not grants.keyring.is_open:
            problems.append(f"{self._path}: {_KEYS_ARE_GONE}")
        self.newest = Snapshot(
            number,
            content if isinstance(content, bytes) else b"",
            grants,
            "\n  ".join(problems[:_MOST_PROBLEMS]) or None,
        )


def _key_files(entries: list[KeyConfig]) -> dict[str, _Content]:
    return {entry.key_file: _read(Path(entry.key_file)) for entry in entries if entry.key_file}


def _read(path: Path) -> _Content:
    try:
        return path.read_bytes()
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # these say nothing of the file
            raise
        return f"{path}: {error.strerror}"
    except ValueError as error:
        return f"{path}: {error}"
