"""Whether a folder is the one that a checkpoint knew, after both were moved together."""

import os
from pathlib import Path


def seen_from(anchor: str, location: str) -> str:
    """Return a location relative to `anchor` where both are on a disk, and otherwise as it is."""
    return (
        os.path.relpath(location, anchor) if anchor.startswith("/") and location.startswith("/") else location
    )


def moved_along(before: str, now: str, old_checkpoint: str | None, checkpoint: str) -> bool:
    """Say whether a folder lies beside the checkpoint as it did before.

    A checkpoint may not have recorded where it was. Then the folder must have kept its path from the ancestor
    that it shares with the checkpoint, and that ancestor must be gone from its old place.
    """
    if old_checkpoint is not None:
        return seen_from(old_checkpoint, before) == seen_from(checkpoint, now)
    if not (now.startswith("/") and checkpoint.startswith("/") and before.startswith("/")):
        return False
    inside = now.removeprefix(os.path.commonpath([now, checkpoint]))
    return (
        inside.startswith("/") and before.endswith(inside) and not Path(before.removesuffix(inside)).exists()
    )
