"""What differs between engines: how they open, lock and fail."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace
from headrace.log import commit as commit_loop
from tests.support.logs import add, ids, paths, run_script
from tests.support.postgres import PASSWORD
from tests.support.proxy import FlakyProxy
from tests.support.readers import delta_rs
from tests.support.tables import data_files

EMBEDDED = pytest.mark.parametrize("engine", ["sqlite", "duckdb"])


@EMBEDDED
def test_a_catalog_in_memory_serves_threads_and_its_mirror_outlives_it(engine, tmp_path):
    with headrace.connect(f"{engine}:///:memory:", tmp_path) as catalog, ThreadPoolExecutor(4) as pool:
        table = catalog.create_table("t", "id BIGINT")
        list(pool.map(table.append, map(ids, range(8))))
    assert len(delta_rs(table.location)) == 8


@EMBEDDED
def test_a_copied_home_writes_to_its_own_tables(engine, tmp_path):
    with headrace.connect(f"{engine}:///{tmp_path}/one/catalog.db") as catalog:
        catalog.create_table("t", "id BIGINT").append(ids(1))
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    with headrace.connect(f"{engine}:///{tmp_path}/two/catalog.db") as catalog:
        catalog.table("t").append(ids(2))
    assert [len(delta_rs(tmp_path / home / "tables/t")) for home in ("one", "two")] == [1, 2]


@EMBEDDED
def test_a_file_that_is_no_database_is_refused_and_left_alone(engine, tmp_path):
    (tmp_path / "notes.db").write_text("my notes\n" * 1000)
    with pytest.raises(headrace.CatalogError, match=r"notes\.db"):
        headrace.connect(f"{engine}:///{tmp_path}/notes.db")
    assert (tmp_path / "notes.db").read_text() == "my notes\n" * 1000


def test_duckdb_tells_a_second_process_that_it_admits_one(tmp_path):
    url = f"duckdb:///{tmp_path}/catalog.db"
    script = """
        import sys, headrace
        try:
            print(headrace.connect(sys.argv[1]).table_names())
        except headrace.CatalogError as error:
            print(error)
    """
    with headrace.connect(url) as catalog:
        catalog.create_table("t", "id BIGINT")
        assert "one process at a time" in run_script(script, url)
    assert run_script(script, url) == "['t']\n"


@pytest.mark.parametrize(
    ("url", "package", "extra"),
    [("duckdb:///:memory:", "duckdb", "duckdb"), ("postgresql://127.0.0.1/x", "psycopg", "postgres")],
)
def test_a_missing_driver_names_its_extra(url, package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"headrace.catalog.{extra}", raising=False)
    with pytest.raises(headrace.CatalogError, match=rf"headrace\[{extra}\]"):
        headrace.connect(url)


def test_a_wrong_password_is_reported_and_not_shown(postgres):
    with pytest.raises(headrace.CatalogError, match="authentication failed") as caught:
        headrace.connect(postgres.catalog_url().replace(PASSWORD, "hunter2"))
    assert "hunter2" not in str(caught.value)


def test_two_schemas_of_one_database_are_two_catalogs(postgres, tmp_path):
    with (
        headrace.connect(postgres.catalog_url("Odd%20%22one%25s"), tmp_path) as one,
        headrace.connect(postgres.catalog_url(), tmp_path) as other,
    ):
        one.create_table("t", "id BIGINT")
        assert (one.table_names(), other.table_names()) == (["t"], [])
        assert other.create_table("t", "id BIGINT").location != one.table("t").location
        assert PASSWORD not in repr(one)


def test_writers_to_different_tables_do_not_wait_for_each_other(postgres, tmp_path):
    with headrace.connect(postgres.catalog_url(), tmp_path) as catalog, ThreadPoolExecutor(1) as pool:
        held, free = (catalog.create_table(name, "id BIGINT") for name in ("held", "free"))

        def while_locked(heads):
            assert pool.submit(free.commit, [add("a")]).result().version == 1
            assert pool.submit(held.latest_version).result() == 0
            return [None]

        held.log.attempt(while_locked)


def test_one_connection_is_enough(postgres, tmp_path):
    with headrace.connect(postgres.catalog_url() + "&pool_size=1", tmp_path) as catalog:
        table = catalog.create_table("t", "id BIGINT")
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(table.overwrite, map(ids, range(8))))
    assert len(delta_rs(table.location)) == 1


def test_an_open_catalog_survives_a_restart_of_its_database(postgres, tmp_path):
    with headrace.connect(postgres.catalog_url(), tmp_path) as catalog:
        table = catalog.create_table("t", "id BIGINT")
        table.append(ids(1))
        postgres.restart()
        assert table.latest_version() == 1
        postgres.restart()
        assert table.commit([headrace.Txn(app_id="a", version=1)]).version == 2
    assert delta_rs(table.location, version=2) == [{"id": 1}]


@pytest.fixture
def proxy(postgres):
    with FlakyProxy(postgres) as running:
        yield running


@pytest.mark.parametrize("fault", [FlakyProxy.lose_next_reply, FlakyProxy.lose_next_commit])
def test_a_connection_lost_at_commit_gives_one_version_and_one_copy(proxy, fault, tmp_path):
    with headrace.connect(proxy.url, tmp_path) as catalog:
        fault(proxy)
        table = catalog.create_table("t", "id BIGINT", exist_ok=False)
        fault(proxy)
        result = table.append(ids(7))
        assert (proxy.lost, result.version, result.skipped, table.latest_version()) == (2, 1, False, 1)
        fault(proxy)
        assert table.commit([add(f"f{n}") for n in range(500)], expected_version=1).version == 2
        assert (proxy.lost, len(paths(table.snapshot()))) == (3, 501)
    assert delta_rs(table.location, version=1) == [{"id": 7}]


def test_a_commit_that_cannot_be_confirmed_says_so_and_keeps_its_files(proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(commit_loop, "PATIENCE", 0.0)
    with headrace.connect(proxy.url, tmp_path) as catalog:
        table = catalog.create_table("t", "id BIGINT")
        transaction = catalog.transaction()
        transaction.append("t", ids(7))
        proxy.lose_next_reply(then_refuse=True)
        with pytest.raises(headrace.CommitUnknownError, match="may or may not have landed"):
            transaction.commit()
        with pytest.raises(headrace.UsageError, match="unknown outcome"):
            transaction.rollback()
        proxy.refusing = False
    assert len(data_files(table)) == 1
    assert delta_rs(table.location) == [{"id": 7}]
