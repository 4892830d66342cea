import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psycopg
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

import headrace
from headrace import metrics
from headrace.catalog.sql_log import SqlLog
from headrace.catalog.urls import parse_catalog_url
from headrace.errors import SparkError
from headrace.monitor.lake import Lake
from headrace.storage.credentials import use_options
from headrace.web.app import dashboard_app
from tests.support.hanging import HangingRelay
from tests.support.ports import free_ports
from tests.support.watched import batch, files, lake_at, paths_of, running


@pytest.fixture
def web(catalog_url, tmp_path):
    with closing(Lake(parse_catalog_url(catalog_url), str(tmp_path / "lake/checkpoints"))) as lake:
        yield TestClient(dashboard_app(lake))


def api(web, path, status=200, **parameters):
    answer = web.get(f"/api/{path}", params=parameters)
    assert answer.status_code == status, answer.text
    return answer.json()


def scraped(web):
    families = text_string_to_metric_families(web.get("/metrics").text)
    samples = [
        (s.name, *(s.labels[name] for name in sorted(s.labels)), s.value) for f in families for s in f.samples
    ]
    found = {sample[:-1]: sample[-1] for sample in samples}
    assert len(found) == len(samples), "Prometheus refuses a series that comes twice"
    return found


def test_time_travel_shows_what_a_commit_changed_and_what_committed_with_it(catalog, web):
    orders, stock = (catalog.create_table(name, "id BIGINT") for name in ("orders", "stock"))
    stock.append(pa.table({"id": [0]}))
    with catalog.transaction() as transaction:
        transaction.append("orders", pa.table({"id": [1, 2]}))
        transaction.append("stock", pa.table({"id": [3]}))
    orders.overwrite(pa.table({"id": [9], "note": ["x"]}), schema_evolution=True)

    first, second = (api(web, "history", name="orders", version=number) for number in (1, 2))
    assert first["commit"]["together"] == [{"table": "stock", "version": 2, "known": True}]
    assert ([c["name"] for c in first["columns"]], first["totals"]["rows"]) == (["id"], 2)
    assert second["commit"]["together"] == []
    assert second["commit"]["removed"]["files"][0]["path"] == first["commit"]["added"]["files"][0]["path"]
    assert {"what": "column", "name": "note", "before": None, "after": "STRING"} in second["commit"][
        "redefined"
    ]
    assert [file["rows"] for file in api(web, "history", name="orders", version=1)["files"]["files"]] == [2]
    assert [
        api(web, "history", name="stock", version=2, where=w)["files"]["count"] for w in ("", "id = 3")
    ] == [2, 1]


@pytest.mark.parametrize("name", ["t", "path"])
def test_commits_and_files_come_in_pages(tmp_path, name):
    with headrace.connect(f"sqlite:///{tmp_path}/catalog.db") as catalog:
        key = name if name == "t" else str(tmp_path / name)
        table = (catalog if name == "t" else headrace).create_table(key, "id INT")
        for number in range(30):
            table.commit(files(1, prefix=f"{number}-"), operation="OPTIMIZE" if number == 3 else "WRITE")
    web = TestClient(dashboard_app(lake_at(tmp_path, tmp_path / "path")))
    pages = [api(web, "history", name=key, **at)["commits"] for at in ({}, {"version": 5})]
    assert [commit["version"] for page in pages for commit in page] == [*range(30, 5, -1), *range(13, -1, -1)]
    listed = [
        file
        for offset in (0, 25, 50)
        for file in api(web, "history", name=key, version=30, offset=offset)["files"]["files"]
    ]
    assert sorted(file["path"] for file in listed) == sorted(f"{number}-0.parquet" for number in range(30))
    table.vacuum()
    tasks = api(web, "table", name=key)["maintenance"]
    assert [(task["operation"], task["version"]) for task in tasks] == [("VACUUM", None), ("OPTIMIZE", 4)]


