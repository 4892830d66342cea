"""Folders that were replaced, cleaned or tampered with, and catalogs that were restored or dropped."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable
from msgspec.structs import replace

import headrace
from headrace.mirror.service import Mirrors
from headrace.protocol.actions import DomainMetadata
from tests.support.logs import add, delta_rs_ids, foreign_append, ids, log_file


def connect(home):
    return headrace.connect(f"sqlite:///{home}/catalog.db")


@pytest.fixture
def source(tmp_path):
    foreign_append(tmp_path / "source", 0)
    return tmp_path / "source"


@pytest.fixture
def homes(tmp_path, source):
    """A catalog that has adopted the source as `t`, and its backup."""
    with connect(tmp_path / "current") as catalog:
        catalog.import_table(source, "t", adopt=True)
    return tmp_path / "current", shutil.copytree(tmp_path / "current", tmp_path / "backup")


@pytest.mark.parametrize("length", [1, 2])
def test_the_mirror_does_not_extend_a_history_that_replaced_its_own(lake, length):
    table = lake.create_table("t", "id BIGINT")
    table.append(ids(1))
    lake.mirrors.close()
    shutil.rmtree(table.location)
    foreign_append(table.location, *range(length))
    table.append(ids(9))
    assert f"is not version {length - 1} of t" in lake.mirrors.sync()[0].last_error
    assert DeltaTable(table.location).version() == length - 1


@pytest.mark.parametrize("since", ["commits", "release", "release and expiry"])
def test_a_restored_catalog_neither_commits_nor_repairs_until_it_imports_again(homes, source, since):
    with connect(homes[0]) as current:
        if since == "commits":
            current.table("t").append(ids(1))
        else:
            current.release("t")
            foreign_append(source, 1)
    if since == "release and expiry":
        DeltaTable(source).create_checkpoint()
        for version in range(3):
            log_file(source, version).unlink()
    with connect(homes[1]) as restored:
        for _ in range(2):
            with pytest.raises(headrace.CorruptTableError, match="old backup or a copy"):
                restored.table("t").append(ids(-1))
        with pytest.raises(headrace.CorruptTableError, match="headrace repair t"):
            restored.mirrors.verify(repair=True)
        restored.drop_table("t", force=True)
        assert restored.import_table(source, "t").state == ("managed" if since == "commits" else "following")
        restored.table("t").append(ids(2))
    assert delta_rs_ids(source) == [0, 1, 2]


def test_of_two_copies_that_fork_the_second_stops_and_cannot_repair_away_the_first(
    homes, source, monkeypatch
):
    monkeypatch.setattr(Mirrors, "notify", lambda self, table_id: None)
    with connect(homes[0]) as first, connect(homes[1]) as second:
        first.table("t").append(ids(1))
        second.table("t").append(ids(2))
        first.mirrors.sync()
        assert "old backup or a copy" in second.mirrors.sync()[0].last_error
        with connect(homes[1]) as another_process:
            for catalog in (second, another_process):
                with pytest.raises(headrace.CorruptTableError, match="old backup or a copy"):
                    catalog.table("t").append(ids(3))
        with pytest.raises(headrace.CorruptTableError, match="old backup or a copy"):
            second.mirrors.verify(repair=True)
    assert delta_rs_ids(source) == [0, 1]


def test_an_edited_or_misplaced_commit_of_our_own_is_still_repaired(lake):
    table = lake.create_table("t", "id BIGINT")
    for name in ("first", "second"):
        table.commit([add(name)])
    lake.mirrors.sync()
    edited = log_file(table.location, 2)
    edited.write_text(edited.read_text().replace("second", "other"))
    shutil.copy(log_file(table.location, 1), log_file(table.location, 3))
    assert [finding.problem for finding in lake.mirrors.verify(repair=True)] == ["foreign", "altered"]


def test_a_forced_drop_publishes_first_and_leaves_the_fence(lake, source, monkeypatch):
    monkeypatch.setattr(Mirrors, "notify", lambda self, table_id: None)
    lake.import_table(source, "t", adopt=True)
    lake.table("t").append(ids(1))
    lake.drop_table("t", force=True)
    assert delta_rs_ids(source) == [0, 1]
    with pytest.raises(Exception, match="headraceManaged"):
        foreign_append(source, 2)


@pytest.mark.parametrize("adopt", [True, False])
def test_a_table_pinned_at_its_own_fence_is_managed_once_it_is_imported_again(lake, source, adopt):
    lake.import_table(source, "t", adopt=True)
    lake.drop_table("t", force=True)
    lake.import_table(source, "t", up_to_version=1)
    with pytest.raises(headrace.UsageError, match="pinned, and still closed"):
        lake.release("t")
    assert lake.import_table(source, "t", adopt=adopt).state == "managed"
    lake.release("t")
    foreign_append(source, 1)


def test_another_catalogs_table_is_not_reported_as_released(lake, homes, source):
    lake.import_table(source, "t")
    with pytest.raises(headrace.UnsupportedFeatureError, match="through that catalog"):
        lake.release("t")


def test_a_copy_of_a_managed_folder_is_managed_by_its_import(lake, source, tmp_path):
    lake.import_table(source, "t", adopt=True)
    assert lake.import_table(shutil.copytree(source, tmp_path / "copy"), "copy").state == "managed"


@pytest.mark.parametrize("changed", ["add", "txn", "domainMetadata"])
def test_a_checkpoint_with_a_wrong_partition_transaction_or_domain_is_altered(lake, changed):
    properties = {"delta.checkpointInterval": "2"}
    table = lake.create_table("t", "id BIGINT, region STRING", partition_by="region", properties=properties)
    protocol = table.snapshot().protocol
    protocol = replace(protocol, writer_features=sorted({*protocol.writer_features, "domainMetadata"}))
    domain = DomainMetadata(domain="app", configuration="{}")
    table.commit([protocol, domain, headrace.Txn(app_id="job", version=5)])
    table.append(pa.table({"id": [1], "region": ["eu"]}))
    lake.mirrors.sync()
    assert lake.mirrors.verify() == []
    file = log_file(table.location, 2, "checkpoint.parquet")
    stored = pq.read_table(file)
    rows = [row for row in stored.to_pylist() if changed == "add" or not row[changed]]
    for row in rows:
        if changed == "add" and row["add"]:
            row["add"]["partitionValues"] = [("region", "us")]
    pq.write_table(pa.Table.from_pylist(rows, stored.schema), file)
    assert [finding.problem for finding in lake.mirrors.verify()] == ["altered"]


@pytest.mark.parametrize("adopted_first", [True, False])
def test_commits_from_before_adoption_may_expire_behind_a_checkpoint(lake, source, adopted_first):
    foreign_append(source, 1, 2)
    lake.import_table(source, "t", adopt=adopted_first)
    lake.mirrors.sync()
    DeltaTable(source).create_checkpoint()
    for version in range(2):
        log_file(source, version).unlink()
    lake.import_table(source, "t", adopt=True)
    lake.table("t").append(ids(3))
    lake.mirrors.sync()
    assert lake.mirrors.verify(repair=True) == []
    lake.release("t")
    assert not log_file(source, 0).exists()
    assert delta_rs_ids(source) == [0, 1, 2, 3]
