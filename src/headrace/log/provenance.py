"""Whether Headrace wrote the files of a commit for it. Only then is their Parquet form known without a look."""

from urllib.parse import unquote

from headrace.log.change import Change
from headrace.log.interface import Commit
from headrace.protocol.actions import AddFile

_ADDS_EXISTING_FILES = "headraceAddsExistingFiles"


def provenance_of(change: Change) -> dict[str, bool]:
    """Return what a commitInfo says of a change that adds the caller's files, or an earlier version's."""
    added = (unquote(action.path) for action in change.actions if isinstance(action, AddFile))
    return {} if all(map(set(change.written).__contains__, added)) else {_ADDS_EXISTING_FILES: True}


def wrote_its_files(commit: Commit) -> bool:
    return commit.info.get("engineInfo") == "Headrace" and _ADDS_EXISTING_FILES not in commit.info
