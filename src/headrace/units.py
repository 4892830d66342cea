"""Sizes, durations and instants, as people write them and as the log stores them."""

import re
import time
from datetime import UTC, datetime, timedelta

from headrace.errors import UsageError

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_QUANTITY = re.compile(r"\s*(\d{1,18}(?:\.\d{1,18})?)\s*([a-z]*)\s*")
_TERM = re.compile(r"(\d{1,18}(?:\.\d{1,18})?)\s*([a-z]+)\s*")
_DURATION = re.compile(rf"\s*(?:interval\s+)?(?:{_TERM.pattern})+")
_LONGEST_SECONDS = 10**8 * 604800
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: 1024**power for power, prefix in enumerate("kmgt", start=1) for suffix in ("", "b", "ib")
}
_SECONDS = {
    name: seconds
    for seconds, names in {
        1e-9: "nanosecond nanoseconds",
        1e-6: "microsecond microseconds",
        0.001: "ms millisecond milliseconds",
        1.0: "s sec secs second seconds",
        60.0: "m min mins minute minutes",
        3600.0: "h hour hours",
        86400.0: "d day days",
        604800.0: "w week weeks",
    }.items()
    for name in names.split()
}


def parse_size(value: int | str) -> int:
    """Return the bytes in a size such as '128MB'. A kilobyte is 1,024 bytes, as in Spark."""
    match = _QUANTITY.fullmatch(str(value).lower())
    size = int(float(match[1]) * _BYTES.get(match[2], 0)) if match else 0
    if size <= 0:
        raise UsageError(f"{value!r} is not a size", "Write it like '128MB'.")
    return size


def parse_duration(value: timedelta | str) -> timedelta:
    """Return the length of a duration such as '10 seconds' or Delta's 'interval 1 week 2 days'."""
    if isinstance(value, timedelta):
        return value
    text = str(value).lower()
    terms = _TERM.findall(text) if _DURATION.fullmatch(text) else []
    if terms and all(unit in _SECONDS for _, unit in terms):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in terms)
        if seconds < _LONGEST_SECONDS:
            return timedelta(seconds=seconds)
    raise UsageError(f"{value!r} is not a duration", "Write it like '10 seconds' or '7 days'.")


def interval_text(duration: timedelta) -> str:
    """Write a duration as Delta's properties hold it: 'interval 7 days'. It is rounded up to fit."""
    millis = -(duration // -timedelta(milliseconds=1))
    units = {"days": 86_400_000, "hours": 3_600_000, "minutes": 60_000, "seconds": 1000, "milliseconds": 1}
    unit = next(name for name, size in units.items() if millis % size == 0 or millis // size >= 10_000)
    return f"interval {-(millis // -units[unit])} {unit}"


def now_millis() -> int:
    return time.time_ns() // 1_000_000


def to_millis(instant: datetime | str) -> int:
    """Return milliseconds since 1970. An instant without a zone is taken as UTC."""
    if not isinstance(instant, datetime):
        try:
            instant = datetime.fromisoformat(str(instant).strip())
        except ValueError:
            raise UsageError(
                f"{instant!r} is not a timestamp", "Write it like '2024-05-01 12:00:00'."
            ) from None
    if instant.tzinfo is None:
        instant = instant.replace(tzinfo=UTC)
    return (instant - EPOCH) // timedelta(milliseconds=1)


def from_millis(millis: int) -> datetime:
    return EPOCH + timedelta(milliseconds=millis)
