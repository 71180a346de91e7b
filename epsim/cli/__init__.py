"""The `epsim` command. Each subcommand imports what it needs only when it runs, so that `--help` is fast."""

import errno
import os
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
    help="Predict whether expert-parallel dispatch and combine run on a cluster, how fast, and why they hang.",
    epilog=(
        "The exit status is 0 if the scenario works or does what it is expected to do, 1 if it does not, "
        "2 if the input is invalid, and 3 if this machine lacks something that the command needs."
    ),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("run")(run.run)
app.command("plan")(plan.plan)
app.command("sweep")(sweep.sweep)
app.command("explore")(explore.explore)
app.command("list")(list_shipped.list_shipped)
app.command("inspect")(inspect_and_diagnose.inspect)
app.command("diagnose")(inspect_and_diagnose.diagnose)
app.command("probe")(probe.probe)
app.command("validate")(validate_and_calibrate.validate)
app.command("calibrate")(validate_and_calibrate.calibrate)
app.command("build")(build_and_fetch.build)
app.command("fetch")(build_and_fetch.fetch)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"epsim {version('epsim')}", flush=True)
        raise typer.Exit


@app.callback()
def _global_options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    from epsim._util.input_files import keep_piped_input
    from epsim._util.write_output import own_stdout

    context.with_resource(keep_piped_input())
    context.with_resource(own_stdout())


def main() -> None:
    """Runs the command line, and turns epsim's own errors into a one-line message and an exit status."""
    try:
        app(prog_name="epsim")
    except (InputError, UnavailableError) as error:
        print(f"epsim: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 3)
    except MemoryError:
        print("epsim: this machine has too little memory. Use fewer ranks or tokens.", file=sys.stderr)
        sys.exit(3)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        print(f"epsim: {error.filename or 'the output'} cannot be written: {error.strerror}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Flushing it at exit would fail again.
        sys.exit(2)
