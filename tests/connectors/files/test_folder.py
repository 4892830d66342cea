import json

import pytest

from headrace.connectors.files.folder import Folder
from headrace.errors import OptionError
from headrace.storage.locations import open_store

NAMES = ["a{1,2}.csv", "b.csv", "b.txt", "sub/c.csv", "_day=1/d.csv"]
SKIPPED = [".a.csv", "_SUCCESS", "_temporary/e.csv", "f.csv.crdownload", "~$b.csv", "g.csv._COPYING_"]


@pytest.fixture
def folder(landing):
    root = landing / "in [2024] é*"
    for name in NAMES + SKIPPED:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("id\n")
    (root / "empty.csv").touch()
    return root


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("", NAMES),
        ("/a{1,2}.csv", ["a{1,2}.csv"]),
        ("/*.csv", ["a{1,2}.csv", "b.csv"]),
        ("/b.{csv,txt}", ["b.csv", "b.txt"]),
        ("/[^ab_]*", ["sub/c.csv"]),
        ("/*/?.csv", ["_day=1/d.csv", "sub/c.csv"]),
        ("/z*", []),
    ],
)
def test_a_location_is_a_pattern_only_where_it_does_not_exist(folder, location, expected):
    assert list(Folder(f"{folder}{location}").files()) == sorted(expected)


def test_a_pattern_in_a_missing_folder_is_a_wrong_location(landing):
    with pytest.raises(OptionError, match="does not exist"):
        Folder(f"{landing}/typo/*.csv")


def test_linked_files_are_listed(folder, tmp_path):
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "b.csv").symlink_to(folder / "b.csv")
    assert list(Folder(str(tmp_path / "links")).files()) == ["b.csv"]


def test_of_a_spark_streams_folder_only_the_committed_files_are_listed(folder):
    (folder / "_spark_metadata").mkdir()
    entry = {"path": (folder / "b.csv").as_uri(), "size": 3, "action": "add"}
    (folder / "_spark_metadata" / "0").write_text(f"v1\n{json.dumps(entry)}")
    assert list(Folder(str(folder)).files()) == ["b.csv"]


@pytest.mark.parametrize("location", ["out", "", "out/*.json"])
def test_a_spark_stream_that_has_committed_nothing_has_no_files_to_list(landing, tmp_path, location):
    (landing / "out" / "_spark_metadata").mkdir(parents=True)
    for name in ("part-0-a.json", "part-0-b.json"):
        (landing / "out" / name).write_text("{}")
    assert Folder(str(landing / location)).files() == {}

    entry = {"path": (landing / "out" / "part-0-b.json").as_uri(), "size": 2, "action": "add"}
    (landing / "out" / "_spark_metadata" / "0").write_text(f"v1\n{json.dumps(entry)}")
    moved = landing.rename(tmp_path / "moved")
    assert [name.rpartition("/")[2] for name in Folder(str(moved / location)).files()] == ["part-0-b.json"]


def test_on_an_object_store_the_marker_of_sparks_log_is_enough(s3):
    store = open_store(s3.url(), s3.options)
    store.write("part-0-a.json", b"{}")
    assert list(Folder(store.location).files()) == ["part-0-a.json"]
    s3.client.put_object(Bucket=store.url.bucket, Key=f"{store.url.key}/_spark_metadata/".lstrip("/"))
    assert Folder(store.location).files() == {}
