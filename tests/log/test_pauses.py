"""A writer that sleeps past its lease, and a clock that is put back."""

import os
from pathlib import Path

import pytest

import headrace
from headrace.failpoints import armed
from headrace.log import leases
from tests.support.logs import delta_rs_ids, ids, log_file
from tests.support.tables import data_files


def sleep_past_the_lease(monkeypatch):
    later = leases.now_millis() + leases.TERM
    monkeypatch.setattr(leases, "now_millis", lambda: later)


def test_a_batch_whose_files_went_while_its_writer_slept_past_its_lease_is_written_again(
    spark, lake, tmp_path, monkeypatch
):
    source, table = (lake.create_table(name, "id BIGINT") for name in ("source", "t"))
    source.append(ids(1, 2))
    pauses = iter([True])

    def vacuumed_meanwhile(point):
        if next(pauses, False):
            sleep_past_the_lease(monkeypatch)
            for file in Path(table.location).rglob("*.parquet"):
                file.unlink()

    with armed("write.files_written", vacuumed_meanwhile):
        table.write_stream(source.read_stream(spark), tmp_path / "checkpoint", once=True).awaitTermination()
    lake.mirrors.sync()
    assert (delta_rs_ids(table.location), len(data_files(table))) == ([1, 2], 1)


def test_a_write_that_fails_in_spark_after_a_lapse_is_tried_again_once(spark, lake, monkeypatch):
    table, tries = lake.create_table("t", "id BIGINT"), []

    def fail(point):
        tries.append(sleep_past_the_lease(monkeypatch))
        spark._jvm.java.io.FileInputStream(f"{table.location}/vacuumed.parquet")

    with armed("write.files_written", fail), pytest.raises(Exception, match="vacuumed"):
        table.append(spark.range(1))
    assert len(tries) == 2


def test_a_path_tables_commits_are_timed_in_order_after_the_clock_is_put_back(tmp_path):
    with headrace.create_table(tmp_path / "t", "id BIGINT") as table:
        table.append(ids(1))
        file = log_file(table.location, 1)
        os.utime(file, (file.stat().st_mtime + 10 * 86_400,) * 2)
        for number in (2, 3):
            table.append(ids(number))
    times = [commit.millis for commit in headrace.open_table(tmp_path / "t").log.commits(0, 3)]
    assert times[1] < times[2] < times[3]
