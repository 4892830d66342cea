"""A path table's Iceberg mirror follows other engines' commits while a command is up."""

import subprocess
from contextlib import contextmanager

from pyiceberg.table import StaticTable

import headrace
from tests.support.logs import foreign_append, ids
from tests.support.ports import wait_until
from tests.support.runs import HEADRACE


def mirrored_ids(location):
    return sorted(StaticTable.from_metadata(f"{location}/_iceberg").scan().to_arrow()["id"].to_pylist())


@contextmanager
def command(folder, *arguments):
    """What it yields waits for a condition."""
    log = folder / "output"
    with log.open("w") as output:
        process = subprocess.Popen(
            [HEADRACE, *map(str, arguments), "--home", folder / "lake"], stdout=output, stderr=output
        )
    try:
        yield lambda condition: wait_until(condition, process, log, seconds=60)
    finally:
        process.terminate()
        process.wait()


def test_serve_follows_path_tables_and_released_ones_and_gives_no_other_table_a_mirror(tmp_path, lake):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    headrace.create_table(ours, "id BIGINT").close()
    released = lake.create_table("released", "id BIGINT").location
    lake.release("released")
    lake.close()
    for location in (theirs, ours):
        foreign_append(location, 1)
    with command(tmp_path, "serve", "--port", "0", "--table", theirs, "--table", ours) as until:
        until(lambda: mirrored_ids(ours) == [1])
        for location in (theirs, ours, released):
            foreign_append(location, 2)
        until(lambda: mirrored_ids(ours) == [1, 2] and mirrored_ids(released) == [2])
    assert not (theirs / "_iceberg").exists()


def test_maintain_follows_the_tables_that_it_is_given(tmp_path):
    with headrace.create_table(tmp_path / "t", "id BIGINT") as table:
        table.append(ids(1))
        # A vacuum would publish the mirror too.
        table.vacuum()
    with command(tmp_path, "maintain", table.location) as until:
        for number in (2, 3):
            foreign_append(table.location, number)
            until(lambda number=number: mirrored_ids(table.location)[-1] == number)
    assert mirrored_ids(table.location) == [1, 2, 3]
