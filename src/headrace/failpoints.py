"""Named points between the steps of a write, where a test can make the process fail, wait or die.

`HEADRACE_FAILPOINTS=commit.landed=3,vacuum.*=1` makes a process kill itself the third time that it reaches
the first point, or the first time that it reaches any of the others.
"""

import itertools
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase

Reaction = Callable[[str], None]

_armed: dict[str, Reaction] = {}


def failpoint(name: str) -> None:
    if _armed:
        for pattern, react in list(_armed.items()):
            if fnmatchcase(name, pattern):
                react(name)


@contextmanager
def armed(pattern: str, react: Reaction) -> Iterator[None]:
    """Call `react` with the name of each matching point, on the thread that reaches it."""
    _armed[pattern] = react
    try:
        yield
    finally:
        del _armed[pattern]


def _dying_at(visit: int) -> Reaction:
    visits = itertools.count(1)

    def react(name: str) -> None:
        if next(visits) == visit:
            os.write(2, f"Killed at the failure point {name}\n".encode())
            os.kill(os.getpid(), signal.SIGKILL)

    return react


for _setting in filter(None, os.environ.get("HEADRACE_FAILPOINTS", "").split(",")):
    _pattern, _, _visit = _setting.partition("=")
    _armed[_pattern] = _dying_at(int(_visit or 1))
