"""The command-line options that several commands share, with the code that parses and checks them."""

import json
import sys
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from epsim._util.errors import InputError
from epsim._util.user_paths import STANDARD_STREAM, expand_user, path_exists
from epsim._util.write_output import check_writable, reserve_stdout, write_stdout

if TYPE_CHECKING:
    from epsim.backends.case_runner import CaseRunner
    from epsim.formats.scenario import Scenario
    from epsim.inputs.launch import LaunchFile

_LAUNCH_FILE_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".yaml", ".yml", ".log", ".md")
_KEYS_OF_JOB = {"cluster", "stack", "workload", "fault", "calibration"}
_SCENARIO_KEY_BY_FLAG = {
    "topology": "cluster.topology",
    "library": "stack.library",
    "model": "workload.model",
    "mode": "workload.mode",
    "ep": "workload.ep",
    "tokens": "workload.tokens",
    "calibration": "calibration",
    "schedules": "schedules",
}


def _reserve_stdout_for_json(is_requested: bool) -> bool:
    if is_requested:
        reserve_stdout(for_json=True)
    return is_requested


Json = Annotated[
    bool, typer.Option("--json", callback=_reserve_stdout_for_json, help="Print one JSON object and nothing else.")
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set any scenario key, such as stack.nccl=2.32.3."),
]
CalibrationFile = Annotated[
    Path | None,
    typer.Option("--calibration", help="Use this file from `epsim calibrate` in place of the shipped calibration."),
]
ProtocolName = Annotated[
    str | None,
    typer.Option("--protocol", metavar="MODULE:FUNCTION", help="Run a protocol of your own in place of the library."),
]
LaunchAdditions = Annotated[
    list[str] | None,
    typer.Option("--with", metavar="FLAGS|NAME=VALUE", help="Add flags to a launch line, or set one of its variables."),
]
FrameworkVersion = Annotated[
    str | None, typer.Option("--framework-version", help="The version of a launch line's framework.")
]
ReportFile = Annotated[Path | None, typer.Option("--report", help="Write a self-contained HTML report to this file.")]
CsvFile = Annotated[
    Path | None, typer.Option("--csv", help="Write the results to this CSV file, or - for standard output.")
]


def print_json(document: object) -> None:
    write_stdout(json.dumps(document, indent=2))


def parse_settings(assignments: list[str]) -> dict[str, object]:
    """Parses `KEY=VALUE` arguments. A value is read as TOML if it is valid TOML, and as text otherwise."""
    settings: dict[str, object] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (key and equals):
            raise InputError(f"--set {assignment!r}: expected KEY=VALUE, such as stack.nccl=2.32.3")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        # A float stays text, so that the version 3.10 keeps its zero. A numeric key converts the text later.
        settings[key.strip()] = text if isinstance(value, float) else value
    return settings


def scenario_keys(assignments: list[str] | None, **flags: object) -> dict[str, object]:
    """Returns the scenario keys that the flags and then the `--set` arguments give."""
    settings = {_SCENARIO_KEY_BY_FLAG[flag]: value for flag, value in flags.items() if value is not None}
    return settings | parse_settings(assignments or [])


def read_scenario_or_launch(
    name: str | None, settings: dict[str, object], additions: list[str] | None = None, version: str | None = None
) -> "Scenario | LaunchFile":
    """Loads the named scenario or launch lines, or starts from an empty scenario, and applies the settings."""
    from epsim.formats.scenario import Scenario, load
    from epsim.formats.scenario_lookup_and_paths import find_scenario
    from epsim.formats.validation import error_context

    path = None if name is None else find_scenario(name)
    try:
        stated = load(path) if path else Scenario()
    except InputError:
        from epsim.inputs.launch import LaunchOptions, read_launch

        options = LaunchOptions(settings=settings, additions=additions or (), version=version)
        if path and path.suffix != ".toml" and (launch := read_launch(path, options)):
            return launch
        if path and path.suffix in _LAUNCH_FILE_SUFFIXES:
            frameworks = "SGLang, vLLM, TensorRT-LLM or Megatron-LM"
            raise InputError(f"{path}: this is not a scenario, and it has no launch line of {frameworks}") from None
        raise
    if additions or version:
        raise InputError("--with and --framework-version apply only to a file that holds a launch line")
    with error_context(name):
        return stated.override(settings)


def scenario_from_arguments(name: str | None, assignments: list[str] | None, **flags: object) -> "Scenario":
    """Returns the scenario for a command that has no use for a framework's own checks."""
    return plain_scenario(read_scenario_or_launch(name, scenario_keys(assignments, **flags)))


def plain_scenario(stated: "Scenario | LaunchFile") -> "Scenario":
    """Returns a launch's scenario, unless its framework would refuse to start. What it leaves out goes to stderr."""
    from epsim.formats.scenario import Scenario
    from epsim.report.console import printable

    if isinstance(stated, Scenario):
        return stated
    scenario = stated.runnable_scenario()
    if stated.refusal:
        raise InputError(f"the launch line does not start: {stated.refusal.message}. {stated.refusal.fix}")
    for server in stated.servers:
        notes = [*server.deployment.assumed, *(finding.message for finding in server.deployment.findings)]
        notes += [f"not understood: {', '.join(server.not_understood)}"] if server.not_understood else []
        for note in filter(None, (*notes, server.deployment.not_modelled)):
            print(printable(f"epsim: {server.where}: {note}"), file=sys.stderr)
    return scenario


def find_changed_cases(runner: "CaseRunner", name: str | None, protocol: str | None) -> list[str]:
    """Returns the cases that miss the file's own `[expect]` after the command line has changed what they run."""
    from epsim.backends.case_runner import UNNAMED
    from epsim.backends.run import needed_protocol
    from epsim.formats.scenario import Scenario

    if not (missed := [case for case in runner.chosen if runner.cases[case].expect and runner.unmet(case)]):
        return []
    if not isinstance(file := read_scenario_or_launch(name, {}), Scenario):
        return []
    written_cases = file.cases() or {UNNAMED: file}

    def is_changed(written: Scenario, stated: Scenario) -> bool:
        if written.model_dump(include={"expect"}) != stated.model_dump(include={"expect"}):
            return False
        is_other_protocol = needed_protocol(written) not in (None, protocol)
        return is_other_protocol or written.model_dump(include=_KEYS_OF_JOB) != stated.model_dump(include=_KEYS_OF_JOB)

    return [case for case in missed if case in written_cases and is_changed(written_cases[case], runner.cases[case])]


def check_outputs(*paths: Path | None, inputs: object = ()) -> None:
    """Raises `InputError` if an output cannot be written, is given twice, or would overwrite an input.

    Call it before the work starts, so that no work is lost. `inputs` may hold file names at any depth of nesting.
    """
    outputs = {expand_user(path).resolve(): path for path in paths if path}
    for output in outputs.values():
        check_writable(output)
    if len(outputs) < sum(map(bool, paths)):
        raise InputError("two outputs name the same file. Give each output its own file.")
    if STANDARD_STREAM in paths:
        reserve_stdout(for_json=False)
        del outputs[STANDARD_STREAM.resolve()]
    if not outputs:
        return
    for name in _find_paths(inputs):
        if path_exists(name) and (path := outputs.get(expand_user(name).resolve())):
            raise InputError(f"{path}: this is the input. Write the output to another file.")


def _find_paths(value: object) -> Iterator[Path]:
    """Yields every string or path in nested mappings and sequences, since any of them may name a file."""
    if isinstance(value, str | Path):
        yield Path(value)
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _find_paths(each)
