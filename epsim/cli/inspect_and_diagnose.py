"""The `epsim inspect` and `epsim diagnose` commands, which read users' files and logs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from epsim._util.errors import InputError, did_you_mean
from epsim.cli.options import (
    Assignments,
    CalibrationFile,
    FrameworkVersion,
    Json,
    LaunchAdditions,
    check_outputs,
    plain_scenario,
    print_json,
    read_scenario_or_launch,
    scenario_keys,
)
from epsim.cli.process import loading_modules


def inspect(
    files: Annotated[list[Path], Argument(help="A file, or several listings of one cluster.")],
    gpu: Annotated[str | None, Option(help="The GPU model, if the listing does not name it.")] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Write the cluster to a topology file, or a launch line to a scenario file."),
    ] = None,
    topology: Annotated[str | None, Option(help="For a launch line, the topology that it will run on.")] = None,
    model: Annotated[str | None, Option(help="For a launch line, a model preset or a config.json.")] = None,
    additions: LaunchAdditions = None,
    framework_version: FrameworkVersion = None,
    as_json: Json = False,
) -> None:
    """Detect a file's format, and show what epsim read from it and what it has to assume."""
    with loading_modules(runs_only_epsim=True):
        from epsim._util.toml_and_json import write_table
        from epsim.inputs.launch import LaunchOptions
        from epsim.report.inspection import print_inspection
        from epsim.report.launch import print_launch
        from epsim.studies.inspect_files import inspect_files
        from epsim.studies.inspect_launch import inspect_launch

    check_outputs(output, inputs=files)
    settings = scenario_keys(None, topology=topology, model=model) | ({"cluster.gpu": gpu} if gpu else {})
    options = LaunchOptions(settings=settings, additions=additions or (), version=framework_version)
    launch, facts = inspect_launch(files, options) or (None, inspect_files(files, gpu))
    if not launch and (output or gpu) and "topology" not in facts:
        raise InputError(f"--output and --gpu apply only to a cluster's listings, but this file is a {facts['kind']}")
    if not launch and (topology or model or additions or framework_version):
        raise InputError("--topology, --model, --with and --framework-version apply only to a launch line")
    if launch and output:
        plain_scenario(launch)  # A scenario file cannot hold the framework's own checks.
    if as_json:
        print_json({"format": 1} | facts)
    elif launch:
        print_inspection({key: facts[key] for key in ("kind", "lines", "notes") if key in facts})
        print_launch(launch)
    else:
        print_inspection(facts)
    if output:
        write_table(output, facts["scenario" if launch else "topology"])


def diagnose(
    logs: Annotated[list[Path], Argument(help="A failure log or a benchmark's output, or one such file per node.")],
    scenario: Annotated[str | None, Option(help="The scenario or the launch line that ran.")] = None,
    case: Annotated[str | None, Option(help="The case of the scenario that ran.")] = None,
    topology: Annotated[str | None, Option(help="A topology preset, a topology file or a cluster listing.")] = None,
    model: Annotated[str | None, Option(help="A model preset or a Hugging Face config.json.")] = None,
    ep: Annotated[int | None, Option(help="The EP size, which is the number of ranks.")] = None,
    tokens: Annotated[int | None, Option(help="The number of tokens per rank.")] = None,
    assignments: Assignments = None,
    additions: LaunchAdditions = None,
    framework_version: FrameworkVersion = None,
    calibration: CalibrationFile = None,
    as_json: Json = False,
) -> None:
    """Rank the likely causes of a failure, or check a benchmark's speed against its hardware."""
    with loading_modules(runs_only_epsim=True):
        from epsim.backends.run import check_arguments
        from epsim.formats.scenario import Scenario
        from epsim.report.diagnosis import print_diagnosis
        from epsim.studies.diagnose import diagnose as diagnose_logs

    if not scenario and len(logs) > 1 and logs[-1].suffix == ".toml":
        scenario = str(logs.pop())
    settings = scenario_keys(assignments, topology=topology, model=model, ep=ep, tokens=tokens, calibration=calibration)
    read = read_scenario_or_launch(scenario, settings, additions, framework_version)
    stated, launch = (read, None) if isinstance(read, Scenario) else (Scenario().override(settings), read)
    check_arguments(stated)
    if case is not None and case not in (cases := stated.cases()):
        raise InputError(f"--case {case!r}: the scenario has no such case. {did_you_mean(case, cases)}")
    diagnosis = diagnose_logs(logs, stated.cases()[case] if case else stated, launch)
    if as_json:
        print_json(diagnosis.model_dump())
    else:
        print_diagnosis(diagnosis)
    raise Exit(0 if diagnosis.verdict in ("healthy", "warnings") else 1)
