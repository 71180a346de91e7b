"""Options and output that several commands share."""

import json
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from epsim._util.errors import InputError

if TYPE_CHECKING:
    from epsim.formats.scenario import Scenario

_KEY_OF_FLAG = {
    "topology": "cluster.topology",
    "library": "stack.library",
    "model": "workload.model",
    "mode": "workload.mode",
    "ep": "workload.ep",
    "tokens": "workload.tokens",
    "calibration": "calibration",
    "schedules": "schedules",
}

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any scenario key, such as stack.nccl=2.32.3.")
]
CalibrationFile = Annotated[
    Path | None, typer.Option("--calibration", help="A file from `epsim calibrate`, in place of the shipped one.")
]
ReportFile = Annotated[Path | None, typer.Option("--report", help="Write one offline HTML page.")]
CsvFile = Annotated[Path | None, typer.Option("--csv", help="Write the table for a spreadsheet.")]


def print_json(document: object) -> None:
    from epsim._util.files import write_stdout

    write_stdout(json.dumps(document, indent=2))


def parse_settings(assignments: list[str]) -> dict[str, object]:
    """`KEY=VALUE` pairs. A value is TOML if it can be, and text otherwise."""
    settings: dict[str, object] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (key and equals):
            raise InputError(f"--set {assignment!r}: expected KEY=VALUE, such as stack.nccl=2.32.3")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        # As text, the version 3.10 keeps its zero, and a key that wants a number still reads it.
        settings[key.strip()] = text if isinstance(value, float) else value
    return settings


def stated_scenario(name: str | None, assignments: list[str] | None, **flags: object) -> "Scenario":
    """The named scenario, or an empty one, under the command line's settings."""
    from epsim.formats.scenario import Scenario, find_scenario, load
    from epsim.formats.validation import error_context

    settings = {_KEY_OF_FLAG[flag]: value for flag, value in flags.items() if value is not None}
    settings |= parse_settings(assignments or [])
    stated = Scenario() if name is None else load(find_scenario(name))
    with error_context(name):
        return stated.override(settings)


def check_outputs(*paths: Path | None, inputs: object = ()) -> None:
    """Before the work, and not after it. None may replace a file that is named anywhere in `inputs`."""
    from epsim._util.files import check_writable, exists, expanded

    given = {expanded(path).resolve(): path for path in paths if path}
    for output in given.values():
        check_writable(output)
    if len(given) < sum(map(bool, paths)):
        raise InputError("two outputs have the same file; give each its own")
    for name in _names(inputs) if given else ():
        if exists(name) and (path := given.get(expanded(name).resolve())):
            raise InputError(f"{path}: this is the input; write the output to another file")


def _names(value: object) -> Iterator[Path]:
    if isinstance(value, str | Path):
        yield Path(value)
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _names(each)
