import subprocess
import sys

import pytest

from tests.support.cluster import Cluster

AUTHENTICATE, ENCRYPT = "spark.authenticate", "spark.network.crypto.enabled"
ENCRYPTED, REFUSED = {AUTHENTICATE: "true", ENCRYPT: "true"}, {"spark.headrace.plainTraffic": "true"}


@pytest.mark.parametrize(
    ("master", "given", "submitted", "added"),
    [
        ("local[2]", {}, False, {}),
        ("yarn", {}, False, ENCRYPTED),
        ("k8s://https://127.0.0.1", {}, False, ENCRYPTED),
        ("yarn", {AUTHENTICATE: "false"}, False, REFUSED),
        ("yarn", {}, True, REFUSED),
        ("yarn", ENCRYPTED, True, {}),
        ("spark://127.0.0.1:7077", {}, False, REFUSED),
        ("spark://127.0.0.1:7077", {ENCRYPT: "true"}, False, REFUSED),
        ("spark://127.0.0.1:7077", {AUTHENTICATE: "True"}, False, ENCRYPTED),
        ("spark://127.0.0.1:7077", {ENCRYPT: "false"}, False, {}),
        ("spark://127.0.0.1:7077", {"spark.ssl.rpc.enabled": "true"}, False, {}),
    ],
)
def test_traffic_is_encrypted_wherever_the_cluster_has_a_secret(master, given, submitted, added):
    from headrace.spark.runtime.encryption import encryption_settings

    assert encryption_settings({"spark.master": master, **given}, submitted=submitted) == added


REFUSED_AND_THEN_TRUSTED = """
import sys, headrace
master, location = sys.argv[1:]
conf = {"spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false"}
with headrace.create_table(location, "id BIGINT") as table:
    spark = headrace.spark_session(master, conf)
    try:
        table.read(spark)
    except headrace.UsageError as error:
        print(error)
        name, value = error.remedy.rpartition("--conf ")[2].split()[0].split("=")
        conf[name] = value
    spark.stop()
    print(table.read(headrace.spark_session(master, conf)).columns)
"""


@pytest.mark.slow
@pytest.mark.usefixtures("no_cloud_environment")
def test_keys_are_not_sent_to_a_cluster_in_the_clear_until_its_network_is_trusted(s3, tmp_path, monkeypatch):
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    with Cluster(tmp_path / "cluster", {}, workers=0) as cluster:
        program = [sys.executable, "-c", REFUSED_AND_THEN_TRUSTED, cluster.url, s3.url()]
        printed = subprocess.run(program, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert f"would go to the executors of {cluster.url} unencrypted" in printed
    assert printed.endswith("['id']\n")
