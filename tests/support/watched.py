"""Runs and tables for the monitor to look at, made without Spark."""

import threading
from contextlib import contextmanager
from unittest import mock

import headrace
from headrace.catalog.urls import parse_catalog_url
from headrace.connectors.batch_report import BatchReport
from headrace.monitor.lake import Lake
from headrace.monitor.publisher import Publisher
from headrace.monitor.runs import read_runs
from headrace.pipeline.pipeline import Pipeline
from headrace.storage.locations import open_store

SHOP = """
CREATE SOURCE raw (id BIGINT, region STRING) WITH (type = 'json', location = 'landing/', on_bad_record = 'dead_letter');
CREATE VIEW paid AS SELECT * FROM raw;
CREATE SINK orders AS SELECT * FROM paid;
CREATE SINK revenue WITH (write_mode = 'upsert', keys = 'region') AS SELECT region, count(*) n FROM orders GROUP BY 1;
"""


def lake_at(home, *paths):
    return Lake(
        parse_catalog_url(f"sqlite:///{home}/catalog.db"), str(home / "checkpoints"), list(map(str, paths))
    )


def runs_in(home):
    return read_runs(open_store(home / "checkpoints"))


@contextmanager
def running(home, sql=SHOP, name="shop", *, start=True, stop=None, checkpoints=None):
    """Give the publisher of a run, to be told what a runner would tell it."""
    file = home.parent / "shop.sql"
    file.write_text(sql)
    pipeline = Pipeline.load(file, {})
    publisher = Publisher(name, pipeline, open_store(checkpoints or home / "checkpoints"), mock.Mock())
    with publisher.publishing(stop or threading.Event()):
        if start:
            publisher.started([sink.name for sink in pipeline.graph.sinks])
        yield publisher


def batch(sink, rows, seconds=0.25, *, replayed=False):
    return BatchReport(sink, 0, 1, rows, files=1, bytes=rows * 10, seconds=seconds, replayed=replayed)


def files(count, size=1000, prefix="f", **partition):
    stats = '{"numRecords": 10}'
    return [
        headrace.AddFile(path=f"{prefix}{n}.parquet", size=size, stats=stats, partition_values=partition)
        for n in range(count)
    ]
