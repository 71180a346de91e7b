"""The `epsim run` command."""

import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer
from typer import Argument, Option

from epsim._util.errors import InputError
from epsim.cli.options import (
    Assignments,
    CalibrationFile,
    CsvFile,
    FrameworkVersion,
    Json,
    LaunchAdditions,
    ProtocolName,
    ReportFile,
    find_changed_cases,
    plain_scenario,
    print_json,
    read_scenario_or_launch,
    scenario_keys,
)
from epsim.cli.process import keeping_objects_until_exit, loading_modules
from epsim.cli.run_output_files import RunOutputFiles

if TYPE_CHECKING:
    from epsim.backends.case_runner import CaseRunner
    from epsim.inputs.launch import LaunchFile


def run(
    scenario: Annotated[
        str | None, Argument(help="A scenario file, a shipped name, or a file with a launch line.")
    ] = None,
    topology: Annotated[str | None, Option(help="A topology preset or file.")] = None,
    library: Annotated[str | None, Option(help="The communication library.")] = None,
    model: Annotated[str | None, Option(help="A model preset, or a Hugging Face config.json.")] = None,
    mode: Annotated[str | None, Option(help="The mode: normal, low_latency or engram.")] = None,
    ep: Annotated[int | None, Option(help="The EP size, which is the number of ranks.")] = None,
    tokens: Annotated[int | None, Option(help="The number of tokens per rank.")] = None,
    assignments: Assignments = None,
    additions: LaunchAdditions = None,
    framework_version: FrameworkVersion = None,
    case: Annotated[str | None, Option(help="Run only this case of the scenario.")] = None,
    backend: Annotated[str, Option(help="sim to simulate, or gpu to run on this machine and compare.")] = "sim",
    kernels: Annotated[
        str, Option(help="What runs on the GPU: epsim, installed (the library itself), or package.module:Name.")
    ] = "epsim",
    protocol: ProtocolName = None,
    calibration: CalibrationFile = None,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Also split times into parts, and list every default and blocked role.")
    ] = False,
    report: ReportFile = None,
    csv: CsvFile = None,
    trace: Annotated[Path | None, Option(help="Write a timeline that Perfetto opens.")] = None,
    matrix: Annotated[Path | None, Option(help="Write the bytes between each pair of ranks, for an alltoallv.")] = None,
    matrix_of: Annotated[str | None, Option(help="The call for --matrix. The default is the first.")] = None,
    as_json: Json = False,
) -> None:
    """Run a scenario, and report whether it works, how long it takes, or why it fails."""
    runs_only_epsim = backend == "sim" and not protocol
    with loading_modules(runs_only_epsim=runs_only_epsim):
        from epsim.backends.case_runner import CaseRunner
        from epsim.backends.run import parse_backend
        from epsim.formats.scenario import Scenario
        from epsim.formats.validation import error_context
        from epsim.inputs.import_protocol import import_protocol
        from epsim.report.run_result import print_cases

    flags = {"topology": topology, "library": library, "model": model, "mode": mode, "ep": ep, "tokens": tokens}
    settings = scenario_keys(assignments, calibration=calibration, **flags)
    stated = read_scenario_or_launch(scenario, settings, additions, framework_version)
    backend, files = parse_backend(backend), RunOutputFiles(report, csv, trace, matrix, matrix_of)
    if not isinstance(stated, Scenario):
        if backend == "sim" and "cluster.topology" not in settings:
            raise InputError(f"{scenario}: a launch line does not name its hardware; give --topology")
        if backend == "sim" and kernels == "epsim" and not protocol:
            _run_launch(
                stated, scenario or "", case, files, is_changed=bool(additions), verbose=verbose, as_json=as_json
            )
    with error_context(scenario):
        own_protocol = import_protocol(protocol) if protocol else None
        runner = CaseRunner(plain_scenario(stated), backend, only=case, kernels=kernels, protocol=own_protocol)
        files.check(runner, backend, scenario)
        # What a simulation leaves behind must be freed if another follows.
        is_repeated = any(each.uses_schedules for each in runner.cases.values()) or len(runner.cases) > 1
        is_last = runs_only_epsim and not (is_repeated or verbose or report or trace or matrix)
        with keeping_objects_until_exit() if is_last else nullcontext():
            unmet = {name: runner.unmet(name) for name in runner.chosen}
    if backend == "gpu":
        _exit_if_later_task(runner)
    changed = find_changed_cases(runner, scenario, protocol) if settings or protocol else []
    print_text = partial(print_cases, runner, verbose=verbose, changed_cases=changed)
    files.write(runner, lambda: print_json(runner.as_json()) if as_json else print_text())
    raise typer.Exit(1 if any(unmet.values()) else 0)


def _run_launch(
    launch: "LaunchFile",
    path: str,
    case: str | None,
    files: RunOutputFiles,
    *,
    is_changed: bool,
    verbose: bool,
    as_json: bool,
) -> NoReturn:
    from epsim.backends.launch_runner import LaunchRunner
    from epsim.formats.validation import error_context
    from epsim.report.launch import print_launch_results
    from epsim.studies.diagnose import diagnose_error_lines

    is_log = any(server.deployment.is_logged for server in launch.servers)
    log_shows_failure = is_log and not is_changed and bool(diagnose_error_lines(Path(path), launch).causes)
    with error_context(path):
        runner = LaunchRunner(launch, only=case, log_shows_failure=log_shows_failure)
        files.check(runner, "sim", path)
        has_failed = runner.has_failed
    files.write(
        runner, lambda: print_json(runner.as_json()) if as_json else print_launch_results(runner, verbose=verbose)
    )
    raise typer.Exit(1 if has_failed else 3 if runner.why_unknown else 0)


def _exit_if_later_task(runner: "CaseRunner") -> None:
    """Under torchrun or Slurm, the first task prints the result and its exit status is the job's.

    A launcher stops all tasks when one fails. So a later task fails only for a crash that the first task cannot see.
    """
    from epsim.backends.gpu.failure_findings import is_process_failure_of
    from epsim.backends.gpu.launch.launcher_env import from_environment
    from epsim.report.console import printable

    if not ((launcher := from_environment()) and launcher.rank):
        return
    findings = (finding for case in runner.chosen for finding in runner.result(case).findings)
    crashes = [finding.message for finding in findings if is_process_failure_of(finding, launcher.rank)]
    for message in crashes:
        print(f"epsim: {printable(message)}", file=sys.stderr)
    raise typer.Exit(1 if crashes else 0)
