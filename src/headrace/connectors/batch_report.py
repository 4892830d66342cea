"""What a stream of any format tells of each batch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BatchReport:
    """What one batch did to one sink's table. A `replayed` batch was there already, and wrote nothing.

    For a keyed sink, `rows` are those inserted, updated or deleted.
    """

    sink: str
    batch: int
    version: int | None
    """None where the sink is no table."""

    rows: int
    files: int
    bytes: int
    seconds: float
    replayed: bool
