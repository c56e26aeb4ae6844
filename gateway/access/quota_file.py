"""The file in which a gateway counts the tokens of keys that have a quota. Its workers share it."""

import fcntl
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gateway.types.errors import SetupError

if TYPE_CHECKING:
    from sqlite3 import Connection

_VERSION = 1
_LOCK_SECONDS = 2
# A period is a day or a month in UTC, such as 2027-03-31 or 2027-03.
_TABLES = f"""
BEGIN;
CREATE TABLE origin AS SELECT lower(hex(randomblob(12))) AS id;
CREATE TABLE tokens (
  period TEXT, key TEXT, own INTEGER DEFAULT 0, sent INTEGER DEFAULT 0, others INTEGER DEFAULT 0,
  PRIMARY KEY (period, key)
) WITHOUT ROWID;
PRAGMA user_version = {_VERSION};
COMMIT;
"""
_ADD = "INSERT INTO tokens (period, key, own) VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET own = own + excluded.own"
_NOTE = """
INSERT INTO tokens (period, key, sent, others) VALUES (?, ?, ?, ?)
ON CONFLICT DO UPDATE SET sent = max(sent, excluded.sent), others = max(others, excluded.others)
"""


class Count(NamedTuple):
    own: int = 0  # used through this file's gateway
    sent: int = 0  # how many of those Redis is known to have
    others: int = 0  # used through other gateways, as Redis last said


def default_path() -> Path:
    state = os.environ.get("XDG_STATE_HOME", "")
    return Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "verbatim-gateway/quotas.db")


class QuotaFile:
    """For one thread. It is made when it is first used, and every failure is a SetupError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unwritten: Counter[tuple[str, str]] = Counter()

    @cached_property
    def origin(self) -> str:
        """The name under which Redis has this file's counts."""
        with self._transaction() as database:
            return str(database.execute("SELECT id FROM origin").fetchall()[0][0])

    def add(self, key: str, periods: Sequence[str], tokens: int) -> list[Count]:
        """Gives the count of each period. Tokens that cannot be written now go with the next call."""
        if tokens:
            self._unwritten.update({(period, key): tokens for period in periods})
        with self._transaction() as database:
            if self._unwritten:
                database.executemany(_ADD, [(*row, amount) for row, amount in self._unwritten.items()])
            select = "SELECT own, sent, others FROM tokens WHERE period = ? AND key = ?"
            counts = [Count(*database.execute(select, (period, key)).fetchone() or ()) for period in periods]
        self._unwritten.clear()
        return counts

    def note(self, key: str, periods: Sequence[str], counts: Sequence[Count]) -> None:
        """Keeps what Redis has answered."""
        with self._transaction() as database:
            rows = [(period, key, count.sent, count.others) for period, count in zip(periods, counts, strict=True)]
            database.executemany(_NOTE, rows)

    def keys_behind(self, month: str, *, is_shared: bool) -> set[str]:
        """Those with tokens that the file lacks, or if it is shared, that Redis may lack."""
        keys = {key for _, key in self._unwritten}
        if is_shared and "_database" in vars(self):
            with self._transaction() as database:
                rows = database.execute("SELECT key FROM tokens WHERE period = ? AND own > sent", (month,))
                keys.update(key for (key,) in rows)
        return keys

    @contextmanager
    def _transaction(self) -> Iterator["Connection"]:
        import sqlite3

        try:
            with self._database as database:
                yield database
        except (sqlite3.Error, OSError) as error:
            problem = getattr(error, "strerror", None) or error
            raise SetupError(f"Quotas cannot be kept in {self.path}: {problem}. `quota_file` sets the place") from None

    @cached_property
    def _database(self) -> "Connection":
        import sqlite3

        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # workers start together, and only one may make the tables
            database = sqlite3.connect(self.path, _LOCK_SECONDS, isolation_level="IMMEDIATE")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if not database.execute("SELECT 1 FROM sqlite_master").fetchall():
                database.executescript(_TABLES)
            elif version != _VERSION:
                raise sqlite3.DatabaseError(f"its format is version {version}, and this gateway reads {_VERSION}")
            database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
            return database
        finally:
            os.close(folder)
