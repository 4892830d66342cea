"""What a ledger records of a file's content, to tell a rewritten file from one that was touched or copied.

A file whose stamp is the same is the same, and is not read. With another stamp, its checksum decides. An ETag
that is an MD5 is both at once, so such an object is never fetched for this.
"""

import re
import zlib

from headrace.connectors.files.ledger import Taken
from headrace.storage.store import FileInfo, MissingFileError, Store

_MD5 = re.compile(r"[0-9a-f]{32}(-\d+)?")
_LARGEST_FETCHED = 16 << 20
_CHUNK = 1 << 20


def described(store: Store, name: str, info: FileInfo, batch: int) -> Taken:
    if not _needs_checksum(store, info):
        return Taken(batch, info.size, info.stamp)
    checksum = 0
    try:
        with store.open(name) as file:
            while chunk := file.read(_CHUNK if store.is_local else _LARGEST_FETCHED):
                checksum = zlib.crc32(chunk, checksum)
    except MissingFileError:
        return Taken(batch, info.size, info.stamp)
    return Taken(batch, info.size, info.stamp, checksum)


def reading_cost(store: Store, info: FileInfo) -> int:
    """Return about what it takes to look at a file and describe it, in bytes."""
    opening = 16 << 10 if store.is_local else 256 << 10
    return opening + (info.size if _needs_checksum(store, info) else 0)


def _needs_checksum(store: Store, info: FileInfo) -> bool:
    return store.is_local or (info.size <= _LARGEST_FETCHED and not _MD5.fullmatch(info.stamp))
