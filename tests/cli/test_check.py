import json


def test_check_says_that_a_lookups_changes_do_not_reach_a_streams_old_rows(cli, spark, tmp_path):
    cli("sql", "CREATE TABLE regions (id INT, name STRING)")
    (tmp_path / "in").mkdir()
    (tmp_path / "p.sql").write_text(
        """CREATE SOURCE raw (id INT) WITH (type = 'json', location = 'in');
        CREATE VIEW v AS SELECT * FROM raw LEFT JOIN regions USING (id);
        CREATE SINK named AS SELECT * FROM v;
        CREATE SINK fresh WITH (refresh = 'full') AS SELECT * FROM v;"""
    )
    rows = map(json.loads, cli("check", "p.sql", "--format", "json").stdout.splitlines())
    notes = {row["name"]: row["note"] for row in rows if row.get("note")}
    assert notes == {"named": "later changes to regions do not reach rows already written"}
