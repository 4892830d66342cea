import json
import traceback
from datetime import UTC, datetime, timedelta

import pytest

from headrace import StorageError, UsageError
from headrace.storage import clients, open_store
from tests.support.s3 import KEY, SECRET, SHARED_BUCKET
from tests.support.stand_ins import JsonHandler, StandIn

pytestmark = pytest.mark.usefixtures("no_cloud_environment")


def test_every_spelling_of_a_url_has_one_location():
    assert {open_store(url).location for url in ("s3://b/a b", "s3a://b/a b/", "S3://b//a b")} == {
        "s3://b/a b"
    }
    assert open_store("abfs://c@a.dfs.core.windows.net/t/").location == "abfss://c@a.dfs.core.windows.net/t"
    assert open_store("gs://b/").locate("x") == "gs://b/x"


@pytest.mark.parametrize(
    "location",
    [
        "",
        "a\0b",
        "gopher://h/t",
        "s3://",
        "s3:/b/t",
        "/beside/the/pipeline/gs:/b/t",
        "file://lake/t",
        "s3://key:hunter2@b/t",
        "s3://b/../t",
        "abfss://c/t",
        "az://c/t?sig=hunter2",
    ],
)
def test_what_is_no_location_is_refused_without_repeating_a_password(location):
    with pytest.raises(UsageError) as refusal:
        open_store(location)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aws_regoin": "hunter2"}, "did you mean aws_region"),
        ({"aws_secret_access_key": "hunter2"}, "without aws_access_key_id"),
        ({"aws_endpoint_url": "http://me:hunter2@127.0.0.1"}, "aws_endpoint_url: it is not a plain URL"),
        ({"aws_endpoint_url": "http://127.0.0.1:90000"}, "not a plain URL"),
        ({"aws_endpoint_url": "http://127.0.0.1.9000"}, "not a plain URL"),
        ({"aws_endpoint_url": "http://[::1::]"}, "not a plain URL"),
        ({"aws_region": "https://hunter2"}, "aws_region: it holds more than"),
        ({"azure_storage_account_name": "hunter2.blob.core"}, "Give the name alone"),
        ({"aws_skip_signature": "hunter2"}, "neither true nor false"),
        ({"aws_session_token": "hunter2\nx"}, "aws_session_token: it holds a space"),
        ({"azure_storage_connection_string": "hunter2"}, "names no account"),
        ("hunter2", "not a dict"),
    ],
)
def test_a_wrong_option_is_named_and_its_value_is_not(options, message):
    with pytest.raises(UsageError, match=message) as refusal:
        open_store("s3://b/t", options)
    assert "hunter2" not in str(refusal.value)


def test_a_bucket_cannot_go_before_an_ip_address(s3):
    store = open_store(s3.url(), s3.options | {"aws_virtual_hosted_style_request": True})
    with pytest.raises(UsageError, match="has an IP address"):
        store.names("")


def test_the_nearest_options_come_first_and_credentials_are_never_mixed(monkeypatch):
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "DEFAULT_REGION"):
        monkeypatch.setenv(f"AWS_{name}", "ambient")
    open_store("s3://nearest/lake", {"AWS_ACCESS_KEY_ID": "lake", "aws_secret_access_key": "hunter2"})
    open_store("s3://nearest/lake/t", {"aws_region": "own"})
    settings = open_store("s3a://nearest/lake/t2/part").settings
    assert settings == {
        "aws_access_key_id": "lake",
        "aws_secret_access_key": "hunter2",
        "aws_region": "ambient",
    }
    assert "hunter2" not in repr(settings)
    assert open_store("s3://nearest/lake/t/part").settings["aws_region"] == "own"
    assert open_store("s3://nearest/lake2").settings["aws_session_token"] == "ambient"


def test_the_environment_alone_is_enough_and_options_beat_it(s3, monkeypatch):
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    open_store(s3.url()).check()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "stale")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"{s3.endpoint}/wrong")
    open_store(s3.url(), s3.options | {"aws_retry_timeout": "1 second"}).check()


def test_a_profile_is_used_when_no_keys_are_given(s3, monkeypatch, tmp_path):
    profile = f"[work]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    (tmp_path / "AWS_SHARED_CREDENTIALS_FILE").write_text(profile)
    monkeypatch.setenv("AWS_PROFILE", "work")
    open_store(f"{s3.bucket()}/t", {"aws_endpoint_url": s3.endpoint}).check()


def test_a_containers_role_is_used_when_there_is_no_profile(s3, monkeypatch):
    class Role(JsonHandler):
        def do_GET(self):
            keys = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Token": None}
            self.answer(200, keys | {"Expiration": "2100-01-01T00:00:00Z"})

    with StandIn(Role) as role:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"http://127.0.0.1:{role.server_port}/role")
        open_store(f"{s3.bucket()}/t", {"aws_endpoint_url": s3.endpoint}).check()


