"""A Parquet file's columns as it stores them, from its footer.

Types are Delta's, with a few more that Spark cannot read as what they are: see `STORED_AS`.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import pyspark

from headrace.errors import BadRecordError
from headrace.protocol.schema import ArrayType, DataType, Field, MapType, StructType
from headrace.storage.store import FileInfo, Store

_MAGIC = b"PAR1"
_TRAILER = 8
_USUAL_FOOTER = 1 << 16
_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9, "milliseconds": 3, "microseconds": 6, "nanoseconds": 9}
_PHYSICAL = {
    "BOOLEAN": "boolean",
    "INT32": "integer",
    "INT64": "long",
    "INT96": "int96",
    "FLOAT": "float",
    "DOUBLE": "double",
}
_LOGICAL = {
    "Null": "void",
    "String": "string",
    "Enum": "string",
    "JSON": "string",
    "Date": "date",
    "UUID": "uuid",
    "Float16": "float16",
    "Interval": "interval",
}
# Annotations, as Arrow prints them, that came after the Parquet library of Spark 4.0.
_NEWER_TYPES = re.compile(r" \((Variant|Geometry|Geography)\(")
_SIGNED = {8: "byte", 16: "short", 32: "integer", 64: "long"}
_UNSIGNED = {8: "short", 16: "integer", 32: "long", 64: "decimal(20,0)"}

STORED_AS = {
    "void": "integer",
    "int96": "timestamp",
    "timestamp 9": "long",
    "timestamp_ntz 9": "long",
    "time 3": "integer",
    "time 6": "long",
    "time 9": "long",
    **{f"duration {digits}": "long" for digits in (0, 3, 6, 9)},
    **{f"decimal256 {scale}": "binary" for scale in range(77)},
    **dict.fromkeys(("uuid", "float16", "interval"), "binary"),
}
"""The type that Spark is asked for, where it is not the stored one. A number is the digits after the point."""

GUESSED = "guessed "


@dataclass(frozen=True)
class Footer:
    columns: StructType
    informative: StructType
    """The same for inference, with `GUESSED` before the type of a column that holds only NULL."""

    vectorized: bool
    """Spark's fast reader knows all of the file's encodings."""


def read_footer(store: Store, name: str, info: FileInfo) -> Footer:
    file = _open(store, name, info)
    metadata, leaves = file.metadata, range(len(file.schema))
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [[group.column(i) for i in leaves] for group in groups]
    if any(chunk.compression == "BROTLI" for group in chunks for chunk in group):
        raise BadRecordError(
            f"{store.locate(name)}: it is compressed with Brotli, for which Spark has no codec",
            "Write it with snappy, zstd, gzip or lz4.",
        )
    if pyspark.__version__.startswith("4.0.") and (newer := _NEWER_TYPES.search(repr(file.schema))):
        raise BadRecordError(
            f"{store.locate(name)}: it has a {newer[1].upper()} column, and Spark 4.0 cannot open such a file",
            "Use Spark 4.1, or write that column as text.",
        )
    stored = [_leaf_type(file.schema.column(i)) for i in leaves]
    informative = [
        GUESSED + type_ if all(_only_nulls(group[i]) for group in chunks) else type_
        for i, type_ in enumerate(stored)
    ]
    if b"pandas" in (metadata.metadata or {}):
        # pandas takes a decimal's precision from the values at hand.
        informative = [
            f"decimal(38,{t.split(',')[1]}" if t.startswith("decimal(") else t for t in informative
        ]
    schema = file.schema_arrow
    return Footer(
        _struct(schema, iter(stored)),
        _struct(schema, iter(informative)),
        not any("BYTE_STREAM_SPLIT" in chunk.encodings for group in chunks for chunk in group),
    )


def _open(store: Store, name: str, info: FileInfo) -> pq.ParquetFile:
    def tail(length: int) -> bytes:
        return store.read_range(name, max(0, info.size - length), min(length, info.size))

    footer = tail(_USUAL_FOOTER)
    try:
        if not footer.endswith(_MAGIC):
            raise pa.ArrowInvalid
        if (length := int.from_bytes(footer[-_TRAILER:-4], "little") + _TRAILER) > len(footer):
            footer = tail(min(length, 1 << 30))
        return pq.ParquetFile(pa.BufferReader(_MAGIC + footer))
    except pa.ArrowNotImplementedError as error:
        raise BadRecordError(
            f"{store.locate(name)}: one of its columns has a type that Parquet does not define ({error})",
            "Write it with a standard type, such as Decimal(38, 0) for Polars' Int128.",
        ) from error
    except (pa.ArrowException, OSError) as error:
        raise BadRecordError(
            f"{store.locate(name)}: it is not a whole Parquet file",
            "Replace it. Write files under a name that starts with a dot, and rename them when complete.",
        ) from error


def _only_nulls(chunk: pq.ColumnChunkMetaData) -> bool:
    statistics = chunk.statistics
    return chunk.num_values == 0 or (statistics is not None and statistics.null_count == chunk.num_values)


def _leaf_type(column: pq.ColumnSchema) -> str:
    logical = json.loads(column.logical_type.to_json())
    match logical["Type"]:
        case "Int":
            return (_SIGNED if logical["isSigned"] else _UNSIGNED)[logical["bitWidth"]]
        case "Decimal":
            wide = column.precision > 38
            return f"decimal256 {column.scale}" if wide else f"decimal({column.precision},{column.scale})"
        case "Time":
            return f"time {_DIGITS[logical['timeUnit']]}"
        case "Timestamp":
            # Writers from before Parquet had times without a zone meant an instant.
            zoned = logical["isAdjustedToUTC"] or logical["is_from_converted_type"]
            kind = "timestamp" if zoned else "timestamp_ntz"
            return f"{kind} 9" if logical["timeUnit"] == "nanoseconds" else kind
    return _LOGICAL.get(logical["Type"]) or _PHYSICAL.get(column.physical_type, "binary")


def _struct(fields: pa.Schema | pa.StructType, leaves: Iterator[str]) -> StructType:
    return StructType(tuple(Field(field.name, _type(field.type, leaves)) for field in fields))


def _type(arrow: pa.DataType, leaves: Iterator[str]) -> DataType:
    """Arrow gives the nesting, and Parquet the leaves: in Arrow's schema, Spark's INT96 looks like pandas' times."""
    if isinstance(arrow, pa.BaseExtensionType):
        return _type(arrow.storage_type, leaves)
    if pa.types.is_struct(arrow):
        struct = _struct(arrow, leaves)
        return "variant" if _is_variant(arrow) else struct
    if pa.types.is_map(arrow):
        return MapType(_type(arrow.key_type, leaves), _type(arrow.item_type, leaves))
    if pa.types.is_nested(arrow):
        return ArrayType(_type(arrow.field(0).type, leaves))
    leaf = next(leaves)
    return f"duration {_DIGITS[arrow.unit]}" if pa.types.is_duration(arrow) and leaf == "long" else leaf


def _is_variant(struct: pa.StructType) -> bool:
    names = {field.name for field in struct}
    if not {"metadata"} < names <= {"metadata", "value", "typed_value"}:
        return False
    return bool(struct.field("metadata").type == pa.binary() and not struct.field("metadata").nullable)
