"""The `epsim inspect` and `epsim diagnose` commands, which read users' files and logs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from epsim._util.errors import InputError, did_you_mean
from epsim.cli.options import Assignments, CalibrationFile, Json, check_outputs, print_json, scenario_from_arguments


def inspect(
    files: Annotated[list[Path], Argument(help="A file, or several listings of one cluster.")],
    gpu: Annotated[str | None, Option(help="The GPU model, if the listing does not name it.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write the cluster to a topology file.")] = None,
    as_json: Json = False,
) -> None:
    """Detect a file's format, and show what epsim read from it and what it has to assume."""
    from epsim._util.toml_and_json import write_table
    from epsim.report.inspection import print_inspection
    from epsim.studies.inspect_files import inspect_files

    check_outputs(output, inputs=files)
    facts = inspect_files(files, gpu)
    if (output or gpu) and "topology" not in facts:
        raise InputError(f"--output and --gpu apply only to a cluster's listings, but this file is a {facts['kind']}")
    if as_json:
        print_json({"format": 1} | facts)
    else:
        print_inspection(facts)
    if output:
        write_table(output, facts["topology"])


def diagnose(
    logs: Annotated[list[Path], Argument(help="A failure log or a benchmark's output, or one such file per node.")],
    scenario: Annotated[str | None, Option(help="The scenario that ran, as a file or a shipped name.")] = None,
    case: Annotated[str | None, Option(help="The case of the scenario that ran.")] = None,
    topology: Annotated[str | None, Option(help="A topology preset, a topology file or a cluster listing.")] = None,
    model: Annotated[str | None, Option(help="A model preset or a Hugging Face config.json.")] = None,
    ep: Annotated[int | None, Option(help="The EP size, which is the number of ranks.")] = None,
    tokens: Annotated[int | None, Option(help="The number of tokens per rank.")] = None,
    assignments: Assignments = None,
    calibration: CalibrationFile = None,
    as_json: Json = False,
) -> None:
    """Rank the likely causes of a failure, or check a benchmark's speed against its hardware."""
    from epsim.report.diagnosis import print_diagnosis
    from epsim.studies.diagnose import diagnose as diagnose_logs

    if not scenario and len(logs) > 1 and logs[-1].suffix == ".toml":
        scenario = str(logs.pop())
    stated = scenario_from_arguments(
        scenario, assignments, topology=topology, model=model, ep=ep, tokens=tokens, calibration=calibration
    )
    if case is not None and case not in (cases := stated.cases()):
        raise InputError(f"--case {case!r}: the scenario has no such case. {did_you_mean(case, cases)}")
    diagnosis = diagnose_logs(logs, stated.cases()[case] if case else stated)
    if as_json:
        print_json(diagnosis.model_dump())
    else:
        print_diagnosis(diagnosis)
    raise Exit(0 if diagnosis.verdict in ("healthy", "warnings") else 1)
