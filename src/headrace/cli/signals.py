"""Ctrl-C and SIGTERM, for the commands that run until they are stopped."""

import _thread
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from headrace.cli.output import note

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STOPPING = "Stopping after the running batch and maintenance. Signal again to abandon them."


@contextmanager
def stop_on_signal(
    saying: str | None = _STOPPING, stop: threading.Event | None = None
) -> Iterator[threading.Event]:
    """The first signal asks for a stop. A second ends the process at once, which loses nothing either."""
    asked = stop or threading.Event()

    def ask(number: int, frame: object) -> None:
        for each in _STOP_SIGNALS:
            signal.signal(each, signal.SIG_DFL)
        # This thread may have been interrupted inside `asked.wait`, holding the lock that `set` needs.
        _thread.start_new_thread(asked.set, ())
        # The signal may have come in the middle of another write, or from a terminal that has closed.
        with suppress(RuntimeError, OSError):
            if saying:
                note(saying)

    before = {each: signal.signal(each, ask) for each in _STOP_SIGNALS}
    try:
        yield asked
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


def wait_until_stopped(stop: threading.Event) -> None:
    # A signal that comes just as a wait begins is handled only when that wait ends.
    while not stop.wait(0.5):
        pass
