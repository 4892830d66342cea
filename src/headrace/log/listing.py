"""Find out what a `_delta_log` holds. A month can leave a million files, so no more is listed than is needed."""

import itertools
import json
from contextlib import suppress
from dataclasses import dataclass

from headrace.protocol.checkpoints import LAST_CHECKPOINT, checkpoint_file_name, complete_checkpoints
from headrace.protocol.commits import LOG_FOLDER, commit_file_name, commit_file_version
from headrace.storage.store import MissingFileError, Store

# From this version on, a log may be too long to list for every commit.
_LONG = 1_000


@dataclass(frozen=True)
class Listing:
    """The versions that have a commit file, in order, and whole checkpoints."""

    commits: list[int]
    checkpoints: dict[int, list[str]]

    @property
    def latest(self) -> int:
        return max([-1, *self.commits[-1:], *self.checkpoints])


def list_log(store: Store, start: int = 0) -> Listing:
    return listing_of(store.names(LOG_FOLDER, f"{start:020d}"))


def listing_of(names: list[str]) -> Listing:
    versions = [version for version in map(commit_file_version, names) if version is not None]
    return Listing(versions, complete_checkpoints(name for name in names if ".checkpoint." in name))


def last_checkpoint(store: Store) -> int:
    """Return the version that `_last_checkpoint` names, or -1. It may lag, but that version was there once."""
    with suppress(MissingFileError, ValueError, KeyError, TypeError, OverflowError):
        return int(json.loads(store.read(f"{LOG_FOLDER}/{LAST_CHECKPOINT}"))["version"])
    return -1


def from_checkpoint(store: Store, version: int) -> Listing:
    """List from a checkpoint on or, if it is not there, all."""
    if version > 0 and version in (listing := list_log(store, version)).checkpoints:
        return listing
    return list_log(store)


def from_known(store: Store, known: int) -> Listing:
    """List from a version that was seen before. Checkpoints other than the last may be left out.

    A local folder can only be listed whole, so in a long log the next files are asked for by name. Where they
    may not be all, because of expiry or damage, it is listed after all.
    """

    def has(name: str) -> bool:
        return store.stat(f"{LOG_FOLDER}/{name}") is not None

    if known < _LONG or not store.is_local:
        return list_log(store, known)
    commits = list(
        itertools.takewhile(lambda version: has(commit_file_name(version)), itertools.count(known))
    )
    last, named = known + len(commits) - 1, last_checkpoint(store)
    if commits and 0 <= named <= last and has(commit_file_name(last)) and not has(commit_file_name(last + 2)):
        if named <= known:
            return Listing(commits, {})
        if has(checkpoint_file_name(named)):
            return Listing(commits, {named: [checkpoint_file_name(named)]})
    return list_log(store, known)
