"""The subcommands of `epsim`. Each imports what it needs only when it runs, so that `--help` is fast."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Annotated, Any

import typer

_SUBCOMMANDS = {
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


def build_app() -> typer.Typer:
    """Returns the application with every subcommand."""
    app = _app_without_subcommands()
    for name in _SUBCOMMANDS:
        app.command(name)(_import_subcommand(name))
    return app


def build_command(arguments: Sequence[str]) -> Callable[..., Any]:
    """Returns a command that can parse these arguments. typer takes long to prepare the options of every subcommand."""
    app = _app_without_subcommands()
    if arguments and arguments[0] in _SUBCOMMANDS:
        app.command(arguments[0])(_import_subcommand(arguments[0]))
        # Every subcommand needs pydantic. typer would import it while it parses, which is outside `loading_modules`.
        import_module("epsim.formats.validation")
    elif _SUBCOMMANDS.keys().isdisjoint(arguments):
        for name in _SUBCOMMANDS:  # They can only be listed or suggested.
            app.command(name, help=_import_subcommand(name).__doc__)(lambda: None)
    else:
        app = build_app()
    return typer.main.get_command(app)


def _import_subcommand(name: str) -> Callable[..., None]:
    module, function = _SUBCOMMANDS[name].split(".")
    return getattr(import_module(f"epsim.cli.{module}"), function)


def _app_without_subcommands() -> typer.Typer:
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
