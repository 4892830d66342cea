"""A table's files are read in the order of their commits, whenever they were written."""

import pyarrow as pa
from msgspec.structs import replace

from headrace.arrow.write import write_rows
from headrace.log.commit import commit
from headrace.operations.writes import write_change


def written(table, value, time):
    [add] = write_rows(table.log.store, pa.table({"id": [1], "v": [value]}), table.snapshot().metadata)
    return replace(add, modification_time=time)


def test_files_that_were_written_before_another_commit_come_after_it_and_keep_their_order(new_table):
    table = new_table("id BIGINT, v STRING")
    slow = [written(table, "third", 20), written(table, "second", 10)]
    table.append(pa.table({"id": [1], "v": ["first"]}))
    commit(table.log, write_change(table.snapshot(), slow))
    with table.source().start() as source:
        assert source.poll()["v"].to_pylist() == ["first", "second", "third"]


def test_one_batch_of_another_engines_commits_gives_a_key_the_row_of_the_last(spark, lake, tmp_path):
    table, latest = (lake.create_table(name, "id BIGINT, v STRING") for name in ("t", "latest"))
    table.commit([written(table, "first", 2000)])
    table.commit([written(table, "second", 1000)])
    rows = table.read_stream(spark, since_version=0)
    latest.write_stream(
        rows, tmp_path / "checkpoint", once=True, write_mode="upsert", keys="id"
    ).awaitTermination()
    assert [row.v for row in latest.read(spark).collect()] == ["second"]
