"""The history that `idaes-estim serve` keeps: its SQLite format, and reading it."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from idaes_estim.errors import LogError, suggestion
from idaes_estim.logs.table import check_size

APPLICATION_ID, VERSION = 0x49454831, 1
SENSOR, INPUT, RAMPED, ESTIMATED, TIME = "sensor", "input", "ramped input", "estimated", "time"
TABLES = """
CREATE TABLE tags (id INTEGER PRIMARY KEY, name TEXT UNIQUE NOT NULL, role TEXT NOT NULL, unit TEXT NOT NULL);
CREATE TABLE cycles (
    cycle INTEGER PRIMARY KEY, time REAL NOT NULL, unix_time REAL NOT NULL, mode TEXT NOT NULL,
    trusted INTEGER NOT NULL, status TEXT NOT NULL, move_status TEXT NOT NULL, seconds REAL NOT NULL
);
CREATE TABLE samples (
    cycle INTEGER NOT NULL, tag INTEGER NOT NULL, reading REAL, age REAL, source_time REAL, state TEXT,
    estimate REAL, std REAL, move REAL, PRIMARY KEY (cycle, tag)
) WITHOUT ROWID;
CREATE TABLE events (
    id INTEGER PRIMARY KEY, cycle INTEGER NOT NULL, unix_time REAL NOT NULL, text TEXT NOT NULL
);
CREATE INDEX events_by_cycle ON events (cycle);
"""
_ROWS_AT_ONCE = 100_000


@dataclass(frozen=True)
class History:
    """What a service read, estimated and did. All tables but `events` are indexed by the flowsheet's time.

    Attributes:
        readings: The samples and inputs that were read at each cycle, in the tags' units.
        mean: The estimate of each tag.
        std: Its standard deviation.
        moves: The moves that were written, and NaN where none was.
        cycles: `cycle`, `unix_time`, `mode`, `trusted`, `status`, `move_status` and `seconds` of work.
        events: The `text` of each event, by date in UTC.
    """

    readings: pd.DataFrame
    mean: pd.DataFrame
    std: pd.DataFrame
    moves: pd.DataFrame
    cycles: pd.DataFrame
    events: pd.DataFrame


def check_format(database: sqlite3.Connection, path: Path) -> None:
    kind, version = (
        database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")
    )
    if kind != APPLICATION_ID:
        raise LogError(f"{path} is not the history of an idaes-estim service. Export its table as CSV.")
    if version > VERSION:
        raise LogError(f"{path} was written by a newer idaes-estim (format {version}). Upgrade to read it.")


class _Reader:
    """The last `count` cycles, or all."""

    def __init__(self, database: sqlite3.Connection, path: Path, count: int | None) -> None:
        self._database, self._path = database, path
        self.tags = pd.read_sql("SELECT * FROM tags ORDER BY id", database, index_col="name")
        query = "SELECT * FROM (SELECT * FROM cycles ORDER BY cycle DESC LIMIT ?) ORDER BY cycle"
        self.cycles = pd.read_sql(query, database, index_col="time", params=[count or -1])
        if self.cycles.empty:
            raise LogError(f"{path} holds no cycle yet.")

    def named(self, *roles: str) -> list[str]:
        return list(self.tags.index[self.tags["role"].isin(roles)])

    def columns(self, names: Sequence[str], tags: Sequence[str]) -> list[pd.DataFrame]:
        """For each named column of `samples`, a table by time and tag."""
        check_size(str(self._path), len(self.cycles), len(tags))
        ids, cycles = pd.Index(self.tags["id"][list(tags)]), pd.Index(self.cycles["cycle"])
        tables = np.full((len(names), len(cycles), len(tags)), np.nan)
        cursor = self._database.execute(
            f"SELECT cycle, tag, {', '.join(names)} FROM samples "
            f"WHERE cycle >= {cycles[0]} AND tag IN ({', '.join(map(str, ids))})"
        )
        while rows := cursor.fetchmany(_ROWS_AT_ONCE):
            cycle, tag, *values = np.array(rows, dtype=float).T
            tables[:, cycles.get_indexer(cycle), ids.get_indexer(tag)] = values
        return [pd.DataFrame(table, self.cycles.index, list(tags)) for table in tables]

    def events(self) -> pd.DataFrame:
        query = "SELECT unix_time, text FROM events WHERE cycle >= ? ORDER BY id"
        found = pd.read_sql(query, self._database, params=[int(self.cycles["cycle"].iloc[0])])
        return found.set_index(pd.to_datetime(found.pop("unix_time"), unit="s", utc=True).rename("time"))


@contextmanager
def _reading(path: Path, count: int | None = None) -> Iterator[_Reader]:
    if not path.is_file():
        raise LogError(f"{path} does not exist. Check the name and the folder.")
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            # One transaction, so that a service which is running does not change the tables in between.
            database.execute("BEGIN")
            check_format(database, path)
            yield _Reader(database, path, count)
    except (sqlite3.Error, pd.errors.DatabaseError) as error:
        raise LogError(f"{path} is damaged, or cannot be read: {error.__cause__ or error}.") from None


def read_history(
    path: str | PathLike[str], *, tags: Sequence[str] | None = None, last: int | None = None
) -> History:
    """Read a service's `history.sqlite`, which may be in use.

    Args:
        path: The file.
        tags: Those to read. By default all.
        last: The number of cycles to read, from the end. By default all.

    Example::

        history = ie.read_history("reactor-state/history.sqlite", last=100)
        print(history.mean["C"], history.events)
    """
    with _reading(Path(path).expanduser(), last) as reader:
        known = reader.named(SENSOR, INPUT, RAMPED, ESTIMATED)
        if unknown := [tag for tag in tags or () if tag not in known]:
            raise LogError(f"{path} has no tag {unknown[0]!r}. {suggestion(unknown[0], known)}")
        chosen = list(tags or known)
        readings, mean, std, moves = reader.columns(["reading", "estimate", "std", "move"], chosen)
        inputs, estimated = set(reader.named(INPUT, RAMPED)), set(reader.named(ESTIMATED))
        readings = readings[[tag for tag in chosen if tag not in estimated]]
        moves = moves[[tag for tag in chosen if tag in inputs]]
        return History(readings, mean, std, moves, reader.cycles.astype({"trusted": bool}), reader.events())


def history_as_log(path: Path) -> pd.DataFrame:
    """The inputs and samples as a log has them, with their units in `attrs`."""
    with _reading(path) as reader:
        log, ages = reader.columns(["reading", "age"], reader.named(INPUT, RAMPED, SENSOR))
    held, inputs = reader.named(INPUT), reader.named(INPUT, RAMPED)
    # A cycle reads the input that has acted until then, and a log's row holds that from then on.
    before = log[inputs]
    log[held] = log[held].shift(-1)
    first = int(np.argmax(before.ffill().notna().all(axis=1)))
    log.loc[log.index[first], inputs] = log[inputs].iloc[first].fillna(before.ffill().iloc[first])
    late = ages.loc[:, ages.notna().any()].add_suffix("_age")
    log = pd.concat([log, late], axis=1).iloc[first:]
    units = reader.tags["unit"].to_dict()
    log.attrs["units"] = {name: unit for name, unit in units.items() if unit and name in (*log, "time")}
    return log
