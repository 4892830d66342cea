"""What a reader of the mirror's snapshots, one after another, takes to have been inserted and deleted."""

import pyarrow as pa
import pytest
from deltalake import DeltaTable
from pyiceberg.manifest import ManifestEntryStatus

import headrace
from headrace.log.address import PathAddress
from tests.support.logs import add, foreign_append, ids
from tests.support.mirrors import iceberg_rows, mirrored, pyiceberg_rows


@pytest.fixture
def unwatched(tmp_path):
    """Make a path table whose mirror moves only when the test says so."""

    def create(columns="id BIGINT", **options):
        headrace.create_table(tmp_path, columns, **options).close()
        return headrace.Table(PathAddress(tmp_path).open())

    return create


def changelog(table):
    """Return each snapshot's operation, and the rows in the files that it adds and deletes."""
    mirror, changes = mirrored(table), []
    for snapshot in mirror.snapshots()[1:]:
        entries = [e for m in snapshot.manifests(mirror.io) for e in m.fetch_manifest_entry(mirror.io, False)]
        own = [entry for entry in entries if entry.snapshot_id == snapshot.snapshot_id]
        rows = (
            sum(entry.data_file.record_count for entry in own if entry.status == status)
            for status in (ManifestEntryStatus.ADDED, ManifestEntryStatus.DELETED)
        )
        changes.append((snapshot.summary.operation.value, *rows))
    return changes


def test_a_widening_inserts_no_row_again_and_the_old_files_still_prune(unwatched):
    table = unwatched("id INT, x FLOAT, p INT", partition_by="p")
    table.append(pa.table({"id": [-1, 2], "x": pa.array([0.5, 1.5], pa.float32()), "p": [7, 7]}))
    mirrored(table)
    wide = {"id": 2**40, "x": 9.1, "p": 2**40}
    table.append(pa.Table.from_pylist([wide]), schema_evolution=True)
    assert changelog(table) == [("append", 2, 0), ("append", 1, 0)]
    for where in ("id < 0", "x < 1.0", "p = 7 AND id < 0"):
        assert iceberg_rows(table, where) == [{"id": -1, "x": 0.5, "p": 7}]
        assert len(list(mirrored(table).scan(where).plan_files())) == 1


def test_a_mirror_whose_commits_have_expired_inserts_no_row_again(unwatched):
    table = unwatched(properties={"delta.logRetentionDuration": "interval 0 days"})
    table.append(ids(1, 2))
    mirrored(table)
    foreign_append(table.location, 3, 4, 5)
    DeltaTable(table.location).create_checkpoint()
    DeltaTable(table.location).cleanup_metadata()
    assert changelog(headrace.open_table(table.location)) == [("append", 2, 0), ("append", 3, 0)]


def test_appends_stay_appends_before_a_change_of_columns_and_keep_their_schema(unwatched):
    table = unwatched()
    table.append(ids(1))
    table.overwrite(ids(2))
    table.append(ids(3, 4))
    table.append(pa.table({"id": [5], "more": ["x"]}), schema_evolution=True)
    assert changelog(table) == [("append", 1, 0), ("overwrite", 1, 1), ("append", 2, 0), ("append", 1, 0)]
    mirror = mirrored(table)
    assert pyiceberg_rows(mirror, snapshot_id=mirror.snapshots()[2].snapshot_id) == [{"id": 2}]


def test_appends_stay_appends_among_many_compactions(unwatched):
    table = unwatched()
    for number in range(10):
        table.commit([add(f"small{number}")])
        table.commit(
            [add(f"small{number}").removed(data_change=False), add(f"big{number}", data_change=False)]
        )
    assert changelog(table) == [("append", 1, 0), ("replace", 1, 1)] * 10