def test_another_engines_table_shows_its_history_wherever_a_commit_keeps_its_information(tmp_path):
    write_deltalake(tmp_path / "t", pa.table({"id": [1, 2]}))
    DeltaTable(tmp_path / "t").delete("id = 1")
    second = tmp_path / "t/_delta_log" / headrace.commit_file_name(1)
    second.write_text(
        "\n".join(sorted(second.read_text().splitlines(), key=lambda line: "commitInfo" in line))
    )
    web, name = TestClient(dashboard_app(lake_at(tmp_path, tmp_path / "t"))), tmp_path / "t"
    assert [commit["operation"] for commit in api(web, "history", name=name)["commits"]] == [
        "DELETE",
        "WRITE",
    ]
    assert api(web, "table", name=name)["verdict"] == "healthy"


def test_a_server_sees_runs_and_tables_on_s3(s3, tmp_path):
    root = s3.url()
    use_options(root, s3.options)
    headrace.create_table(f"{root}/t", "id INT").commit(files(2))
    sink = f"CREATE SINK t WITH (location = '{root}/t') AS SELECT 1 id"
    with running(tmp_path / "lake", sink, checkpoints=f"{root}/checkpoints"):
        pass
    web = TestClient(
        dashboard_app(Lake(parse_catalog_url(f"sqlite:///{tmp_path}/none.db"), f"{root}/checkpoints"))
    )
    assert [run["state"] for run in api(web, "pipelines")["pipelines"]] == ["finished"]
    assert [(t["name"], t["sizes"]["files"]) for t in api(web, "tables")["tables"]] == [(f"{root}/t", 2)]
    assert [commit["version"] for commit in api(web, "history", name=f"{root}/t")["commits"]] == [1, 0]


@pytest.mark.parametrize("engine", ["sqlite"])
def test_wrong_requests_get_an_explanation_and_none_can_write(catalog, web, tmp_path):
    catalog.create_table("orders", "id BIGINT")
    headrace.create_table(tmp_path / "unlisted", "id BIGINT")
    for path, status, said, parameters in [
        ("table", 404, "did you mean orders?", {"name": "order"}),
        ("table", 404, "not among the tables shown", {"name": tmp_path / "unlisted"}),
        ("table", 400, "name: Field required", {}),
        ("history", 404, "has no version 7", {"name": "orders", "version": 7}),
        ("history", 400, "version: ", {"name": "orders", "version": 10**30}),
        ("pipeline", 404, "no pipeline", {"id": "nope"}),
    ]:
        assert said in api(web, path, status, **parameters)["error"]["message"]
    assert "di" in api(web, "history", name="orders", where="di = 1")["files"]["error"]
    for method in ("POST", "PUT", "DELETE", "PATCH"):
        assert web.request(method, "/api/table?name=orders").status_code == 405
    assert web.delete("/v1/namespaces/default/tables/orders").is_client_error
    assert catalog.table_names() == ["orders"]


def test_a_server_creates_no_catalog_and_finds_one_that_comes_later(web, catalog_url, tmp_path):
    assert api(web, "tables")["tables"] == api(web, "pipelines")["pipelines"] == []
    assert web.get("/v1/config").status_code == 503
    assert list(tmp_path.iterdir()) == []
    with headrace.connect(catalog_url, tmp_path / "tables") as catalog:
        catalog.create_table("late", "id INT")
    assert [table["name"] for table in api(web, "tables")["tables"]] == ["late"]
    assert web.get("/v1/namespaces/default/tables").json()["identifiers"][0]["name"] == "late"


@pytest.mark.parametrize("engine", ["duckdb"])
def test_a_duckdb_catalog_is_free_between_requests(web, catalog_url, tmp_path):
    headrace.connect(catalog_url).close()
    api(web, "tables")
    program = "import duckdb, sys; duckdb.connect(sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, tmp_path / "catalog.db"], check=True)


