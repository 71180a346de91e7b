"""`epsim inspect` and `epsim diagnose`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from epsim._util.errors import InputError, suggestion
from epsim.cli.options import Assignments, CalibrationFile, Json, check_outputs, print_json, stated_scenario


def inspect(
    files: Annotated[list[Path], Argument(help="A file, or several listings of one cluster.")],
    gpu: Annotated[str | None, Option(help="The GPU model, where the listing does not name it.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Save a cluster as a topology file.")] = None,
    as_json: Json = False,
) -> None:
    """Tell a file's format, and show what was understood and what the file cannot say."""
    from epsim._util.files import rereadable, write_table
    from epsim.report.inspect_file import inspection
    from epsim.report.label_table import print_inspection

    check_outputs(output, inputs=files)
    with rereadable(files) as paths:
        facts = inspection(paths, gpu)
    if (output or gpu) and "topology" not in facts:
        raise InputError(f"--output and --gpu are for a cluster's listings, and this is a {facts['kind']}")
    if output:
        write_table(output, facts["topology"])
    if as_json:
        print_json({"format": 1} | facts)
    else:
        print_inspection(facts)


def diagnose(
    logs: Annotated[list[Path], Argument(help="A failure log or a benchmark's output; or one from each node.")],
    scenario: Annotated[str | None, Option(help="The scenario that ran: a file, or a shipped one's name.")] = None,
    case: Annotated[str | None, Option(help="Which case of the scenario ran.")] = None,
    topology: Annotated[str | None, Option(help="A preset, a topology file or a listing.")] = None,
    model: Annotated[str | None, Option(help="A preset or a Hugging Face config.json.")] = None,
    ep: Annotated[int | None, Option(help="The number of ranks.")] = None,
    tokens: Annotated[int | None, Option(help="Tokens on each rank.")] = None,
    assignments: Assignments = None,
    calibration: CalibrationFile = None,
    as_json: Json = False,
) -> None:
    """Rank the causes of a failure, or say whether a benchmark's figures are right for its hardware."""
    from epsim.report.diagnosis import print_diagnosis
    from epsim.studies import diagnose as diagnosing

    if not scenario and len(logs) > 1 and logs[-1].suffix == ".toml":
        scenario = str(logs.pop())
    stated = stated_scenario(
        scenario, assignments, topology=topology, model=model, ep=ep, tokens=tokens, calibration=calibration
    )
    if case is not None and case not in (cases := stated.cases()):
        raise InputError(f"--case {case!r}: the scenario has no such case. {suggestion(case, cases)}")
    diagnosis = diagnosing.diagnose(logs, stated.cases()[case] if case else stated)
    if as_json:
        print_json(diagnosis.model_dump())
    else:
        print_diagnosis(diagnosis)
    raise Exit(0 if diagnosis.verdict in ("healthy", "warnings") else 1)
