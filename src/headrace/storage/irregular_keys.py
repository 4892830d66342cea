"""Listing an S3 folder that holds a key such as `a//b.csv`, which is no path.

obstore fails the whole page of a listing that has one, and neither it nor Hadoop can read it. boto3 lists the rest.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.util import find_spec
from typing import Any

from headrace.errors import StorageError
from headrace.storage.store import StorageUnavailableError
from headrace.storage.urls import ObjectUrl

logger = logging.getLogger(__name__)

_IRREGULAR = re.compile(r"//|(^|/)\.\.?(/|$)|[\x00-\x1f\x7f]")
_QUOTED = re.compile(r'Path "(.*?)" contained|segment "(.*?)"', re.DOTALL)
_REMEDY = "Rename it, without //, a part that is . or .., or a control character."


class IrregularKeyError(StorageError):
    """A listing met a key that is no path."""

    @staticmethod
    def of(doing: str, message: str) -> "IrregularKeyError":
        key = _QUOTED.search(message)
        return IrregularKeyError(f"cannot {doing}: it holds the key {key and (key[1] or key[2])!r}", _REMEDY)


def list_around(
    error: IrregularKeyError, url: ObjectUrl, settings: Mapping[str, str], prefix: str, after: str | None
) -> Iterator[dict[str, Any]]:
    """Go on with a listing that failed, as obstore would, and warn once of each object that is left out."""
    if url.provider != "aws":
        raise error
    if not find_spec("boto3"):
        raise StorageError(error.problem, f"{_REMEDY} With headrace[aws] installed, the others are listed.")
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        paginator = _client(tuple(settings.items())).get_paginator("list_objects_v2")
        for page in paginator.paginate(Bucket=url.bucket, Prefix=prefix, StartAfter=after or ""):
            for found in page.get("Contents", ()):
                if not _IRREGULAR.search(key := found["Key"]):
                    yield {
                        "path": key.removesuffix("/"),
                        "size": found["Size"],
                        "last_modified": found["LastModified"],
                        "e_tag": found.get("ETag"),
                    }
                elif found["Size"]:
                    _warn(f"{url.root}/{key}")
    except (BotoCoreError, ClientError) as failure:
        # The same request has just been answered, so its keys and address are right.
        raise StorageUnavailableError(
            f"cannot list {url.root}/{prefix}: the request failed with {type(failure).__name__}",
            "Try again later.",
        ) from None


@cache
def _warn(location: str) -> None:
    logger.warning("%r is left out, since its key is no path. %s", location, _REMEDY)


@cache
def _client(options: tuple[tuple[str, str], ...]) -> Any:
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config

    settings = dict(options)
    hosted = settings.get("aws_virtual_hosted_style_request") == "true"
    config = Config(
        signature_version=UNSIGNED if settings.get("aws_skip_signature") == "true" else None,
        s3={"addressing_style": "virtual" if hosted else "path"},
    )
    keys = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
    return boto3.Session(**{name: settings.get(name) for name in keys}).client(
        "s3",
        endpoint_url=settings.get("aws_endpoint_url"),
        region_name=settings.get("aws_region"),
        config=config,
    )
