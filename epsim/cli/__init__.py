"""The `epsim` command. Each command imports what it needs when it runs, so that `--help` answers at once."""

import sys
from typing import Annotated

import typer

from epsim._util.errors import InputError, UnavailableError
from epsim.cli import (
    build_and_fetch,
    explore,
    inspect_and_diagnose,
    list_shipped,
    plan,
    probe,
    run,
    sweep,
    validate_and_calibrate,
)

app = typer.Typer(
    help="Will expert-parallel dispatch and combine run on this cluster, how fast, and why do they hang?",
    epilog="Exit status: 0 it works, 1 it does not, 2 bad input, 3 this machine lacks what was asked for.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("run")(run.run)
app.command("plan")(plan.plan)
app.command("sweep")(sweep.sweep)
app.command("explore")(explore.explore)
app.command("list")(list_shipped.list_all)
app.command("inspect")(inspect_and_diagnose.inspect)
app.command("diagnose")(inspect_and_diagnose.diagnose)
app.command("probe")(probe.probe)
app.command("validate")(validate_and_calibrate.validate)
app.command("calibrate")(validate_and_calibrate.calibrate)
app.command("build")(build_and_fetch.build)
app.command("fetch")(build_and_fetch.fetch)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"epsim {version('epsim')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="epsim")
    except (InputError, UnavailableError) as error:
        print(f"epsim: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 3)
    except MemoryError:
        print("epsim: this machine has too little memory; ask for fewer ranks or tokens", file=sys.stderr)
        sys.exit(3)
