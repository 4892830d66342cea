"""Give rows from a file in Spark's LEGACY calendar the dates that Spark reads in it."""

import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import UnsupportedFeatureError
from headrace.protocol.calendars import (
    FIRST_SHARED_DAY,
    FIRST_SHARED_MICROSECOND,
    LegacyCalendar,
    gregorian_day,
)


def in_gregorian_calendar(rows: pa.Table, legacy: LegacyCalendar, file: str) -> pa.Table:
    """A timestamp before 1900 is refused: what it means depends on the zone tables of the writer's Java."""
    if not (legacy.dates or legacy.timestamps):
        return rows

    def rebased(array: pa.Array) -> pa.Array:
        type_, absent = array.type, array.is_null() if array.null_count else None
        if pa.types.is_struct(type_):
            children = [rebased(array.field(index)) for index in range(type_.num_fields)]
            return pa.StructArray.from_arrays(children, fields=list(type_), mask=absent)
        if pa.types.is_map(type_):
            keys, items = rebased(array.keys), rebased(array.items)
            return pa.MapArray.from_arrays(array.offsets, keys, items, type_, mask=absent)
        if pa.types.is_list(type_):
            return pa.ListArray.from_arrays(array.offsets, rebased(array.values), type_, mask=absent)
        if pa.types.is_date32(type_) and legacy.dates and _least(array.cast(pa.int32())) < FIRST_SHARED_DAY:
            days = array.cast(pa.int32()).to_pylist()
            return pa.array([day and gregorian_day(day) for day in days], pa.int32()).cast(type_)
        if pa.types.is_timestamp(type_) and legacy.timestamps and (type_.tz or legacy.int96):
            micros = array.cast(pa.timestamp("us", type_.tz)).cast(pa.int64())
            if _least(micros) < FIRST_SHARED_MICROSECOND:
                raise UnsupportedFeatureError(
                    f"{file} has a time before 1900 in Spark's LEGACY calendar",
                    "Read it through Spark, or have Spark write it anew: table.overwrite(table.read(spark)).",
                )
        return array

    columns = [pa.chunked_array(map(rebased, column.chunks), column.type) for column in rows.columns]
    return pa.Table.from_arrays(columns, schema=rows.schema)


def _least(numbers: pa.Array) -> int:
    return int(pc.min(numbers).as_py() or 0)
