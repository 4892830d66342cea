"""The time by which remembered deletes age. A clock that is wrong for a while must not make a table forget them."""

from datetime import timedelta


def steady_time(now: int, last: tuple[int, int] | None, retention: timedelta) -> int:
    """Return the time for deletes that are written now, in milliseconds.

    `last` is the steady time and the clock's at the write before. No pause counts as more than half the retention.
    """
    if last is None:
        return now
    steady, clock = last
    return steady + min(max(now - clock, 0), max(retention / 2 // timedelta(milliseconds=1), 1))
