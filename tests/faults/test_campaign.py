"""A pipeline with a commit group, upserts and maintenance, killed again and again. KILLS says how often."""

import itertools
import json
import os
import random
import subprocess
from collections import Counter
from contextlib import suppress

import pytest

import headrace
from tests.support.readers import delta_rs
from tests.support.runs import Run
from tests.support.vacuums import values

pytestmark = [pytest.mark.slow, pytest.mark.fuzz, pytest.mark.timeout(0)]

ROWS, KEYS, BACKLOG = 50, 120, 8
EAGER = """commit_group = 'both', min_files_for_compaction = 2, compaction_check_commits = 1,
vacuum_retention = '0 seconds'"""
PIPELINE = f"""
CREATE SOURCE raw (id BIGINT, key BIGINT) WITH (type = 'json', location = 'landing/', max_files_per_trigger = 1);
CREATE SINK events WITH ({EAGER}) AS SELECT * FROM raw;
CREATE SINK latest WITH ({EAGER}, write_mode = 'upsert', keys = 'key', sequence_by = 'id', deletion_vectors = true)
AS SELECT * FROM raw;
"""
# Each family of failure points, and about how often the first batches of a run reach it.
FAMILIES = {"write": 12, "stream": 6, "commit": 6, "catalog": 6, "mirror": 10, "compaction": 4, "vacuum": 4}


def newest_of_each_key(ids):
    return sorted({id_ % KEYS: id_ for id_ in sorted(ids)}.values())


def checked_rows(home):
    """Check that the two tables are whole and agree, and return how many rows have arrived."""
    with headrace.connect(f"sqlite:///{home}/catalog.db") as catalog:
        names = catalog.table_names()
        events, latest = (
            values(catalog.table(name)) if name in names else [] for name in ("events", "latest")
        )
    assert len(events) == len(set(events))
    assert latest == newest_of_each_key(events)
    return len(events)


def test_each_row_is_there_once_and_the_group_agrees_after_every_kill(tmp_path):
    seed = int(os.environ.get("SEED", random.randrange(10**6)))
    print(f"SEED={seed}")
    rng, pipeline, files = random.Random(seed), tmp_path / "pipeline.sql", 0
    pipeline.write_text(PIPELINE)
    (tmp_path / "landing").mkdir()
    arrived, kills = 0, Counter()
    for _ in range(int(os.environ.get("KILLS", "2"))):
        while files < arrived // ROWS + BACKLOG:
            rows = ({"id": id_, "key": id_ % KEYS} for id_ in range(files * ROWS, (files + 1) * ROWS))
            (tmp_path / "landing" / f"{files}.json").write_text("\n".join(map(json.dumps, rows)))
            files += 1
        # The process dies at a failure point, or at a random moment after some batches.
        family = rng.choice([*FAMILIES, None, None])
        points = f"{family}.*={rng.randint(1, FAMILIES[family])}" if family else ""
        with Run(pipeline, failpoints=points) as run:
            lines = (run.lines.append(line) or line for line in run.process.stdout)
            batches = BACKLOG - 2 if family else rng.randint(1, 3)
            list(itertools.islice((line for line in lines if "events: batch" in line), batches))
            with suppress(subprocess.TimeoutExpired):
                run.process.wait(rng.uniform(0, 0.8))
            if run.process.poll() is None and rng.random() < 0.5:
                run.kill_with_its_jvm()
        assert run.process.returncode == -9, run.output
        kills[family if "Killed at the failure point" in run.output else "a random moment"] += 1
        # Looking at the tables lets their mirrors catch up, which the next run would otherwise have to do.
        if rng.random() < 0.5:
            arrived = checked_rows(tmp_path / "lake")
        else:
            arrived += ROWS * (run.output.count("events: batch") + 1)
    print(dict(kills))
    assert kills.total() < 100 or kills.keys() >= FAMILIES.keys()

    with Run(pipeline, "--once") as run:
        assert run.finish() == 0, run.output
    ids, tables = list(range(files * ROWS)), tmp_path / "lake" / "tables"
    assert sorted(row["id"] for row in delta_rs(tables / "events")) == ids
    assert sorted(row["id"] for row in delta_rs(tables / "latest")) == newest_of_each_key(ids)
