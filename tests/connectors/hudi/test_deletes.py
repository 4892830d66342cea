from datetime import timedelta

import pytest

from headrace.connectors.hudi import deletes
from headrace.protocol.schema import Field
from headrace.storage.locations import open_store

pytestmark = pytest.mark.core


def test_remembered_deletes_are_folded_expired_and_swept(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(deletes, "_SMALL_FILES", 2)

    def memory(files):
        return deletes.Deletes(open_store(tmp_path), files, [Field("id", "long"), Field("n", "long")])

    def add(files, id_, day):
        monkeypatch.setattr(deletes, "now_millis", lambda: day * 86_400_000)
        return memory(files).add(
            spark.range(id_, id_ + 1, 1, 1).selectExpr("id", "id AS n"), timedelta(days=7)
        )

    def ids(files):
        return sorted(row.id for row in memory(files).rows(spark).collect())

    two = add(add((), 1, day=0), 2, day=3)
    add(two, 99, day=3)  # Its commit never happens.
    folded = add(two, 3, day=6)
    assert (len(folded), ids(folded), ids(two)) == (1, [1, 2, 3], [1, 2])
    later = add(add(folded, 4, day=8), 5, day=8)
    assert ids(later) == [2, 3, 4, 5]
    deletes.sweep(open_store(tmp_path), later)
    assert [file.name for file in tmp_path.rglob("*.parquet")] == [later[0].name]
