"""A stream's checkpoint folder, and whether it agrees with the stream's tables.

Spark writes `offsets/N` before batch N and `commits/N` after it, and the table's commit lies between the
two. `headrace.json` names the checkpoint as a writer, and pins the tables and the shape of the query.
"""

import hashlib
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass

from headrace.errors import CheckpointError, StorageError
from headrace.failpoints import failpoint
from headrace.log.identity import Progress
from headrace.storage.records import Record, decode_record
from headrace.storage.store import Store

_PINS = "headrace.json"
_LOCK = "headrace.lock"
_FILE_OFFSET = re.compile(r'\{"logOffset":(\d+)\}')


class Pins(Record, frozen=True, kw_only=True):
    writer: int
    tables: dict[str, str]
    """Each sink's name, and the id of its table."""

    sources: list[str]
    state: list[str]
    landed: int = -1
    """The last batch that every table had when the query started."""


@dataclass(frozen=True)
class Standing:
    """Which table a sink has, and how far it has come there."""

    table_id: str
    progress: Progress | None


class StreamCheckpoint:
    """`way_out` ends each refusal."""

    def __init__(self, store: Store, way_out: str) -> None:
        self.store = store
        self._way_out = way_out

    def exclusively(self, what: str) -> AbstractContextManager[None]:
        return self.store.exclusively(_LOCK, what)

    def pins(self) -> Pins | None:
        if self.store.stat(_PINS) is None:
            return None
        return decode_record(self.store.read(_PINS), Pins, self.store.locate(_PINS))

    def pin(self, pins: Pins) -> None:
        self.store.write(_PINS, pins.to_json().encode())

    def clear(self) -> None:
        # A folder that is no checkpoint may have a `sources` or a `state` of the user's.
        if not (self.store.stat(_PINS) or self.last("offsets") >= 0 or self._has_sparks_id()):
            return
        # Offsets without pins are refused. So the pins go first and the offsets last, and no crash leaves
        # old state to a query that seems new.
        self.store.delete(_PINS)
        for name in ("state", "sources", "commits", "offsets"):
            failpoint("stream.clearing")
            self.store.delete_folder(name)
        self.store.delete("metadata")

    def last(self, log: str) -> int:
        """Return the newest batch in Spark's `offsets` or `commits`, or -1."""
        return max((int(name) for name in self.store.names(log) if name.isdigit()), default=-1)

    def is_replaying(self) -> bool:
        """Say whether the batch that Spark planned last was in the tables before the query started."""
        pins = self.pins()
        return pins is not None and pins.landed == self.last("offsets")

    def has_state(self) -> bool:
        return bool(self.store.names("state"))

    def digest(self, batch: int) -> int:
        """Identify what a batch reads. Its file also holds the time of planning, so a batch planned anew differs."""
        return int.from_bytes(hashlib.sha256(self.store.read(f"offsets/{batch}")).digest()[:8]) >> 1

    def check_standings(self, tables: Mapping[str, Standing | None]) -> None:
        """Refuse to go on unless each sink's table holds exactly the batches that Spark will not run again."""
        pins, planned, done = self.pins(), self.last("offsets"), self.last("commits")
        if pins is None and planned >= 0:
            raise self._refusal(f"has no {_PINS}, so it is another program's, or damaged")
        if pins and planned >= 0 and pins.tables.keys() != tables.keys():
            raise self._refusal(f"feeds {', '.join(sorted(pins.tables))}, not {', '.join(sorted(tables))}")
        for sink, table in tables.items():
            if pins and planned >= 0 and (table is None or table.table_id != pins.tables[sink]):
                raise self._refusal(f"belongs to a table of {sink} that has since been dropped or replaced")
            progress = table.progress if table else None
            last = progress.batch if progress else -1
            where = f"the table of {sink}"
            if pins is None and last >= 0:
                raise self._refusal(f"is missing, and {where} already has batches 0 to {last}")
            if pins and progress and progress.writer != pins.writer and last < 0 <= planned:
                raise CheckpointError(
                    f"{where} has been reset since the checkpoint {self.store.location} last wrote to it",
                    "Delete that checkpoint, and the sink loads its rows again.",
                )
            if pins and progress and progress.writer != pins.writer and max(last, planned) >= 0:
                raise self._refusal(f"is not the one that wrote {where}")
            if last > planned:
                raise self._refusal(
                    f"is older than {where}: it knows {planned + 1} batches, and the table has {last + 1}"
                )
            if last < max(done, planned - 1):
                raise self._refusal(f"is newer than {where}, which lacks batch {last + 1}")
            if progress and last >= 0 and self._differs(last, progress.offsets):
                raise self._refusal(f"has another batch {last} than {where}")
        self._check_whole(planned, done)

    def check_query(self, pins: Pins) -> None:
        """Refuse a query whose offsets or state would mean something else than the checkpoint's do."""
        pinned = self.pins()
        if pinned is None or self.last("offsets") < 0:
            return
        for what, before, now in (
            ("sources", pinned.sources, pins.sources),
            ("state", pinned.state, pins.state),
        ):
            if before != now:
                raise self._refusal(
                    f"cannot survive this edit: the query's {what} went from "
                    f"[{'; '.join(before)}] to [{'; '.join(now)}]"
                )

    def _has_sparks_id(self) -> bool:
        # A folder of that name cannot be read.
        with suppress(StorageError):
            return self.store.read_range("metadata", 0, 6) == b'{"id":'
        return False

    def _differs(self, batch: int, digest: int) -> bool:
        return self.store.stat(f"offsets/{batch}") is None or self.digest(batch) != digest

    def _check_whole(self, planned: int, done: int) -> None:
        if done > planned:
            raise self._refusal(f"is damaged: it lacks offsets/{done}")
        if planned < 0:
            return
        # Without its list of files, a file source would start again from nothing and say nothing.
        offsets = self.store.read(f"offsets/{planned}").decode(errors="replace").splitlines()[2:]
        for source, offset in enumerate(offsets):
            if match := _FILE_OFFSET.fullmatch(offset):
                entry = f"sources/{source}/{match[1]}"
                if not (self.store.stat(entry) or self.store.stat(f"{entry}.compact")):
                    raise self._refusal(f"is damaged: it lacks {entry}")

    def _refusal(self, problem: str) -> CheckpointError:
        return CheckpointError(f"the checkpoint {self.store.location} {problem}", self._way_out)
