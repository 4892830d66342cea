"""What a failed request to an object store means, and which setting to look at.

obstore gives the status and the service's error code only inside its message. Nothing else is taken from that
message, because it can quote a signed URL or a session token.
"""

import re
from collections.abc import Mapping

from obstore import exceptions

from headrace.errors import StorageError
from headrace.storage.irregular_keys import IrregularKeyError
from headrace.storage.store import MissingFileError, StorageUnavailableError, VersionMismatchError
from headrace.storage.urls import ObjectUrl

_STATUS = re.compile(r"status code: (\d{3})([ A-Za-z]*)")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_REGION = re.compile(r"<Region>([\w-]+)</Region>")
_NO_TOKEN = re.compile(r"token request|/latest/api/token|/latest/meta-data|/oauth2/|computeMetadata", re.I)
_NO_ANSWER = re.compile(r"HTTP error|error sending request|timed out|response body", re.I)

_PASSING = ("SlowDown", "RequestTimeout", "ConditionalRequestConflict", "OperationAborted", "ServerBusy")
_WRONG_REGION = ("AuthorizationHeaderMalformed", "PermanentRedirect", "IllegalLocationConstraintException")
_WRONG_KEY = {
    "InvalidAccessKeyId": "Check aws_access_key_id, and that aws_endpoint_url names the store that issued it.",
    "SignatureDoesNotMatch": "Check aws_secret_access_key.",
    "ExpiredToken": "Renew aws_session_token.",
    "InvalidToken": "Check aws_session_token.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
}
_CREDENTIALS = {
    "aws": "aws_access_key_id and aws_secret_access_key",
    "azure": "azure_storage_account_key, azure_storage_sas_token or azure_client_secret",
    "google": "google_service_account",
}
_ENDPOINTS = {"aws": "aws_endpoint_url", "azure": "azure_storage_endpoint", "google": "google_endpoint_url"}


class RangeError(StorageError):
    """The range starts past the end of the file."""


class NotOfferedError(StorageError):
    """The store does not implement the request."""


def explain(
    error: Exception, doing: str, url: ObjectUrl, settings: Mapping[str, str], *, renewing: bool = False
) -> StorageError:
    """`renewing` says that these settings have given credentials before."""
    text = str(error)
    answer, named = _STATUS.search(text), _CODE.search(text)
    status, code = int(answer[1]) if answer else 0, named[1] if named else ""
    said = f"cannot {doing}: the store answered {status} {code or (answer[2].strip() if answer else '')}"
    credentials, endpoint = _CREDENTIALS.get(url.provider), _ENDPOINTS.get(url.provider, "")
    is_passing = code in _PASSING or status in (408, 429) or status >= 500

    if isinstance(error, exceptions.InvalidPathError) and doing.startswith("list "):
        return IrregularKeyError.of(doing, text)
    if _NO_TOKEN.search(text.partition(" - ")[0].replace(f"/{url.key}/", "/")):
        # A provider that has never answered is most likely not there at all.
        kind = StorageUnavailableError if is_passing or (renewing and not status) else StorageError
        return kind(f"cannot {doing}: the provider gave no credentials", f"Check {credentials}.")
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return StorageError(
            f"cannot {doing}: the bucket {url.bucket} does not exist",
            f"Create it, or check the location and {endpoint}.",
        )
    if status == 501:
        return NotOfferedError(said)
    if is_passing:
        return StorageUnavailableError(said, "Try again later.")
    if isinstance(error, FileNotFoundError) or status == 404:
        return MissingFileError(f"cannot {doing}: there is no such file")
    if isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError):
        return VersionMismatchError(f"cannot {doing}: another writer got there first", "Read it again.")
    if status == 416:
        return RangeError(said)
    if code in _WRONG_REGION or status == 301 or "redirect without LOCATION" in text:
        right = _REGION.search(text)
        return StorageError(
            f"cannot {doing}: the bucket is not in the region {settings.get('aws_region', 'us-east-1')}",
            f"Set aws_region to {right[1] if right else 'the one that it is in'}.",
        )
    if url.provider == "aws" and code in _WRONG_KEY:
        return StorageError(said, _WRONG_KEY[code])
    if status in (401, 403):
        return StorageError(said, f"Check {credentials}, and what they are allowed to do there.")
    if status:
        return StorageError(said, f"Check the location and {endpoint}.")
    where = settings.get(endpoint, "the store")
    if "certificate" in text.lower():
        return StorageError(
            f"cannot {doing}: the certificate of {where} is not trusted", f"Check {endpoint}."
        )
    if _NO_ANSWER.search(text):
        return StorageUnavailableError(
            f"cannot {doing}: {where} does not answer", f"Check the network and {endpoint}."
        )
    return StorageError(
        f"cannot {doing}: the request failed with {type(error).__name__}",
        f"Check the file's name{f', {endpoint}, and {credentials}' if credentials else ''}.",
    )
