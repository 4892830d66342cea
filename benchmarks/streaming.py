"""Streaming into a table: Headrace beside delta-spark, Iceberg, plain Parquet and Spark's `noop` sink.

Each engine reads the same Parquet files, one a batch, in one session. Engines take turns in rounds, after a
round that only warms them. Headrace has its defaults: a SQLite catalog, synced files, both mirrors
and maintenance.
"""

import itertools
import os
import time
from pathlib import Path
from statistics import mean, median

import pyarrow.parquet as pq

import headrace
from benchmarks.engines import (
    COLUMNS,
    alternating,
    batch_times,
    check_equal,
    driver_memory,
    events,
    fingerprint,
    shared_session,
)
from benchmarks.report import Figure, p95

BATCH_ROWS = 1000


class Sinks:
    """Runs a folder through a new table of one engine, and checks what that table then holds."""

    def __init__(self, spark, folder: Path):
        self.spark, self.folder = spark, folder
        self.catalog = headrace.connect(f"sqlite:///{folder}/lake/catalog.db")
        self._runs = itertools.count()
        self._expected = {}

    def landing(self, rows: int, files: int) -> str:
        path = str(self.folder / f"landing-{rows}-{files}")
        if path not in self._expected:
            events(self.spark, rows, files).write.parquet(path)
            self._expected[path] = fingerprint(self.spark.read.parquet(path))
        return path

    def run(self, engine: str, landing: str, files_per_batch: int = 1) -> tuple[list[float], float]:
        """Return each batch's milliseconds, and the seconds from the start until all is published and on the disk."""
        spark, name = self.spark, f"t{next(self._runs)}"
        location, checkpoint = str(self.folder / name), str(self.folder / "checkpoints" / name)
        rows = spark.readStream.schema(COLUMNS).option("maxFilesPerTrigger", files_per_batch).parquet(landing)
        writer = rows.writeStream.trigger(availableNow=True).option("checkpointLocation", checkpoint)
        if engine == "Iceberg":
            spark.sql(f"CREATE TABLE iceberg.db.{name} ({COLUMNS}) USING iceberg")
        os.sync()
        started = time.perf_counter()
        if engine.startswith("Headrace"):
            by_name = engine == "Headrace"
            table = (
                self.catalog.create_table(name, COLUMNS)
                if by_name
                else headrace.create_table(location, COLUMNS)
            )
            location, query = table.location, table.write_stream(rows, checkpoint, once=True)
        elif engine == "Iceberg":
            query = writer.format("iceberg").toTable(f"iceberg.db.{name}")
        else:
            query = writer.format({"delta-spark": "delta", "Parquet": "parquet"}.get(engine, engine)).start(
                location
            )
        query.awaitTermination()
        self.catalog.mirrors.sync()
        # Headrace has synced its files by now, and the peers have not.
        os.sync()
        seconds = time.perf_counter() - started
        if engine != "noop":
            reader = spark.read.format("parquet" if engine == "Parquet" else "delta")
            written = spark.table(f"iceberg.db.{name}") if engine == "Iceberg" else reader.load(location)
            check_equal(engine, written, self._expected[landing])
        return batch_times(query), seconds


def small_batches(sinks: Sinks, batches: int, rounds: int) -> list[Figure]:
    landing = sinks.landing(batches * BATCH_ROWS, batches)
    times = {
        engine: []
        for engine in ("noop", "Parquet", "Headrace", "Headrace, path table", "Iceberg", "delta-spark")
    }
    for engine in times:
        sinks.run(engine, landing)
    for _, engine in alternating(rounds, times):
        # A query's first batch also lists the folder and starts the sink.
        times[engine] += sinks.run(engine, landing)[0][1:]
    ours = mean(times["Headrace"])
    return [
        *(Figure(f"1,000-row batch, mean: {engine}", mean(ms), "ms") for engine, ms in times.items()),
        *(Figure(f"1,000-row batch, p95: {engine}", p95(ms), "ms") for engine, ms in times.items()),
        Figure("1,000-row batch: delta-spark / Headrace", mean(times["delta-spark"]) / ours, "x", at_least=4),
        Figure("1,000-row batch: Headrace / Parquet", ours / mean(times["Parquet"]), "x", at_most=1.2),
    ]


