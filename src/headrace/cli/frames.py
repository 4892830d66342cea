"""A Spark result as plain Python values, for printing."""

from contextlib import suppress
from datetime import date, datetime
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql import types as spark_types

from headrace.spark.failures import explained

# PySpark converts a time by way of the machine's zone, which fails on the first and last days of Python's
# calendar, and it has no value for some intervals. So these come as text.
_AS_TEXT = (
    spark_types.DateType,
    spark_types.TimestampNTZType,
    spark_types.YearMonthIntervalType,
    spark_types.CalendarIntervalType,
)
_WITH_OFFSET = "yyyy-MM-dd HH:mm:ss.SSSSSSxxxxx"


def collect(frame: DataFrame) -> list[list[object]]:
    """Return all rows, so that a query that fails halfway prints none. Times are in the session's zone."""
    with explained():
        types = [field.dataType for field in frame.schema]
        if any(map(_has_times, types)):
            names = [f"c{i}" for i in range(len(types))]
            frame = frame.toDF(*names).select(*map(_spelled, map(sql.col, names), types))
        rows = frame.collect()
    return [list(map(_plain, row, types)) for row in rows]


def _has_times(type_: spark_types.DataType) -> bool:
    match type_:
        case spark_types.StructType():
            return any(_has_times(field.dataType) for field in type_)
        case spark_types.ArrayType():
            return _has_times(type_.elementType)
        case spark_types.MapType():
            return _has_times(type_.keyType) or _has_times(type_.valueType)
    return isinstance(type_, (spark_types.TimestampType, *_AS_TEXT))


def _spelled(value: Column, type_: spark_types.DataType) -> Column:
    if not _has_times(type_):
        return value
    match type_:
        case spark_types.StructType():
            # By position, since a query's struct may have one name twice.
            fields = [spark_types.StructField(f"c{i}", f.dataType) for i, f in enumerate(type_)]
            numbered = value.cast(spark_types.StructType(fields))
            members = (_spelled(numbered[f.name], f.dataType).alias(f.name) for f in fields)
            return sql.when(value.isNotNull(), sql.struct(*members))
        case spark_types.ArrayType():
            return sql.transform(value, lambda item: _spelled(item, type_.elementType))
        case spark_types.MapType():
            keyed = sql.transform_keys(value, lambda key, _: _spelled(key, type_.keyType))
            return sql.transform_values(keyed, lambda _, item: _spelled(item, type_.valueType))
        case spark_types.TimestampType():
            return sql.date_format(value, _WITH_OFFSET)
    return value.cast("string")


def _plain(value: Any, type_: spark_types.DataType) -> object:
    if value is None:
        return None
    match type_:
        case spark_types.TimestampType() | spark_types.TimestampNTZType() | spark_types.DateType():
            # A year that Python lacks stays text.
            with suppress(ValueError):
                return (date if isinstance(type_, spark_types.DateType) else datetime).fromisoformat(value)
        case spark_types.StructType():
            return {f.name: _plain(item, f.dataType) for f, item in zip(type_, value, strict=True)}
        case spark_types.ArrayType():
            return [_plain(item, type_.elementType) for item in value]
        case spark_types.MapType():
            keys = (_plain(key, type_.keyType) if isinstance(key, str) else key for key in value)
            return {
                key: _plain(item, type_.valueType) for key, item in zip(keys, value.values(), strict=True)
            }
        case spark_types.VariantType():
            return value.toPython()
    return value
