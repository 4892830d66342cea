"""JSON: an object on each line, or a file that is one array or is laid out over many lines."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from pyspark.sql import DataFrame

from headrace.connectors.envelopes.objects import read_objects
from headrace.connectors.files import encodings
from headrace.connectors.files.formats import FILE, FileFormat, Files, Load, Scan
from headrace.connectors.files.json_inference import inferred_columns
from headrace.connectors.files.json_plain import irregular_files, plain_pattern
from headrace.connectors.files.layout import Layout
from headrace.connectors.files.names import loose
from headrace.connectors.files.options import JsonOptions
from headrace.connectors.files.samples import Sample, sample
from headrace.connectors.records.json_values import RAW, JsonReader, is_flat
from headrace.connectors.records.readings import (
    NO_TEXT,
    PROBLEM,
    RECORD_BYTES,
    TOO_LARGE,
    Reading,
    Records,
    about,
    as_text,
)
from headrace.errors import BadRecordError, UsageError
from headrace.protocol.schema import Field, StructType
from headrace.spark.literals import literal
from headrace.storage.store import FileInfo, Store

_LEADING_SPACE = r"^[\s\uFEFF]+"
# No string holds a line break, so this is always between two records.
_BETWEEN_OBJECTS = r"\}[ \t]*+[\r\n]\s*+\{"
_REMEDY = "Correct the file, or set multiline: true if its records span lines, false if each is on its own."
_UNPARSED = "_headrace_unparsed"
# For fewer bytes, the job that proves files plain takes longer than Spark's reader saves.
_WORTH_PROVING = 4 << 20
_ORDERING_LINES = 20
_TEXT = StructType((Field("value", "string"),))


@dataclass(frozen=True)
class JsonDialect:
    """`plain` is the pattern of every line: a guess at first, and proven once the files are `merged`."""

    encoding: str = "utf-8"
    multiline: bool = False
    only_keys: tuple[str, ...] | None = None
    plain: str | None = None


class JsonFormat(FileFormat[JsonDialect]):
    """`loading` gives a way to read just these files, once."""

    def __init__(self, store: Store, options: JsonOptions, loading: Callable[[Files], Load]) -> None:
        super().__init__()
        self._store, self._options, self._loading = store, options, loading

    def survey(self, files: Files, declared: StructType | None) -> tuple[str, ...] | None:
        for name in files:
            found = sample(self._store, name, self._options.encoding)
            if found.text.strip():
                first, *others = _keys(found)
                if declared and first and not self._options.envelope and not any(map(declared.find, first)):
                    raise UsageError(
                        f"the first record in {found.file} has none of the declared columns",
                        f"Its keys are {', '.join(first)[:300]}. Declare at least one of them.",
                    )
                return tuple(dict.fromkeys(key for keys in (first, *others) for key in keys))
        return None

    def infer(self, scan: Scan, files: Files, layout: Layout) -> StructType:
        columns = inferred_columns(scan(_TEXT), _REMEDY, dead_letter=self._options.dead_letter)
        order = {name: position for position, name in enumerate(layout.names)}
        return StructType(tuple(sorted(columns, key=lambda column: order.get(column.name, len(order)))))

    def dialect(self, name: str, info: FileInfo, layout: Layout, columns: StructType) -> JsonDialect | None:
        found = sample(self._store, name, self._options.encoding)
        if found.whole and not found.text.strip():
            return None
        multiline = _is_laid_out(found.text) if self._options.multiline is None else self._options.multiline
        if multiline and info.size > RECORD_BYTES:
            raise BadRecordError(
                f"{found.file}: it is read as one JSON document, which {TOO_LARGE}",
                "Write an object on each line, as `jq -c '.[]'` does; such a file may have any size.",
            )
        if columns is not _TEXT and not (self._options.envelope or layout.inferred):
            self._check_keys(found, layout, columns)
        only_keys, plain = _only_keys(layout, columns), None
        # A record that is set aside is kept as its text, which Spark's reader does not give.
        if (
            self._is_flat(columns)
            and found.encoding == "utf-8"
            and not (multiline or self._options.dead_letter)
        ):
            lines = found.text.split("\n", _ORDERING_LINES)[:_ORDERING_LINES]
            plain = plain_pattern(max(map(_first_keys, lines), key=len), columns, only_keys)
        return JsonDialect(found.encoding, multiline, only_keys, plain)

    def usual(self, columns: StructType) -> JsonDialect:
        return JsonDialect()

    def merged(self, groups: dict[JsonDialect, Files]) -> dict[JsonDialect, Files]:
        proven: dict[JsonDialect, Files] = {}
        for dialect, files in groups.items():
            doubtful = set(map(self._store.locate, files))
            if dialect.plain and sum(info.size for info in files.values()) >= _WORTH_PROVING:
                doubtful = irregular_files(self._loading(files)("text", _TEXT, {}), dialect.plain)
            for name, info in files.items():
                fitting = replace(dialect, plain=None) if self._store.locate(name) in doubtful else dialect
                proven.setdefault(fitting, {})[name] = info
        return proven

    def scan(self, load: Load, dialect: JsonDialect, columns: StructType) -> DataFrame:
        """Return flat columns as text, named c0, c1 and so on, beside their `line`; or else each record's `text`."""
        if not self._is_flat(columns):
            return self._texts(load, dialect)
        names = [f"c{i}" for i in range(len(columns.fields))]
        if dialect.plain is None:
            frame, _ = self._objects(self._texts(load, dialect), columns, dialect.only_keys)
            return frame.selectExpr(*names, f"{RAW} AS line", PROBLEM, FILE)
        texts = StructType(tuple(Field(name, "string") for name in (*columns.names, _UNPARSED)))
        frame = load("json", texts, {"columnNameOfCorruptRecord": _UNPARSED}).toDF(*names, _UNPARSED, FILE)
        # The pattern lets a wrong escape through. Naming a column besides the unparsed record is a rule of Spark's.
        unparsed = about(
            "the record", f"coalesce({_UNPARSED}, c0)", "is not a JSON object. Correct the file."
        )
        problem = f"CASE WHEN {_UNPARSED} IS NOT NULL THEN {unparsed} END"
        return frame.selectExpr(*names, f"{NO_TEXT} AS line", f"{problem} AS {PROBLEM}", FILE)

    def read(self, scanned: DataFrame, layout: Layout, columns: StructType) -> Records:
        if not self._is_flat(columns):
            return Records(*self._objects(scanned, columns, _only_keys(layout, columns)), FILE, RAW)
        reader = JsonReader(self._options)
        readings = {c.name: reader.leaf(f"c{i}", c).held_to(c) for i, c in enumerate(columns)}
        return Records(scanned, readings, FILE, "line")

    def _is_flat(self, columns: StructType) -> bool:
        return columns is not _TEXT and not self._options.envelope and is_flat(columns)

    def _objects(
        self, texts: DataFrame, columns: StructType, only_keys: tuple[str, ...] | None
    ) -> tuple[DataFrame, dict[str, Reading]]:
        keys = None if only_keys is None else list(only_keys)
        return read_objects(texts, columns, self._options, remedy=_REMEDY, only_keys=keys)

    def _texts(self, load: Load, dialect: JsonDialect) -> DataFrame:
        """Return each line, or each whole file, as `text`."""
        whole = dialect.multiline or encodings.is_wide(dialect.encoding)
        frame = load("text", _TEXT, {"wholetext": whole})
        if dialect.encoding == "utf-8":
            damaged = about("the record", "make_valid_utf8(value)", f"is not UTF-8. {encodings.ADVICE}")
            text = f"if(is_valid_utf8(value), value, {as_text('binary(value)')})"
            problem = f"CASE WHEN NOT is_valid_utf8(value) THEN {damaged} END"
        else:
            charset = literal(encodings.spark_charset(dialect.encoding))
            text = encodings.corrected(f"decode(binary(value), {charset})", dialect.encoding)
            problem = NO_TEXT
        if whole:
            text = f"regexp_replace({text}, {literal(_LEADING_SPACE)}, '')"
        if dialect.multiline:
            text = f"regexp_replace({text}, {literal(_BETWEEN_OBJECTS)}, '}},{{')"
        elif whole:
            text = f"explode(split({text}, {literal(f'[{chr(13)}{chr(10)}]+')}))"
        return frame.selectExpr(f"{text} AS text", f"{problem} AS {PROBLEM}", FILE)

    def _check_keys(self, found: Sample, layout: Layout, columns: StructType) -> None:
        """A key that a record lacks is NULL, so one that is spelled another way would be lost in silence."""
        for keys in dict.fromkeys(_keys(found)):
            others, present = [key for key in keys if not columns.find(key)], set(map(str.lower, keys))
            lacking = {loose(name): name for name in columns.names if name.lower() not in present}
            if alike := next((key for key in others if loose(key) in lacking), None):
                raise BadRecordError(
                    f"{found.file}: it has the key {alike!a}, and the column is {lacking[loose(alike)]!a}",
                    "Only their case may differ. Declare each spelling that the files have, in backticks.",
                )
            self._announce_new(found.file, others, layout, columns)


def _only_keys(layout: Layout, columns: StructType) -> tuple[str, ...] | None:
    return None if layout.inferred is None else (*columns.names, *layout.folder_columns)


def _is_laid_out(text: str) -> bool:
    """A line that opens a value and stops between two tokens is laid out, and not damaged."""
    first, second, *_ = [*(line.strip() for line in re.split("[\r\n]+", text.strip(), maxsplit=2)), ""]
    if first[:1] == "{" and first[-1] != "[" and _first_keys(second):
        return False
    return (
        bool(first) and first[0] in "[{" and (first[-1] in "[{," or (first[0] == "[" and second[:1] == ","))
    )


def _keys(found: Sample) -> list[tuple[str, ...]]:
    """Return the keys of the first record and of the last ones in a sample. Spark reports what is damaged."""
    text = found.text.strip()
    return [_first_keys(part) for part in (text.lstrip("[ \t\r\n"), *text.rsplit("\n", 2)[1:])]


def _first_keys(text: str) -> tuple[str, ...]:
    try:
        found, _ = json.JSONDecoder(parse_int=str).raw_decode(text)
    except (ValueError, RecursionError):
        return ()
    return tuple(key.encode(errors="replace").decode() for key in found) if isinstance(found, dict) else ()
