"""Keys and passwords reach a cluster's executors with each job. A session that Headrace starts encrypts that
traffic, or refuses to send them. A session that the user made keeps its own settings.
"""

from collections.abc import Mapping

from pyspark.sql import SparkSession

from headrace.errors import UsageError

_AUTHENTICATE = "spark.authenticate"
_ENCRYPT = "spark.network.crypto.enabled"
_TLS = "spark.ssl.rpc.enabled"
_NO_SECRETS = "spark.headrace.plainTraffic"

_SECRET_OPTIONS = (
    "aws_secret_access_key",
    "azure_storage_account_key",
    "azure_storage_sas_token",
    "azure_client_secret",
)


def encryption_settings(conf: Mapping[str, str], *, submitted: bool) -> dict[str, str]:
    """Return what to add to the settings of a session that is about to start.

    Under spark-submit, the cluster manager may have been told its settings already, so they stay as they are.
    """
    master = conf.get("spark.master", "local")
    encrypt, authenticate = conf.get(_ENCRYPT, "").lower(), conf.get(_AUTHENTICATE, "").lower()
    # To turn the encryption off by name is to say that the network is trusted.
    if master.startswith("local") or encrypt == "false" or conf.get(_TLS, "").lower() == "true":
        return {}
    if encrypt == authenticate == "true":
        return {}
    # YARN and Kubernetes hand each application a secret. A standalone cluster must have been given one.
    has_secret = authenticate == "true" or (not authenticate and master.startswith(("yarn", "k8s://")))
    if has_secret and not submitted:
        return {_AUTHENTICATE: "true", _ENCRYPT: "true"}
    return {_NO_SECRETS: "true"}


def check_encrypted(spark: SparkSession, secrets: str) -> None:
    """Refuse a job that would send `secrets`, such as "the password of ...", to executors in the clear."""
    context = spark.sparkContext
    if not str(context.master).startswith("local") and context.getConf().contains(_NO_SECRETS):
        raise UsageError(
            f"{secrets} would go to the executors of {context.master} unencrypted",
            f"Add --conf {_AUTHENTICATE}=true --conf {_ENCRYPT}=true. A standalone cluster also needs "
            f"{_AUTHENTICATE}=true on its master and workers, and the same {_AUTHENTICATE}.secret there and "
            f"here. On a network that you trust, add --conf {_ENCRYPT}=false instead.",
        )


def check_storage_keys(spark: SparkSession, options: Mapping[str, str], location: str) -> None:
    if any(name in options for name in _SECRET_OPTIONS):
        check_encrypted(spark, f"the keys of {location}")
