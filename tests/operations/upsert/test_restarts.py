"""What is a restart of a log's numbering, and what only looks like one. The events are as a table keeps them."""

import pytest

from headrace.errors import BadRecordError
from headrace.units import now_millis

COLUMNS = "id INT, v STRING, _seq DECIMAL(38,0), _ts TIMESTAMP"


def binlog(file, position):
    return file * 10**22 + position * 10**10 + 10**9


@pytest.fixture
def frame(spark):
    def of(*events):
        """Each is a key, a value, a sequence and a second."""
        rows = ", ".join(
            f"({id_}, '{v}', '{seq}', {second or 'bigint(NULL)'})" for id_, v, seq, second in events
        )
        return spark.sql(
            "SELECT id, v, CAST(seq AS DECIMAL(38,0)) AS _seq, timestamp_seconds(second) AS _ts, 'u' AS _op "
            f"FROM VALUES {rows} AS t(id, v, seq, second)"
        )

    return of


@pytest.fixture
def table(lake):
    return lake.create_table("t", COLUMNS)


def held(spark, table):
    return sorted((row.id, row.v) for row in table.read(spark).collect())


def test_an_event_of_a_lesser_shard_that_is_sent_again_is_no_restart(spark, table, frame):
    table.upsert(frame((1, "east", 9000, 1)), keys="id")
    table.upsert(frame((2, "old", 10, 2), (2, "new", 20, 3)), keys="id")
    table.upsert(frame((2, "old", 10, 2)), keys="id")
    assert held(spark, table) == [(1, "east"), (2, "new")]
    # Had they been the first events after a failover, a change of an older row would still show that.
    table.upsert(frame((1, "restored", 30, 3)), keys="id")
    assert held(spark, table) == [(1, "restored"), (2, "new")]


def test_rows_of_the_first_release_outlast_events_that_are_sent_again_but_not_a_restore(spark, table, frame):
    table.append(frame((1, "third", 30, 3)).drop("_op"))
    table.upsert(frame((1, "first", 10, 1), (1, "second", 20, 2)), keys="id")
    assert held(spark, table) == [(1, "third")]
    table.upsert(frame((1, "restored", 5, now_millis() // 1000 + 60)), keys="id")
    assert held(spark, table) == [(1, "restored")]


def test_a_failover_is_seen_although_the_new_binlog_passes_the_old_one_within_the_batch(spark, table, frame):
    events = (1, "before", binlog(3, 50), 1), (1, "after", binlog(2, 70), 60), (2, "later", binlog(4, 9), 900)
    table.upsert(frame(*events), keys="id")
    assert held(spark, table) == [(1, "after"), (2, "later")]


def test_without_times_a_change_behind_its_row_is_refused_unless_it_was_sent_again(spark, table, frame):
    old, new = (1, "old", binlog(2, 90), None), (1, "new", binlog(3, 10), None)
    table.upsert(frame(old, new, old, new, (2, "other shard", binlog(1, 5), None)), keys="id")
    table.upsert(frame(old, new), keys="id")
    for position in (binlog(1, 20), binlog(3, 9)):
        with pytest.raises(BadRecordError, match="Declare _ts TIMESTAMP"):
            table.upsert(frame(new, (1, "after failover", position, None)), keys="id")
    assert held(spark, table) == [(1, "new"), (2, "other shard")]
