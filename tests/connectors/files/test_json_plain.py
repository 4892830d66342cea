import json
import re

import pytest

from headrace.connectors.files import json_format
from headrace.connectors.files.json_plain import plain_pattern
from headrace.protocol.ddl import parse_columns

COLUMNS = "id INT, name STRING, price DOUBLE"
KEYS = ("id", "note", "name", "price")
PLAIN = [
    '{"id": 1, "note": 2.5, "name": "Zo\\u00eb \\"}{", "price": 1.50}',
    '{"id":2,"name":null,"price":1e3}',
    '{"name": 7}',
]
IRREGULAR = [
    '{"ID": 3}',
    '{"id": 4}{"id": 5}',
    '{"id": 4},{"id": 5}',
    '{"id": 4, "id": 5}',
    '{"id": 4.000}',
    '{"name": 1.50}',
    '{"name": {"b": 1}}',
    '{"id": 4, "new": 1}',
    '{"id": 4,}',
    '[{"id": 4}]',
]


def test_only_a_line_that_both_readers_read_alike_is_plain():
    pattern = plain_pattern(KEYS, parse_columns(COLUMNS), closed=False).replace(r"\z", r"\Z")
    assert [line for line in PLAIN + IRREGULAR if re.match(pattern, line)] == PLAIN


@pytest.mark.parametrize(
    ("keys", "closed"), [(["ID"], False), (["id", "new"], True), (['a"b'], False), (["na_me"], False)]
)
def test_no_line_is_plain_whose_keys_need_a_closer_look(keys, closed):
    assert plain_pattern(keys, parse_columns(COLUMNS), closed=closed) is None


@pytest.mark.core
def test_plain_files_go_through_sparks_json_reader_and_give_the_same_rows(source, landing, monkeypatch):
    (landing / "plain.json").write_text("\r\n\r\n".join(PLAIN), encoding="utf-8-sig")
    (landing / "irregular.json").write_text("\n".join([PLAIN[0], IRREGULAR[0], IRREGULAR[2], IRREGULAR[5]]))
    carefully = source("json", None, COLUMNS).read().collect()
    monkeypatch.setattr(json_format, "_WORTH_PROVING", 0)
    frame = source("json", None, COLUMNS).read()
    assert "FileScan json" in frame._jdf.queryExecution().executedPlan().toString()
    assert sorted(map(json.dumps, frame.collect())) == sorted(map(json.dumps, carefully))
    assert len(carefully) == 8


def test_a_wrong_escape_in_a_plain_file_is_a_bad_record(refusal, monkeypatch):
    monkeypatch.setattr(json_format, "_WORTH_PROVING", 0)
    assert "is not a JSON object" in refusal("json", '{"name": "a"}\n{"name": "\\q"}', COLUMNS)
