"""An obstore client for a bucket and its settings. Stores share it, and so its connections.

obstore reads the environment by itself, and would add a session token from there to a key from the options.
Given credentials therefore go in through a provider, which beats everything else. Clients do not retry: only
the caller can tell whether a conditional write that fails on its second try landed on its first.
"""

import base64
import binascii
import os
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from obstore.exceptions import BaseError
from obstore.store import AzureStore, GCSStore, MemoryStore, S3Store

from headrace.errors import StorageError, UsageError
from headrace.storage.credentials import StorageOptions
from headrace.storage.store import StorageUnavailableError
from headrace.storage.urls import ObjectUrl, is_address

Client = S3Store | AzureStore | GCSStore | MemoryStore

_AWS_ROLE_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_SERVER_ERROR = re.compile(r"non 200 response \(?(5\d\d|429)|\((ServiceUnavailable|Throttling\w*|5\d\d)\)")
_NO_AWS_KEYS = (
    "Give aws_access_key_id and aws_secret_access_key, as options or in the environment; or use a profile "
    "(with headrace[aws] installed) or a role; or, for a public bucket, set aws_skip_signature = true."
)


def client_for(bucket: ObjectUrl, settings: StorageOptions, *, bulk: bool = False) -> Client:
    """On S3, only a `bulk` client deletes several objects in a request. Not every compatible store allows it."""
    if bucket.provider == "memory":
        return _memory(bucket.bucket)
    return _remote(bucket, settings, bucket.provider == "aws" and not bulk)


def azure_account(bucket: ObjectUrl, settings: StorageOptions) -> str:
    if "azure_storage_account_name" not in settings:
        raise UsageError(
            f"{bucket.root} does not say which storage account it is in",
            "Give azure_storage_account_name, or write abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/folder.",
        )
    return settings["azure_storage_account_name"]


@cache
def _memory(name: str) -> MemoryStore:
    return MemoryStore()


@lru_cache(64)
def _remote(bucket: ObjectUrl, settings: StorageOptions, singly: bool) -> Client:
    kind, configure = _PROVIDERS[bucket.provider]
    config, provider = configure(bucket, settings)
    config["disable_bulk_delete"] = singly or None
    endpoint = config.get("endpoint") or config.get("base_url") or ""
    if endpoint.startswith("http:") and settings.get("aws_allow_http") == "false":
        raise UsageError("aws_endpoint_url is not https, and aws_allow_http is false", "Change one of them.")
    try:
        client: Client = kind(
            bucket.bucket,
            config={name: value for name, value in config.items() if value is not None},
            credential_provider=provider,
            client_options={
                "allow_http": endpoint.startswith("http:"),
                "timeout": timedelta(minutes=15),
                "read_timeout": timedelta(minutes=1),
            },
            retry_config={"max_retries": 0},
        )
    except (BaseError, ValueError, OSError):
        # Its message may quote the value that it could not read.
        raise UsageError(
            f"the settings of {bucket.root} cannot be used",
            f"Check {', '.join(settings) or 'the environment'}.",
        ) from None
    return client


_Configured = tuple[dict[str, Any], Callable[[], Any] | None]


def _s3(bucket: ObjectUrl, settings: StorageOptions) -> _Configured:
    endpoint, hosted = settings.get("aws_endpoint_url"), settings.get("aws_virtual_hosted_style_request")
    if endpoint and hosted == "true":
        if is_address(urlsplit(endpoint).hostname or ""):
            raise UsageError(
                "aws_virtual_hosted_style_request needs a host's name, and aws_endpoint_url has an IP address",
                "Change one of them.",
            )
        endpoint = endpoint.replace("://", f"://{bucket.bucket}.", 1)
    config: dict[str, Any] = {
        "endpoint": endpoint,
        "aws_endpoint_url_s3": endpoint,
        "region": settings.get("aws_region"),
        "virtual_hosted_style_request": hosted,
        "skip_signature": settings.get("aws_skip_signature", "false"),
        "conditional_put": "etag",
    }
    if kms := settings.get("aws_sse_kms_key_id"):
        config |= {"server_side_encryption": "aws:kms", "sse_kms_key_id": kms}
    if config["skip_signature"] == "true":
        return config, None
    if "aws_access_key_id" in settings:
        return config, _fixed(
            access_key_id=settings["aws_access_key_id"],
            secret_access_key=settings["aws_secret_access_key"],
            token=settings.get("aws_session_token"),
        )
    if find_spec("boto3"):
        region, provider = _boto_chain(bucket)
        return config | {"region": config["region"] or region}, provider
    has_role = any(name in os.environ for name in _AWS_ROLE_VARIABLES)
    if not has_role and os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        raise StorageError(f"there are no credentials for {bucket.root}", _NO_AWS_KEYS)
    return config, None


def _boto_chain(bucket: ObjectUrl) -> tuple[str | None, Callable[[], Any]]:
    """obstore's own chain knows roles, but no profiles and no single sign-on."""
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        session = boto3.Session()
        found = session.get_credentials()
        if found is None:
            raise StorageError(f"there are no credentials for {bucket.root}", _NO_AWS_KEYS)
        found.get_frozen_credentials()
    except (BotoCoreError, ClientError) as error:
        kind = StorageUnavailableError if _SERVER_ERROR.search(str(error)) else StorageError
        raise kind(f"AWS gave no credentials for {bucket.root}: {error}", _NO_AWS_KEYS) from None

    def current() -> dict[str, Any]:
        keys = found.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            # boto3 renews keys at least ten minutes before they expire.
            "expires_at": datetime.now(UTC) + timedelta(minutes=9),
        }

    return session.region_name, current


def _azure(bucket: ObjectUrl, settings: StorageOptions) -> _Configured:
    of_host = f"https://{bucket.host.replace('.dfs.', '.blob.', 1)}" if bucket.host else None
    config: dict[str, Any] = {
        "account_name": azure_account(bucket, settings),
        "endpoint": settings.get("azure_storage_endpoint", of_host),
    }
    if key := settings.get("azure_storage_account_key"):
        try:
            base64.b64decode(key, validate=True)
        except binascii.Error:
            raise UsageError("azure_storage_account_key is not Base64", "Check how it was pasted.") from None
        return config, _fixed(access_key=key)
    if token := settings.get("azure_storage_sas_token"):
        return config, _fixed(sas_token=token.removeprefix("?"))
    principal = {name: settings.get(f"azure_{name}") for name in ("client_id", "client_secret", "tenant_id")}
    if principal["client_secret"]:
        config["credential_type"] = "client_secret"
    return config | principal, None


def _gcs(bucket: ObjectUrl, settings: StorageOptions) -> _Configured:
    names = ("service_account", "service_account_key", "application_credentials", "skip_signature")
    config = {name: settings.get(f"google_{name}") for name in names}
    return config | {"base_url": settings.get("google_endpoint_url")}, None


def _fixed(**credential: str | None) -> Callable[[], Any]:
    return lambda: {**credential, "expires_at": None}


_PROVIDERS: dict[str, tuple[Any, Callable[[ObjectUrl, StorageOptions], _Configured]]] = {
    "aws": (S3Store, _s3),
    "azure": (AzureStore, _azure),
    "google": (GCSStore, _gcs),
}
