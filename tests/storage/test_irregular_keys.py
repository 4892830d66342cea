import boto3

from headrace.connectors.files.folder import Folder
from headrace.storage.locations import open_store
from tests.support.iceberg import moto_server


def test_a_key_with_two_slashes_is_named_and_the_other_files_are_listed(tmp_path, caplog):
    # SeaweedFS would tidy such a key, where S3 and moto keep it.
    with moto_server(tmp_path) as (endpoint, ready):
        ready()
        keys = {"aws_access_key_id": "key", "aws_secret_access_key": "secret"}
        client = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)
        client.create_bucket(Bucket="odd")
        for key in ("in//c.csv", "in/a.csv", "in/day=1//b.csv", "in/day=1/d.csv"):
            client.put_object(Bucket="odd", Key=key, Body=b"id\n")
        store = open_store("s3://odd/in", {"aws_endpoint_url": endpoint, "aws_region": "us-east-1", **keys})

        files = Folder(store.location).files()
        assert list(files) == ["a.csv", "day=1/d.csv"]
        assert files["a.csv"].stamp == store.stat("a.csv").stamp
        assert store.names("") == ["a.csv", "day=1"]
    named = [record.args[0] for record in caplog.records if "is left out" in record.msg]
    assert named == ["s3://odd/in//c.csv", "s3://odd/in/day=1//b.csv"]