@pytest.mark.parametrize("engine", ["sqlite"])
def test_metrics_join_the_tables_with_what_pipelines_published(catalog, web, tmp_path):
    name = re.sub(r"\W", "_", tmp_path.name)
    catalog.create_table(name, "id INT").commit(files(3))
    catalog.mirrors.sync()
    with (
        suppress(SparkError),
        running(tmp_path / "lake", f"CREATE SINK {name} AS SELECT 1 id", 'a "b"\n') as run,
    ):
        run.batch(batch(name, 5, 0.2))
        run.batch(batch(name, 7, 3))
        metrics.LAG_SECONDS.set(4, sink=name)
        run.publish()
        live = scraped(web)
        raise SparkError("lost an executor")
    ended, pipeline = scraped(web), 'a "b"\n'
    assert live["headrace_rows_written_total", pipeline, name] == 12
    assert live["headrace_commits_total", pipeline, name] == 1
    assert [live["headrace_batch_seconds_bucket", le, pipeline, name] for le in ("0.1", "0.25", "+Inf")] == [
        0,
        1,
        2,
    ]
    assert live["headrace_batch_seconds_sum", pipeline, name] == 3.2
    assert (live["headrace_table_files", name], live["headrace_mirror_lag_versions", "delta", name]) == (3, 0)
    assert [each["headrace_pipeline_up", pipeline] for each in (live, ended)] == [1, 0]
    assert [each.get(("headrace_lag_seconds", pipeline, name)) for each in (live, ended)] == [4, None]
    assert ended["headrace_errors_total", "SparkError", pipeline] >= 1


def test_without_its_catalog_a_server_says_so_keeps_its_password_and_still_shows_pipelines(tmp_path):
    url = parse_catalog_url(f"postgresql://me:planted@127.0.0.1:{free_ports(1)[0]}/lake")
    web = TestClient(dashboard_app(Lake(url, str(tmp_path / "lake/checkpoints"))))
    with running(tmp_path / "lake"):
        pass
    answers = [web.get(path) for path in ("/healthz", "/api/tables", "/api/pipelines", "/metrics")]
    assert [answer.status_code for answer in answers] == [503, 503, 200, 200]
    assert "planted" not in "".join(answer.text for answer in answers)
    assert "headrace_catalog_up 0.0" in answers[-1].text


@pytest.mark.parametrize("engine", ["sqlite"])
def test_a_secret_that_someone_put_in_a_property_is_not_shown(catalog, web):
    table = catalog.create_table("t", "id INT", properties={"fs.s3a.secret.key": "planted", "owner": "sales"})
    table.set_properties({"db.password": "planted"})
    shown = [api(web, path, name="t", version=1) for path in ("table", "history")]
    assert "planted" not in repr(shown)
    assert shown[0]["properties"]["owner"] == "sales"


def test_the_manual_lists_every_metric():
    manual = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    assert [name for name in metrics.DECLARED if f"`{name.removeprefix('headrace_')}`" not in manual] == []


def partners(web, name, version):
    return [
        (each["table"], each["version"])
        for each in api(web, "history", name=name, version=version)["commit"]["together"]
    ]


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
@pytest.mark.parametrize("with_ids", [True, False])
def test_a_commits_partners_are_followed_through_renames(catalog, web, monkeypatch, with_ids):
    if not with_ids:
        encode = SqlLog.record

        def as_first_released(log, connection, head, commit):
            commit.info.pop("headraceTransactionIds", None)
            return encode(log, connection, head, commit)

        monkeypatch.setattr(SqlLog, "record", as_first_released)
    for name in "ab":
        catalog.create_table(name, "id BIGINT")
    with catalog.transaction() as transaction:
        for name in "ab":
            transaction.append(name, pa.table({"id": [1]}))
    catalog.rename_table("a", "renamed")
    catalog.create_table("a", "id BIGINT").append(pa.table({"id": [9]}))
    assert (partners(web, "renamed", 1), partners(web, "b", 1)) == ([("b", 1)], [("renamed", 1)])
    catalog.drop_table("renamed")
    assert not any(each["known"] for each in api(web, "history", name="b", version=1)["commit"]["together"])


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
def test_a_lake_that_is_deleted_and_made_anew_shows_its_new_tables(
    web, catalog_url, engine, tmp_path, request
):
    def delete_lake():
        if engine == "postgres":
            with psycopg.connect(request.getfixturevalue("postgres").libpq_url()) as connection:
                connection.execute(f"DROP SCHEMA {catalog_url.rpartition('=')[2]} CASCADE")
        shutil.rmtree(tmp_path)
        tmp_path.mkdir()

    def shown():
        return [(table["name"], table["version"]) for table in api(web, "tables")["tables"]]

    for name, looks_between in (("old", False), ("new", True), ("newest", False)):
        with headrace.connect(catalog_url, tmp_path / "tables") as catalog:
            table = catalog.create_table(name, "id BIGINT")
            assert shown() == [(name, 0)]
            table.append(pa.table({"id": [1]}))
        assert shown() == [(name, 1)]
        delete_lake()
        assert not looks_between or shown() == []


