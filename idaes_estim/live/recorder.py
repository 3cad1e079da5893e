"""Writing the history, one transaction for each cycle, and reading its end back after a restart."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import nan
from pathlib import Path
from typing import NamedTuple

from idaes_estim.errors import StorageError
from idaes_estim.live.samples import GOOD, Sample
from idaes_estim.logs.history import APPLICATION_ID, TABLES, VERSION, check_format
from idaes_estim.logs.units import differ

# Deleting in small parts keeps a cycle short when the retention has been cut.
_MOST_DELETED = 20


class Event(NamedTuple):
    unix_time: float
    text: str


@dataclass
class Cycle:
    """All that happened at one sample. `number` counts periods, also those that were missed.

    `troubles` are the reasons for which the loop was not trusted, so that the heartbeat stood still.
    """

    number: int
    time: float
    unix_time: float
    samples: dict[str, Sample]
    estimates: dict[str, tuple[float, float]] = field(default_factory=dict)
    moves: dict[str, float] = field(default_factory=dict)
    mode: str = ""
    status: str = ""
    move_status: str = ""
    troubles: list[str] = field(default_factory=list)
    seconds: float = 0.0


class Recorder:
    """Keeps the last `keep` periods. `tags` gives the role and unit of each, and of "time"."""

    def __init__(self, path: Path, tags: Mapping[str, tuple[str, str]], keep: int) -> None:
        self.path, self._keep = path, keep
        try:
            self._database = sqlite3.connect(path, timeout=0.5)
        except sqlite3.Error as error:
            raise StorageError(f"{path} cannot be opened: {error}.") from None
        try:
            self._ids = self._prepare(tags)
        except Exception as error:
            self._database.close()
            if isinstance(error, sqlite3.Error):
                raise StorageError(
                    f"{path} cannot be used: {error}. If it is damaged, move it away."
                ) from None
            raise

    def _prepare(self, tags: Mapping[str, tuple[str, str]]) -> dict[str, int]:
        database = self._database
        if not database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            marks = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION};"
            database.executescript(f"BEGIN; {marks} {TABLES} COMMIT;")
        check_format(database, self.path)
        for name, unit in database.execute("SELECT name, unit FROM tags").fetchall():
            if name in tags and differ(unit, tags[name][1]):
                raise StorageError(
                    f"{self.path} has {name} in {unit}, and the flowsheet now has it in {tags[name][1]}. "
                    "Give the service a new `state` folder."
                )
        # With a write-ahead log, a reader never holds up the loop.
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 16000000;")
        with database:
            database.executemany(
                "INSERT INTO tags (name, role, unit) VALUES (?, ?, ?) "
                "ON CONFLICT (name) DO UPDATE SET role = excluded.role, unit = excluded.unit",
                [(name, *facts) for name, facts in tags.items()],
            )
        return dict(database.execute("SELECT name, id FROM tags"))

    def add(self, number: int, cycle: Cycle | None, events: Sequence[Event]) -> None:
        """Record a cycle, or only events. All of it is kept or none."""
        try:
            with self._database as database:
                database.executemany(
                    "INSERT INTO events (cycle, unix_time, text) VALUES (?, ?, ?)",
                    [(number, *event) for event in events],
                )
                if cycle is not None:
                    self._insert(cycle)
                oldest = database.execute("SELECT min(cycle) FROM cycles").fetchone()[0]
                if oldest is not None and oldest <= number - self._keep:
                    last = min(number - self._keep, oldest + _MOST_DELETED)
                    for table in ("cycles", "samples", "events"):
                        database.execute(f"DELETE FROM {table} WHERE cycle <= ?", [last])
        except sqlite3.Error as error:
            raise StorageError(f"{self.path} cannot be written: {error}") from None

    def _insert(self, cycle: Cycle) -> None:
        outcome = cycle.mode, not cycle.troubles, cycle.status, cycle.move_status, cycle.seconds
        self._database.execute(
            "INSERT INTO cycles VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (cycle.number, cycle.time, cycle.unix_time, *outcome),
        )
        rows = []
        for tag in cycle.samples | cycle.estimates:
            value, age, stamp, state = cycle.samples.get(tag, Sample())
            read = value, age or None, stamp, None if state == GOOD else state
            rows.append(
                (
                    cycle.number,
                    self._ids[tag],
                    *read,
                    *cycle.estimates.get(tag, (nan, nan)),
                    cycle.moves.get(tag),
                )
            )
        self._database.executemany("INSERT INTO samples VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def latest_cycles(self, count: int) -> Iterator[Cycle]:
        """With their samples, moves and statuses, oldest first."""
        names = {number: name for name, number in self._ids.items()}
        query = "SELECT cycle, time, unix_time, mode, status FROM cycles ORDER BY cycle DESC LIMIT ?"
        try:
            for *when, mode, status in self._database.execute(query, [count]).fetchall()[::-1]:
                cycle = Cycle(when[0], when[1], when[2], {}, mode=mode, status=status)
                for tag, value, age, stamp, state, move in self._database.execute(
                    "SELECT tag, reading, age, source_time, state, move FROM samples WHERE cycle = ?",
                    when[:1],
                ):
                    value = nan if value is None else value
                    cycle.samples[names[tag]] = Sample(value, age or 0.0, stamp, state or GOOD)
                    if move is not None:
                        cycle.moves[names[tag]] = move
                yield cycle
        except sqlite3.Error as error:
            raise StorageError(f"{self.path} is damaged: {error}. Move it away.") from None

    def count_after(self, time: float) -> int:
        query = "SELECT cycle FROM cycles WHERE time <= ? ORDER BY cycle DESC LIMIT 1"
        before = self._database.execute(query, [time]).fetchone() or [-1]
        return self._database.execute("SELECT count(*) FROM cycles WHERE cycle > ?", before).fetchone()[0]

    def latest_events(self, count: int) -> list[Event]:
        query = "SELECT unix_time, text FROM events ORDER BY id DESC LIMIT ?"
        return [Event(*row) for row in self._database.execute(query, [count])][::-1]

    def close(self) -> None:
        # This leaves one file, which can be copied or read from a read-only folder.
        with suppress(sqlite3.Error):
            # Without a read first, SQLite writes back its cached first page over another writer's changes.
            self._database.executescript("SELECT count(*) FROM sqlite_master; PRAGMA journal_mode = DELETE;")
        self._database.close()