def long_run(sinks: Sinks, batches: int) -> list[Figure]:
    landing, part = sinks.landing(batches * BATCH_ROWS, batches), batches // 8
    times = {engine: sinks.run(engine, landing)[0] for engine in ("Headrace", "Iceberg")}
    drift = {engine: mean(ms[-part:]) / mean(ms[1 : part + 1]) for engine, ms in times.items()}
    return [
        *(Figure(f"{batches} batches, mean: {engine}", mean(ms), "ms") for engine, ms in times.items()),
        Figure(
            f"{batches} batches: Iceberg / Headrace",
            mean(times["Iceberg"]) / mean(times["Headrace"]),
            "x",
            at_least=1,
        ),
        Figure(f"last {part} / first {part} batches: Headrace", drift["Headrace"], "x", at_most=1.2),
        Figure(f"last {part} / first {part} batches: Iceberg", drift["Iceberg"], "x"),
    ]


def bulk(sinks: Sinks, rows: int, rounds: int) -> list[Figure]:
    landing = sinks.landing(rows, 8)
    runs = {engine: [] for engine in ("Parquet", "Headrace", "delta-spark")}
    for _, engine in alternating(rounds + 1, runs):
        runs[engine].append(sinks.run(engine, landing, files_per_batch=8)[1])
    seconds = {engine: median(each[1:]) for engine, each in runs.items()}
    tenth = sinks.landing(rows // 10, 8)
    small = median(sinks.run("Headrace", tenth, files_per_batch=8)[1] for _ in range(rounds))
    return [
        *(Figure(f"{rows:,} rows: {engine}", each, "s") for engine, each in seconds.items()),
        Figure(
            f"{rows:,} rows: delta-spark / Headrace",
            seconds["delta-spark"] / seconds["Headrace"],
            "x",
            at_least=1.25,
        ),
        Figure(
            f"{rows:,} rows: Headrace / Parquet", seconds["Headrace"] / seconds["Parquet"], "x", at_most=1.1
        ),
        Figure("ten times the rows: time", seconds["Headrace"] / small, "x", at_most=11),
        *driver_memory(sinks.spark, f"{rows // 10:,} rows", lambda: sinks.run("Headrace", tenth, 8)),
        *driver_memory(sinks.spark, f"{rows:,} rows", lambda: sinks.run("Headrace", landing, 8)),
    ]


def sink_phases(sinks: Sinks, epochs: int) -> list[Figure]:
    rows = pq.read_table(sinks.landing(BATCH_ROWS, 1))
    table = sinks.catalog.create_table("phases", COLUMNS)
    times = {"buffered write": [], "flush": [], "prepare": [], "commit": []}

    def timed(phase, step, *arguments):
        started = time.perf_counter()
        result = step(*arguments)
        times[phase].append((time.perf_counter() - started) * 1000)
        return result

    with table.sink("bench") as sink:
        for epoch in range(epochs):
            timed("buffered write", sink.write, rows)
            timed("flush", sink.flush)
            timed("commit", sink.commit, timed("prepare", sink.prepare, epoch))
    if table.snapshot().totals().rows != epochs * BATCH_ROWS:
        raise SystemExit("the two-phase sink lost rows")
    limits = {"buffered write": None, "flush": 100, "prepare": 10, "commit": 100}
    return [
        Figure(f"sink phase, p95: {phase}", p95(ms), "ms", at_most=limits[phase])
        for phase, ms in times.items()
    ]


def run(folder: Path, quick: bool) -> list[Figure]:
    sinks = Sinks(shared_session(folder), folder)
    with sinks.catalog:
        return [
            *small_batches(sinks, *((4, 1) if quick else (40, 3))),
            *long_run(sinks, 16 if quick else 800),
            *bulk(sinks, *((80_000, 1) if quick else (10_000_000, 3))),
            *sink_phases(sinks, 10 if quick else 200),
        ]
