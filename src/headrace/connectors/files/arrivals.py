"""Cutting a folder's new files into batches, so that each is read once, and whole.

A file waits while it is empty, or still being written. One whose length changes after it was read stops the
stream, since the table would lack what was added.
"""

import time
from collections import deque
from collections.abc import Mapping

from headrace.connectors.files.folder import Folder
from headrace.connectors.files.ledger import Ledger
from headrace.connectors.files.options import FileOptions
from headrace.connectors.files.samples import in_parallel
from headrace.errors import BadRecordError
from headrace.storage.store import FileInfo

# Listing holds the GIL, so an idle source spends at most a tenth of its time on it.
_REST = 9


class Arrivals:
    def __init__(self, folder: Folder, ledger: Ledger, options: FileOptions) -> None:
        self._folder, self._ledger, self._options = folder, ledger, options
        # An object appears whole, or not at all.
        self._settling = options.settle_time.total_seconds() if folder.store.is_local else 0.0
        self._waiting: deque[tuple[str, int]] = deque()
        self._unsettled: dict[str, tuple[FileInfo, float]] = {}
        self._resized: list[str] = []
        self._frozen = False
        self._rested = 0.0

    def freeze(self) -> None:
        """Take no files but those that are there now. Wait once for any that are fresh."""
        self._look()
        if self._unsettled:
            time.sleep(self._settling)
            self._look()
        self._frozen = True

    def advance(self, done: int) -> int:
        """Return the last batch there is, after adding one if all up to `done` are committed and files wait."""
        if self._ledger.last > done:
            return done + 1
        if not (self._waiting or self._frozen) and time.monotonic() >= self._rested:
            self._look()
        self._refuse_resized()
        if count := min(len(self._waiting), self._options.max_files_per_trigger or len(self._waiting)):
            self._ledger.add(dict(self._waiting.popleft() for _ in range(count)))
        return self._ledger.last

    def files(self, after: int, until: int) -> dict[str, FileInfo]:
        """Return the files of these batches as they are now, just before they are read. Some may be gone."""
        found = self._stat(after, until)
        self._ledger.resize({name: info.size if info else 0 for name, info in found.items()})
        return {name: info for name, info in found.items() if info and info.size}

    def files_again(self, after: int, until: int, *, needed: bool) -> dict[str, FileInfo]:
        """Return the unchanged files of batches that the tables have already. The lengths first read stand.

        All are `needed` by a query that replays the batches to recover its state.
        """
        unchanged = {}
        for name, info in self._stat(after, until).items():
            read = self._ledger.files[name].size
            if info and read in (None, info.size):
                unchanged[name] = info
            elif needed and read:
                raise BadRecordError(
                    f"{self._folder.store.locate(name)} {'changed' if info else 'was removed'} after it was "
                    "read, and the query must read it again to recover its state",
                    f"Put back the file of {read:,} bytes, or load the sink again with --reset.",
                )
        return {name: info for name, info in unchanged.items() if info.size}

    def _stat(self, after: int, until: int) -> dict[str, FileInfo | None]:
        names = self._ledger.between(after, until)
        return dict(zip(names, in_parallel(self._folder.store, self._folder.store.stat, names), strict=True))

    def _look(self) -> None:
        started = time.thread_time()
        listed, taken = self._folder.files(), self._ledger.files
        self._resized = [
            n for n, info in listed.items() if n in taken and taken[n].size not in (None, info.size)
        ]
        new = sorted((info.modified, name) for name, info in listed.items() if name not in taken)
        self._note_unsettled({name: listed[name] for _, name in new})
        self._waiting = deque((name, listed[name].size) for _, name in new if name not in self._unsettled)
        self._rested = 0.0 if self._waiting else time.monotonic() + _REST * (time.thread_time() - started)

    def _note_unsettled(self, new: Mapping[str, FileInfo]) -> None:
        """A file's own time may be from another clock, so it has also settled once we saw it stay the same."""
        earlier, self._unsettled, now = self._unsettled, {}, time.monotonic()
        for name, info in new.items():
            seen = earlier[name][1] if name in earlier and earlier[name][0] == info else now
            if max(time.time() - info.modified / 1000, now - seen) < self._settling:
                self._unsettled[name] = (info, seen)

    def _refuse_resized(self) -> None:
        suspects, self._resized = self._resized, []
        for name in suspects if self._options.on_changed_file == "fail" else ():
            # The listing may be older than the batch that read the file.
            info, read = self._folder.store.stat(name), self._ledger.files[name].size
            if info and info.size != read:
                raise BadRecordError(
                    f"{self._folder.store.locate(name)} changed after it was read: it had {read:,} bytes, "
                    f"and has {info.size:,}. A file is read once, so the change is not in the table",
                    "Put the new records in a new file and remove this one, or load the sink again with --reset. "
                    "Only that mends a last record that was read cut short. "
                    "A longer settle_time waits for slow writers, and on_changed_file = 'ignore' reads on.",
                )
