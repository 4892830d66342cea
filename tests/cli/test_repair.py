"""Damage as `status` and `doctor` report it, and their remedies, each followed as it is printed."""

import json
import re
import shlex
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pytest

import headrace
from headrace.storage.credentials import use_options
from tests.support.mirrors import iceberg_rows
from tests.support.postgres import PASSWORD
from tests.support.readers import delta_rs
from tests.support.watched import batch, paths_of, running, spoil_pages

DAMAGES = {
    "deleted": Path.unlink,
    "cut_short": lambda path: path.write_bytes(path.read_bytes()[:100]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "bad_page": spoil_pages,
}


def filled(table, count=3):
    for id_ in range(count):
        table.append(pa.table({"id": [id_]}))
    return table


def file_with(table, id_):
    [path] = table.snapshot().files(f"id = {id_}")["path"].to_pylist()
    return path


def rows_of(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def health(cli, *flags, exits=0):
    shown = cli("status", "--tables", "--check", "--format", "json", *flags, exits=exits)
    return [row["health"] for row in rows_of(shown)], shown.stderr


def commands_in(text):
    return [shlex.split(found)[1:] for found in re.findall(r"(?m)(?:^    |`)(headrace [^`\n]+)", text)]


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_lost_file_is_failing_until_the_printed_remedy_is_followed(cli, tmp_path, damage):
    url, home = f"sqlite:///{tmp_path}/my lake/catalog.db", ("--home", "my lake")
    with headrace.connect(url) as catalog:
        table = filled(catalog.create_table("t", "id BIGINT"))
        lost = file_with(table, 1)
    DAMAGES[damage](Path(table.location, lost))

    verdicts, said = health(cli, *home, exits=1)
    assert (verdicts, lost in said) == (["failing"], True)
    [finding] = [r for r in rows_of(cli("doctor", *home, "--format", "json", exits=1)) if r["result"] != "ok"]
    [remedy] = commands_in(said)
    assert (finding["check"], commands_in(finding["remedy"])) == ("table t", [remedy])

    listed = cli(*remedy, "--dry-run", "--format", "json")
    assert [(row["path"], row["rows"]) for row in rows_of(listed)] == [(lost, 1)]
    assert health(cli, *home, exits=1)[0] == ["failing"]
    assert "Dropped 1 of 3 files, with 1 row, in version 4" in cli(*remedy).stderr
    assert health(cli, *home)[0] == ["healthy"]
    assert "none is missing" in cli(*remedy).stderr
    with headrace.connect(url) as catalog:
        assert delta_rs(table.location) == iceberg_rows(catalog.table("t")) == [{"id": 0}, {"id": 2}]
        assert catalog.table("t").latest_version() == 4


def test_a_file_that_is_put_back_heals_its_table(cli, lake):
    path = paths_of(filled(lake.create_table("t", "id BIGINT")))[0]
    path.rename("backup")
    assert health(cli, exits=1)[0] == ["failing"]
    Path("backup").rename(path)
    assert health(cli)[0] == ["healthy"]


@pytest.mark.parametrize("given_by", ["flag", "environment"])
def test_on_postgresql_and_s3_the_remedy_reaches_the_catalog_and_shows_no_password(
    cli, postgres, s3, monkeypatch, given_by
):
    url, root = postgres.catalog_url(), s3.url()
    use_options(root, s3.options)
    with headrace.connect(url, root) as catalog:
        table = filled(catalog.create_table("t", "id BIGINT"))
        table.log.store.delete(file_with(table, 0))
    flags = ["--catalog", url] if given_by == "flag" else []
    if not flags:
        monkeypatch.setenv("HEADRACE_CATALOG", url)
    verdicts, said = health(cli, *flags, exits=1)
    assert (verdicts, PASSWORD in said, "PGPASSWORD" in said) == (["failing"], False, bool(flags))
    if flags:
        monkeypatch.setenv("PGPASSWORD", PASSWORD)
    cli(*commands_in(said)[0])
    assert health(cli, *flags)[0] == ["healthy"]
    assert delta_rs(table.location, storage_options=s3.options | {"allow_http": "true"}) == [
        {"id": 1},
        {"id": 2},
    ]


def copy_catalog(source, target):
    with closing(sqlite3.connect(source)) as one, closing(sqlite3.connect(target)) as other:
        one.backup(other)


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
def test_a_catalog_that_is_older_than_its_tables_is_failing_until_the_remedy_is_followed(
    cli, catalog_url, engine, tmp_path, request, monkeypatch
):
    monkeypatch.setenv("HEADRACE_CATALOG", catalog_url)
    server, schema = engine == "postgres" and request.getfixturevalue("postgres"), catalog_url.split("=")[-1]
    with headrace.connect(catalog_url, tmp_path / "tables") as catalog:
        table = filled(catalog.create_table("t", "id BIGINT"), 1)
        catalog.mirrors.sync()
        server.dump(schema) if server else copy_catalog("catalog.db", "backup.db")
        table.append(pa.table({"id": [1]}))
    server.restore(schema) if server else copy_catalog("backup.db", "catalog.db")

    verdicts, said = health(cli, exits=1)
    assert (verdicts, "old backup" in said) == (["failing"], True)
    assert "old backup" in cli("doctor", exits=1).stdout
    [remedy] = commands_in(said)
    assert "would take" in cli(*remedy, "--dry-run").stderr
    assert health(cli, exits=1)[0] == ["failing"]
    cli(*remedy)
    assert health(cli)[0] == ["healthy"]
    with headrace.connect(catalog_url) as catalog:
        catalog.table("t").append(pa.table({"id": [2]}))
        assert iceberg_rows(catalog.table("t")) == delta_rs(table.location) == [{"id": n} for n in range(3)]


def test_a_table_that_is_younger_than_the_catalogs_backup_is_failing_until_it_is_imported(cli, tmp_path):
    url = f"sqlite:///{tmp_path}/lake/catalog.db"
    with headrace.connect(url) as catalog:
        copy_catalog("lake/catalog.db", "backup.db")
        table = filled(catalog.create_table("t", "id BIGINT"), 1)
        catalog.create_table("dropped", "id BIGINT")
        catalog.drop_table("dropped")
        filled(catalog.create_table("forced", "id BIGINT"), 1)
        catalog.drop_table("forced", force=True)
    copy_catalog("backup.db", "lake/catalog.db")
    verdicts, said = health(cli, exits=1)
    assert verdicts == ["failing"]
    cli(*commands_in(said)[0])
    assert health(cli)[0] == ["healthy"]
    with headrace.connect(url) as catalog:
        catalog.table("t").append(pa.table({"id": [1]}))
    assert delta_rs(table.location) == [{"id": 0}, {"id": 1}]


def test_a_catalog_with_commits_of_its_own_gives_them_up_only_by_force(cli, tmp_path):
    url, folder = f"sqlite:///{tmp_path}/lake/catalog.db", tmp_path / "lake/tables/t"
    with headrace.connect(url) as catalog:
        filled(catalog.create_table("t", "id BIGINT"), 1)
    shutil.copytree("lake", "twin")
    for home, ids in (("lake", [7]), ("twin", [8, 9])):
        with headrace.connect(f"sqlite:///{tmp_path}/{home}/catalog.db") as catalog:
            for id_ in ids:
                catalog.table("t").append(pa.table({"id": [id_]}))
    shutil.rmtree(folder)
    shutil.copytree("twin/tables/t", folder)
    assert "--force" in cli("repair", "t", exits=1).stderr
    cli("repair", "t", "--force")
    assert rows_of(cli("status", "--tables", "--format", "json"))[0]["rows"] == 3


def test_an_unmounted_folder_is_failing_and_is_not_taken_for_damage(cli, lake):
    table = filled(lake.create_table("t", "id BIGINT"))
    lake.mirrors.sync()
    folder = Path(table.location)
    folder.rename("away")
    verdicts, said = health(cli, exits=1)
    assert (verdicts, "has gone" in said) == (["failing"], True)
    for command in (["repair", "t"], ["repair", "t", "--force"], ["vacuum", "t"], ["optimize", "t"]):
        assert "has gone" in cli(*command, exits=1).stderr
    assert (folder.exists(), table.latest_version()) == (False, 3)
    Path("away").rename(folder)
    for remedy in [words for words in commands_in(health(cli)[1]) if words[1] == "sync"]:
        cli(*remedy)
    assert health(cli)[0] == ["healthy"]


def test_a_folder_that_is_lost_for_good_leaves_an_empty_table_when_its_remedy_is_followed(cli, tmp_path):
    with headrace.connect(f"sqlite:///{tmp_path}/other/catalog.db") as catalog:
        table = filled(catalog.create_table("t", "id BIGINT"))
    shutil.rmtree(table.location)
    for command in commands_in(health(cli, "--home", "other", exits=1)[1]):
        cli(*command)
    assert (health(cli, "--home", "other")[0], delta_rs(table.location)) == (["healthy"], [])


def test_a_path_table_that_a_pipeline_wrote_does_not_vanish_from_the_list_with_its_folder(cli, tmp_path):
    filled(headrace.create_table(tmp_path / "t", "id BIGINT")).close()
    for batches in ([batch("s", 1)], []):
        with running(tmp_path / "lake", "CREATE SINK s WITH (location = 't') AS SELECT 1 id") as run:
            for report in batches:
                run.batch(report)
    shutil.rmtree(tmp_path / "t")
    assert health(cli, exits=1)[0] == ["failing"]


def test_an_errors_remedy_names_the_lake_that_the_command_was_given(cli, tmp_path):
    with headrace.connect(f"sqlite:///{tmp_path}/other/catalog.db") as catalog:
        table = filled(catalog.create_table("t", "id BIGINT"))
    Path(table.location, "_delta_log", headrace.commit_file_name(3)).write_text("{")
    [remedy] = commands_in(cli("vacuum", "t", "--home", "other", exits=1).stderr)
    cli(*remedy)
    cli("vacuum", "t", "--home", "other")
