"""PostgreSQL behind a pooler, after a failover, and beside a writer that is paused."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import headrace
from headrace.catalog import database
from headrace.failpoints import armed
from headrace.log import commit as commit_loop
from tests.support import pgbouncer
from tests.support.logs import add, delta_rs_ids, ids, paths, start_script
from tests.support.proxy import FlakyProxy


@pytest.fixture
def pooler(postgres):
    if reason := pgbouncer.why_unavailable():
        pytest.skip(reason)
    with pgbouncer.PgBouncer(postgres) as running:
        yield running


def test_two_catalogs_that_share_a_session_of_pgbouncer_keep_their_own_tables(pooler, tmp_path):
    with (
        headrace.connect(pooler.catalog_url(), tmp_path / "one") as one,
        headrace.connect(pooler.catalog_url(), tmp_path / "other") as other,
        ThreadPoolExecutor(2) as pool,
    ):
        tables = [catalog.create_table("t", "id BIGINT", exist_ok=False) for catalog in (one, other)]
        list(pool.map(lambda number: tables[number % 2].append(ids(number)), range(10)))
        one.create_table("many", "id BIGINT").commit([add(f"f{n}", n) for n in range(500)])
        assert paths(one.table("many").snapshot(), "id = 7") == ["f7"]
        assert (one.table_names(), other.table_names()) == (["many", "t"], ["t"])
    assert delta_rs_ids(tmp_path / "one/t") == [0, 2, 4, 6, 8]
    assert delta_rs_ids(tmp_path / "other/t") == [1, 3, 5, 7, 9]


def test_pgbouncers_other_clients_get_no_setting_of_ours_and_we_get_none_of_theirs(
    pooler, postgres, tmp_path
):
    settings = "SELECT name, setting FROM pg_settings WHERE source = 'session' AND name <> 'application_name'"
    with psycopg.connect(postgres.libpq_url(pooler.port), autocommit=True) as neighbour:
        neighbour.execute("SET standard_conforming_strings = off; SET lock_timeout = 1")
        neighbour.execute("SET default_transaction_isolation = serializable")
        before = neighbour.execute(settings).fetchall()
        with headrace.connect(pooler.catalog_url(), tmp_path) as catalog:
            table = catalog.create_table("t", "id BIGINT", properties={"note": "a\\b'c"})
            table.append(ids(1))
            assert catalog.table("t").snapshot().metadata.configuration["note"] == "a\\b'c"
            with table.log.database.transaction() as connection:
                assert connection.rows("SHOW transaction_isolation") == [("read committed",)]
        assert neighbour.execute(settings).fetchall() == before
    assert delta_rs_ids(table.location) == [1]


@pytest.mark.parametrize("opened_on", ["primary", "standby"])
def test_a_commit_that_meets_a_standby_connects_anew_until_it_finds_the_primary(
    postgres, opened_on, tmp_path, monkeypatch
):
    monkeypatch.setattr(commit_loop, "PATIENCE", 10.0)
    with FlakyProxy(postgres) as address:
        with headrace.connect(address.url, tmp_path) as catalog:
            catalog.create_table("t", "id BIGINT").append(ids(1))
        with postgres.standby() as standby:
            # The standby lags: it has neither this commit nor its mirror's progress.
            with headrace.connect(address.url, tmp_path) as catalog:
                catalog.table("t").append(ids(2))
            address.server_port = standby.port if opened_on == "standby" else postgres.port
            with headrace.connect(f"{address.url}&connect_timeout=2", tmp_path) as catalog:
                table = catalog.table("t")
                if opened_on == "primary":
                    table.commit([])
                address.server_port = standby.port
                address.drop_connections()
                ports = iter([standby.port] * 3)

                def fail_over(point):
                    address.server_port = next(ports, postgres.port)

                with armed("commit.begin", fail_over):
                    assert table.commit([headrace.Txn(app_id="job", version=1)]).version == 3
    assert delta_rs_ids(table.location) == [1, 2]


def test_a_setting_that_the_server_does_not_know_is_no_outage(postgres):
    with pytest.raises(headrace.CatalogError, match="unrecognized configuration parameter"):
        headrace.connect(f"{postgres.catalog_url()}&options=-cmistyped%3D1")


def test_the_lock_of_a_silent_writer_lapses_before_other_commits_give_up(postgres, tmp_path):
    with headrace.connect(postgres.catalog_url(), tmp_path) as catalog:
        sql = "SELECT setting FROM pg_settings WHERE name = 'idle_in_transaction_session_timeout'"
        with catalog.create_table("t", "id BIGINT").log.database.transaction() as connection:
            [(millis,)] = connection.rows(sql)
    assert 0 < int(millis) / 1000 < database.LOCK_WAIT + commit_loop.PATIENCE


def test_others_get_past_a_writer_that_is_paused_in_its_commit_and_it_lands_once_it_wakes(postgres, tmp_path):
    script = """
        import os, signal, sys, pyarrow as pa, headrace
        from headrace.catalog import postgres
        from headrace.failpoints import armed

        pauses = iter([True])

        def pause(point):
            if next(pauses, False):
                print("locked", flush=True)
                os.kill(os.getpid(), signal.SIGSTOP)

        with headrace.connect(sys.argv[1]) as catalog, armed("catalog.recorded", pause):
            postgres.IDLE_LIMIT = 1.0
            print(catalog.table("t").append(pa.table({"id": [1]})).version)
    """
    url = postgres.catalog_url()
    with headrace.connect(url, tmp_path) as catalog:
        table = catalog.create_table("t", "id BIGINT")
        with start_script(script, url) as paused:
            try:
                assert paused.stdout.readline() == "locked\n"
                assert table.append(ids(2)).version == 1
            finally:
                paused.send_signal(signal.SIGCONT)
            assert paused.communicate()[0] == "2\n"
    assert delta_rs_ids(table.location) == [1, 2]
