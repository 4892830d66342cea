"""Partition values: the text that the log holds for them. Empty text means null, for every type."""

import math
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

from headrace.errors import BadRecordError
from headrace.protocol.schema import FLOATS, INTEGERS, DataType, decimal_parts
from headrace.units import EPOCH

Value = bool | int | float | Decimal | str | bytes | date | datetime

# The first and last times of Python's calendar are, in some zones, in the years 0 and 10000 of UTC. They are
# held in the furthest zone that Spark knows, and spelled by way of 2000, which has the same days as both.
_FURTHEST = timedelta(hours=18)
_EDGE_YEARS = {"0000": (0, timezone(_FURTHEST)), "+10000": (10000, timezone(-_FURTHEST))}
_STAND_IN_YEAR = 2000


def format_partition_value(value: Value | None) -> str | None:
    match value:
        case None:
            return None
        case bool():
            return "true" if value else "false"
        case float() if not math.isfinite(value):
            return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
        case Decimal():
            return format(value, "f")
        case datetime() if value.tzinfo:
            return _utc_text(value)
        case datetime():
            return value.isoformat(" ", timespec="microseconds")
        case bytes():
            try:
                return value.decode() or None
            except UnicodeDecodeError:
                raise BadRecordError(
                    f"the partition value {value!r} is not UTF-8, so Delta's log cannot hold it",
                    "Partition on hex() of the column.",
                ) from None
        case _:
            return str(value) or None


def parse_partition_value(text: str | None, type_: DataType) -> Value | None:
    """Return the value that `text` stands for, or raise ValueError.

    A timestamp without a zone comes back naive: its writer did not record which zone it meant.
    """
    if not text:
        return None
    if type_ in INTEGERS:
        return int(text)
    if type_ in FLOATS:
        return float(text)
    if decimal_parts(type_):
        try:
            return Decimal(text)
        except ArithmeticError:
            raise ValueError(f"not a decimal: {text!r}") from None
    match type_:
        case "boolean":
            if text.lower() not in ("true", "false"):
                raise ValueError(f"not a boolean: {text!r}")
            return text.lower() == "true"
        case "date":
            return date.fromisoformat(text)
        case "timestamp" | "timestamp_ntz":
            return _instant(text)
        case "binary":
            return text.encode()
        case _:
            return text


def instant_at(micros: int) -> datetime:
    """Return the time that is so long after 1970, or raise OverflowError if no zone puts it in Python's years."""
    try:
        return EPOCH + timedelta(microseconds=micros)
    except OverflowError:
        zone = timezone(-_FURTHEST if micros > 0 else _FURTHEST)
        return EPOCH.astimezone(zone) + timedelta(microseconds=micros)


def _utc_text(value: datetime) -> str:
    shift = {1: _STAND_IN_YEAR, 9999: _STAND_IN_YEAR - 10000}.get(value.year, 0)
    utc = value.replace(year=value.year + shift).astimezone(UTC).replace(tzinfo=None)
    year = utc.year - shift
    return f"{'+' * (year > 9999)}{year:04}{utc.isoformat(timespec='microseconds')[4:]}Z"


def _instant(text: str) -> datetime:
    spelled, _, rest = text.partition("-")
    if spelled not in _EDGE_YEARS or not text.endswith("Z"):
        return datetime.fromisoformat(text)
    year, zone = _EDGE_YEARS[spelled]
    local = datetime.fromisoformat(f"{_STAND_IN_YEAR}-{rest}").astimezone(zone)
    return local.replace(year=local.year - _STAND_IN_YEAR + year)
