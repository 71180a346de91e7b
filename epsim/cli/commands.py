"""The subcommands of `epsim`. Each imports what it needs only when it runs, so that `--help` is fast."""

from collections.abc import Iterable
from importlib import import_module
from typing import Annotated

import typer

COMMANDS = {
    "run": "run.run",
    "plan": "plan.plan",
    "sweep": "sweep.sweep",
    "explore": "explore.explore",
    "list": "list_shipped.list_shipped",
    "inspect": "inspect_and_diagnose.inspect",
    "diagnose": "inspect_and_diagnose.diagnose",
    "probe": "probe.probe",
    "validate": "validate_and_calibrate.validate",
    "calibrate": "validate_and_calibrate.calibrate",
    "build": "build_and_fetch.build",
    "fetch": "build_and_fetch.fetch",
}
"""The module in this package and the function of each subcommand."""


def build_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    """Returns the command with these subcommands."""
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
    app.callback()(_global_options)
    for name in names:
        module, function = COMMANDS[name].split(".")
        app.command(name)(getattr(import_module(f"epsim.cli.{module}"), function))
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"epsim {version('epsim')}", flush=True)
        raise typer.Exit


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
