"""Standard error as JSON, one object a line, for a collector of logs to read."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from enum import StrEnum


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


# One for the process and not for a context: batches and mirrors report from threads of their own.
_format = LogFormat.TEXT


def is_json() -> bool:
    return _format is LogFormat.JSON


def write_json(message: str, level: str = "info", **fields: object) -> None:
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    line = json.dumps({"time": time, "level": level, "message": message.strip(), **fields}, default=str)
    # One write, so that the lines of two threads do not mix.
    sys.stderr.write(f"{line}\n")
    sys.stderr.flush()


class _Handler(logging.Handler):
    def __init__(self, write_text: Callable[[str], None], complete: Callable[[str], str]) -> None:
        super().__init__(logging.WARNING)
        self._write_text, self._complete = write_text, complete

    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = self._complete(self.format(record))
            if is_json():
                write_json(message, record.levelname.lower(), logger=record.name)
            else:
                self._write_text(message)
        except Exception:
            self.handleError(record)


@contextmanager
def logging_as(
    format: LogFormat, write_text: Callable[[str], None], complete: Callable[[str], str], *, verbose: bool
) -> Iterator[None]:
    """Choose the format of notes and of all that is logged, until the block ends."""
    global _format
    before, _format, handler = _format, format, _Handler(write_text, complete)
    # py4j logs the trace of whatever a batch raises, even to stop. The command reports real errors itself.
    handler.addFilter(lambda record: verbose or not record.name.startswith("py4j"))
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        _format = before
