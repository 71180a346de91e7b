"""Options and output that several commands share."""

import json
import tomllib
from pathlib import Path
from typing import Annotated

import typer

from epsim.errors import InputError

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
CalibrationFile = Annotated[
    Path | None, typer.Option("--calibration", help="A file from `epsim calibrate`, in place of the shipped one.")
]


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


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