@pytest.mark.parametrize("engine", ["sqlite"])
def test_a_key_column_is_no_secret_and_a_secrets_change_shows_as_a_change(catalog, web):
    before = {"primary_key": "id", "api_key": "planted-1", "source": "postgresql://me:planted-2@db/shop"}
    table = catalog.create_table("t", "id INT", properties=before)
    table.set_properties({"primary_key": "id, day", "api_key": "planted-3"})
    shown = api(web, "history", name="t")
    assert {each["name"]: (each["before"], each["after"]) for each in shown["commit"]["redefined"]} == {
        "primary_key": ("id", "id, day"),
        "api_key": ("***", "*** (changed)"),
    }
    assert "planted" not in repr(
        [shown, api(web, "history", name="t", version=0), api(web, "table", name="t")]
    )


def test_of_the_properties_that_another_engines_commit_lists_only_the_secret_is_masked(tmp_path):
    write_deltalake(tmp_path / "t", pa.table({"id": [1]}))
    changed = {"primary_key": "id", "password": "planted"}
    DeltaTable(tmp_path / "t").alter.set_table_properties(changed, raise_if_not_exists=False)
    shown = api(TestClient(dashboard_app(lake_at(tmp_path, tmp_path / "t"))), "history", name=tmp_path / "t")
    assert json.loads(shown["commit"]["parameters"]["properties"]) == {"primary_key": "id", "password": "***"}


@pytest.mark.parametrize("engine", ["sqlite"])
def test_paths_are_shown_as_storage_spells_them(catalog, web):
    table = catalog.create_table("t", "id BIGINT, p STRING", partition_by="p")
    table.append(pa.table({"id": [1], "p": ["a b:c"]}))
    shown = api(web, "history", name="t")
    for file in (*shown["files"]["files"], *shown["commit"]["added"]["files"]):
        assert Path(table.location, file["path"]).is_file()


@pytest.mark.parametrize("engine", ["sqlite"])
def test_a_server_reports_a_lost_file_in_its_metrics_and_notices_its_return(catalog, web):
    table = catalog.create_table("t", "id BIGINT")
    table.append(pa.table({"id": [1]}))
    [path], health = paths_of(table), [scraped(web)["headrace_table_health", "t"]]
    content = path.read_bytes()
    for written in (b"", content):
        path.write_bytes(written)
        health.append(scraped(web)["headrace_table_health", "t"])
    assert health == [0, 2, 0]


def test_a_hung_catalog_fails_the_health_check_and_holds_up_no_scrape(postgres, tmp_path):
    with HangingRelay(postgres.port) as relay, ThreadPoolExecutor(1) as pool:
        url = postgres.catalog_url(port=relay.port)
        headrace.connect(url).close()
        web = TestClient(dashboard_app(Lake(parse_catalog_url(url), str(tmp_path / "checkpoints"))))
        assert web.get("/healthz").status_code == 200
        relay.open.clear()
        try:
            answers = pool.submit(lambda: (web.get("/healthz").status_code, scraped(web))).result(30)
        finally:
            relay.open.set()
    assert answers == (503, {("headrace_catalog_up",): 0})
