"""The `headrace` command. Each subcommand is a function in a file of its own, registered here."""

import sys
from typing import Annotated

import typer

from headrace.cli import (
    changes,
    check,
    consumers,
    demo,
    describe,
    doctor,
    files,
    history,
    import_,
    init,
    maintain,
    mirror,
    optimize,
    release,
    repair,
    restore,
    run,
    serve,
    sql,
    status,
    tables,
    vacuum,
)
from headrace.cli.lean import run_lean
from headrace.cli.options import command

_METADATA_COMMANDS = (
    "tables",
    "describe",
    "history",
    "files",
    "consumers",
    "vacuum",
    "status",
    "mirror",
    "serve",
)

app = typer.Typer(
    name="headrace",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"headrace {version('headrace')}")
        raise typer.Exit


@app.callback()
def _headrace(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Stream data into lakehouse tables, exactly once. Start with `headrace demo` or `headrace init`."""


app.command("demo")(command(demo.demo))
app.command("init")(command(init.init))
app.command("check")(command(check.check))
app.command("run")(command(run.run))
app.command("sql")(command(sql.sql))
app.command("tables")(command(tables.tables))
app.command("describe")(command(describe.describe))
app.command("history")(command(history.history))
app.command("files")(command(files.files))
app.command("changes")(command(changes.changes))
app.command("restore")(command(restore.restore))
app.command("import")(command(import_.import_))
app.command("release")(command(release.release))
app.command("optimize")(command(optimize.optimize))
app.command("vacuum")(command(vacuum.vacuum))
app.command("repair")(command(repair.repair))
app.command("consumers")(command(consumers.consumers))
app.command("maintain")(command(maintain.maintain))
app.command("status")(command(status.status))
app.command("doctor")(command(doctor.doctor))
app.command("serve")(command(serve.serve))
app.add_typer(mirror.app, name="mirror")


def main() -> None:
    if sys.argv[1:] and sys.argv[1] in _METADATA_COMMANDS:
        run_lean()
    app(prog_name="headrace")
