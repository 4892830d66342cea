import pytest
from pyspark import SparkConf

import headrace
from tests.support.ports import free_ports


@pytest.mark.usefixtures("no_cloud_environment")
@pytest.mark.parametrize("login", [{"catalog_token": "s3cret"}, {"catalog_credential": "id:s3cret"}])
def test_a_catalogs_login_is_not_sent_to_executors_in_the_clear(spark, monkeypatch, login):
    plain = SparkConf().set("spark.headrace.plainTraffic", "true")
    monkeypatch.setattr(spark.sparkContext, "master", "spark://127.0.0.1:7077")
    monkeypatch.setattr(spark.sparkContext, "getConf", lambda: plain)
    [port] = free_ports(1)
    place = {"catalog_type": "rest", "catalog_uri": f"http://127.0.0.1:{port}"}
    with pytest.raises(headrace.UsageError, match=r"the login to the catalog .* unencrypted"):
        headrace.iceberg_table(spark, "t", **place, **login).latest_version()
