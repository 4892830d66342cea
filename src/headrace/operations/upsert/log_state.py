"""What a table remembers of the database log whose events it has taken. It changes in the same commit.

A failover or a restore can make a log's numbering start again. Each such restart adds `NUMBERING` to the
positions of all later events, so that they stay above what the table holds.
"""

from collections.abc import Sequence

from headrace.operations.upsert.event_columns import POSITION_TYPE
from headrace.storage.records import Record

NUMBERING = 10**33
"""More than any position within one numbering."""

BINLOG_FILE = 10**22
"""What one binlog file adds to a position."""

BINLOG_BYTE, AFTER_EVERY_ROW = 10**10, 10**9
"""What one byte of a binlog file adds, and what a change adds to its position."""

SEVERAL = "*"


class Restart(Record, frozen=True, kw_only=True):
    """The old numbering was still in use at `after`, and the new one had reached `position` at `time`."""

    after: int
    time: int
    position: int


class Behind(Record, frozen=True, kw_only=True):
    """The highest position and time in the batches that stayed below the table's position.

    They are of another shard's log, or of a new numbering that has not shown itself yet.
    """

    position: int
    time: int


class LastDelete(Record, frozen=True, kw_only=True):
    """A delete that ended a batch, and may be half of a key's change. The table's `version` has its row.

    Without a version, the same batch had written the row, which is kept beside the table.
    """

    position: int
    step: int
    key_hash: int
    version: int | None


class LogState(Record, frozen=True, kw_only=True):
    """Times are the database's, in microseconds."""

    position: int | None = None
    """The highest so far."""

    time: int | None = None
    """No event that the table has taken is later, but for those `behind`. Rows of an older release have none."""

    behind: Behind | None = None

    upgraded: int | None = None
    """Our clock's time when rows of an older release were first met. It stands in for theirs."""

    restarts: tuple[Restart, ...] = ()

    deleted: int | None = None
    """The highest position of a delete so far, where the log is not in order of commit."""

    last_delete: LastDelete | None = None

    table: str | None = None
    """The database's table that the events were of, or SEVERAL."""

    truncated: tuple[int, int] | None = None
    truncated_by: str | None = None
    """The sequence and step of the last truncate, and the column that the sequence is of."""


def is_of_a_binlog(sequence: str) -> str:
    """Return SQL that says whether a source's `_seq` is that of a MySQL or MariaDB change."""
    return f"({sequence} BETWEEN {BINLOG_FILE} AND {NUMBERING} AND {sequence} % {BINLOG_BYTE} = {AFTER_EVERY_ROW})"


def numbering(restarts: Sequence[Restart], time: str, position: str) -> str:
    """Return SQL for what to add to an event's own position."""
    cases = [
        f"WHEN {time} >= {r.time} OR ({time} >= {r.after} AND {position} <= {r.position}) THEN {n * NUMBERING}"
        for n, r in enumerate(restarts, 1)
    ]
    return f"CAST(CASE {' '.join(reversed(cases))} ELSE 0 END AS {POSITION_TYPE})" if cases else "0"