@pytest.fixture
def failures(monkeypatch, tmp_path):
    """The next answers of a provider of short-lived keys: a status, or None for no answer."""
    failures = []

    class Provider(JsonHandler):
        def do_GET(self):
            if not failures:
                soon = f"{datetime.now(UTC) + timedelta(minutes=1):%Y-%m-%dT%H:%M:%SZ}"
                self.answer(
                    200, {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Token": "", "Expiration": soon}
                )
            elif status := failures.pop():
                self.answer(status, {})

    (tmp_path / "token").write_text("of-the-container")
    with StandIn(Provider) as provider:
        # It speaks as a container's provider does, at the path of a token service such as Azure's.
        url = f"http://127.0.0.1:{provider.server_port}/oauth2/token"
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", url)
        monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(tmp_path / "token"))
        yield failures


@pytest.mark.parametrize("failure", [503, None])
def test_a_provider_that_fails_once_while_a_token_is_renewed_is_asked_again(
    s3, failures, failure, monkeypatch
):
    # Without boto3, obstore renews the token, as it does for Azure and Google.
    monkeypatch.setattr(clients, "find_spec", lambda name: None)
    store = open_store(f"{s3.bucket()}/orders", {"aws_endpoint_url": s3.endpoint, "aws_region": "us-east-1"})
    store.write("a", b"1")
    failures.append(failure)
    # obstore keeps even a token that is about to expire for a tenth of a second.
    assert any(store.read("a") == b"1" and not failures for _ in range(1000))
    failures.append(403)
    with pytest.raises(StorageError, match="gave no credentials"):
        all(store.read("a") for _ in range(1000))


def test_a_provider_that_answers_boto3_with_503_at_the_start_is_asked_again(s3, failures, monkeypatch):
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    failures += [503] * 3
    store = open_store(f"{s3.bucket()}/orders", {"aws_endpoint_url": s3.endpoint, "aws_region": "us-east-1"})
    assert (store.names(""), failures) == ([], [])


def test_having_no_credentials_is_said_at_once(s3):
    with pytest.raises(StorageError, match=r"no credentials.*aws_access_key_id"):
        open_store(f"{s3.bucket()}/t", {"aws_endpoint_url": s3.endpoint}).names("")


def test_two_folders_of_a_bucket_keep_their_own_keys(s3):
    for tenant in ("red", "blue"):
        open_store(f"s3://{SHARED_BUCKET}/{tenant}/keys", s3.tenant_options(tenant))
    red, blue = (open_store(f"s3://{SHARED_BUCKET}/{tenant}/keys") for tenant in ("red", "blue"))
    red.check()
    blue.check()
    with pytest.raises(StorageError, match="AccessDenied"):
        red.write(blue.locate("a"), b"")


def test_azure_takes_a_sas_token_a_connection_string_and_an_abfss_url(azurite):
    account, key, endpoint = azurite.options.values()
    at = {"azure_storage_endpoint": endpoint}
    connection = (
        f"DefaultEndpointsProtocol=http;AccountName={account};AccountKey={key};BlobEndpoint={endpoint};"
    )
    open_store(azurite.url(), {"azure_storage_connection_string": connection}).check()
    signed = open_store(
        f"abfss://lake@{account}.blob.localhost/t", at | {"azure_sas_token": azurite.sas_token}
    )
    signed.write("a", b"1")
    assert (signed.names(""), signed.read("a")) == (["a"], b"1")
    with pytest.raises(UsageError, match="azure_storage_account_name"):
        open_store(azurite.url(), at | {"azure_storage_account_key": key}).check()


@pytest.mark.parametrize(
    ("server", "wrong", "named"),
    [
        ("s3", {"aws_access_key_id": "nobody"}, "Check aws_access_key_id"),
        ("s3", {"aws_secret_access_key": "hunter22"}, "Check aws_secret_access_key"),
        ("azurite", {"azure_storage_account_key": "hunter22"}, "azure_storage_account_key"),
        ("azurite", {"azure_storage_account_key": "hunter22!"}, "azure_storage_account_key is not Base64"),
        ("azurite", {"azure_storage_account_key": "", "azure_sas_token": "sv=1&sig=hunter22"}, "sas_token"),
        ("gcs", {"google_service_account_key": json.dumps("hunter22")}, "google_service_account_key"),
    ],
)
def test_a_wrong_key_is_named_and_not_shown(request, server, wrong, named):
    server = request.getfixturevalue(server)
    with pytest.raises((StorageError, UsageError), match=named) as failure:
        open_store(server.url(), server.options | wrong).names("")
    assert not failure.value.retryable
    assert "hunter22" not in "".join(traceback.format_exception(failure.value))


def test_a_service_account_without_access_is_named(gcs):
    with pytest.raises(StorageError, match=r"AccessDenied.*google_service_account"):
        open_store(gcs.url(), gcs.options_of("other@example.invalid")).read("a")


@pytest.mark.parametrize("server", ["s3", "azurite", "gcs"])
def test_a_wrong_bucket_is_no_empty_folder(request, server):
    server = request.getfixturevalue(server)
    store = open_store(server.url().replace("lake", "nowhere"), server.options)
    for ask in (store.names, store.read):
        with pytest.raises(StorageError, match="the bucket nowhere does not exist"):
            ask("a")
