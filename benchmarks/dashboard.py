"""The dashboard's pages on a table of 100,000 files, and the commands that only read metadata.

A page's time runs from asking headless Chromium for it until its data is drawn. Each look is the first at a
server that has cached nothing. A command's time is its whole process's, with bytecode compiled, as after an
installation. Times are medians.
"""

import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from urllib.parse import urlencode

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

import headrace
from benchmarks.catalog import SCHEMA, load, median, new_files, point
from benchmarks.report import Figure
from headrace.catalog.urls import parse_catalog_url
from headrace.monitor.lake import Lake
from headrace.web.app import dashboard_app
from headrace.web.guard import Access
from headrace.web.server import serving
from tests.support.browser import chromium, drawn
from tests.support.postgres import PostgresServer
from tests.support.runs import HEADRACE
from tests.support.watched import batch, running, runs_in


def run(folder: Path, quick: bool) -> list[Figure]:
    files = list(new_files(0, 2_000 if quick else 100_000))
    home, repeats = folder / "lake", 1 if quick else 5
    with running(home) as publisher:
        publisher.batch(batch("orders", 1000))
    path = str(folder / "path")
    fill(headrace.create_table(path, SCHEMA, partition_by="region"), files)
    figures = []
    with PostgresServer() as server, chromium() as browser:
        urls = {"SQLite": f"sqlite:///{home}/catalog.db", "PostgreSQL": server.catalog_url()}
        for engine, url in urls.items():
            with headrace.connect(url, folder / engine) as catalog:
                fill(catalog.create_table("events", SCHEMA, partition_by="region"), files)
                fill(catalog.create_table("small", SCHEMA, partition_by="region"), files[:100])
        page = browser.new_page()
        places = {engine: (url, "events", []) for engine, url in urls.items()}
        places["path table"] = (f"sqlite:///{folder}/none.db", path, [path])
        for place, (url, table, paths) in places.items():
            for name, (address, proof) in pages(home, table, files).items():
                looks = [
                    first_look(
                        page, Lake(parse_catalog_url(url), str(home / "checkpoints"), paths), address, proof
                    )
                    for _ in range(repeats)
                ]
                figures.append(Figure(f"{place}: {name}", statistics.median(looks), "ms", at_most=1000))
    return [*figures, *commands(folder, home, point(files), repeats)]


def fill(table: headrace.Table, files: list[headrace.AddFile]) -> None:
    """A table that lacks its files is failing, so each name is a link to its partition's one real file."""
    real: dict[Path, Path] = {}
    sized = []
    for file in files:
        path = Path(table.location, file.path)
        if real.setdefault(path.parent, path) == path:
            path.parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.table({"id": [0]}), path)
        else:
            path.hardlink_to(real[path.parent])
        sized.append(msgspec.structs.replace(file, size=path.stat().st_size))
    load(table, sized)


def pages(home: Path, table: str, files: list[headrace.AddFile]) -> dict[str, tuple[str, str]]:
    """Return each page's address, and a text that only its finished form has."""
    [published] = runs_in(home)
    named, count = urlencode({"name": table}), f"{len(files):,}"
    return {
        "pipelines": ("", "Finished"),
        "a pipeline": (f"pipeline?id={published.id}", "1,000"),
        "tables": ("tables", count),
        "a table": (f"table?{named}", count),
        "time travel, newest": (f"history?{named}", f"of {count} files"),
        "time travel, halfway": (f"history?{named}&version=5", f"of {len(files) // 2:,} files"),
        "time travel, filtered": (
            f"history?{named}&{urlencode({'where': point(files)})}",
            "1 to 1 of 1 file",
        ),
    }


def first_look(page, lake: Lake, address: str, proof: str) -> float:
    with closing(lake), serving(dashboard_app(lake), Access(), 0) as url:
        started = time.perf_counter()
        page.goto(f"{url}/{address}", wait_until="commit")
        # The driver's own wait backs off to looking twice a second.
        while not page.query_selector("main:not([aria-busy])") and time.perf_counter() < started + 30:
            time.sleep(0.025)
        text = drawn(page).inner_text("main")
        millis = (time.perf_counter() - started) * 1000
        page.goto("about:blank")
    if proof not in text:
        raise AssertionError(f"/{address} does not show {proof!r}:\n{text}")
    return millis


def commands(folder: Path, home: Path, where: str, repeats: int) -> Iterator[Figure]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HEADRACE_")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    environment |= {"HEADRACE_HOME": str(home), "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    for arguments in (
        ["--help"],
        ["status"],
        ["tables"],
        ["describe", "events"],
        ["history", "events"],
        ["files", "small"],
        ["files", "events", "--where", where],
        ["mirror", "status"],
    ):

        def call(arguments: list[str] = arguments) -> None:
            subprocess.run([HEADRACE, *arguments], env=environment, capture_output=True, check=True)

        yield Figure(f"headrace {' '.join(arguments[:3])}", median(call, repeats), "ms", at_most=500)
