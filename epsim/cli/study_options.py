"""What `plan` and `sweep` share: lists of values, and a simulator that says what Ctrl-C has kept."""

import re
import sys
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from epsim._util.errors import InputError, UnavailableError
from epsim.cli.options import parse_settings

if TYPE_CHECKING:
    from epsim.studies.simulation_pool import SimulationPool

Scheduler = Annotated[str | None, Option(help="The address of a dask.distributed scheduler to run on.")]

_LONGEST_RANGE = 100_000
_INTERRUPTED = 130


def listed(given: list[str] | None) -> list[str]:
    """From a flag that is repeated, or has commas, or both. `0..3` is `0,1,2,3`."""
    values: list[str] = []
    for value in (part.strip() for text in given or () for part in text.split(",")):
        if not (ends := re.fullmatch(r"(\d{1,18})\.\.(\d{1,18})", value)):
            values.append(value)
        elif 0 <= int(ends[2]) - int(ends[1]) < _LONGEST_RANGE:
            values += map(str, range(int(ends[1]), int(ends[2]) + 1))
        else:
            raise InputError(f"{value}: a range goes upwards, and has at most {_LONGEST_RANGE:,} values")
    return list(dict.fromkeys(values))


def counts(flag: str, given: list[str] | None) -> list[int]:
    for value in (values := listed(given)):
        # A leading zero is what 4,096 splits into.
        if not re.fullmatch(r"0|[1-9]\d{0,17}", value):
            raise InputError(f"{flag} {value!r}: expected whole numbers with commas between them, such as 128,4096")
    return list(dict.fromkeys(map(int, values)))


def axes(flag: str, given: list[str] | None) -> dict[str, list[object]]:
    """`KEY=A,B`, where `none` leaves the key unstated."""
    found: dict[str, list[object]] = {}
    for text in given or ():
        key, _, values = (part.strip() for part in text.partition("="))
        if not (key and all(listed([values]))):
            raise InputError(f"{flag} {text!r}: expected KEY=A,B, such as cluster.nic_gbit=400,200")
        if key in found:
            raise InputError(f"{flag}: {key} is given twice; list its values with commas")
        found[key] = [
            None if value == "none" else parse_settings([f"{key}={value}"])[key] for value in listed([values])
        ]
    return found


@contextmanager
def simulating(scheduler: str | None) -> Iterator["SimulationPool"]:
    from epsim.studies.simulation_pool import simulation_pool

    with simulation_pool(scheduler) as study:
        try:
            yield study
        except KeyboardInterrupt:
            print(f"epsim: stopped, with {_points(len(study.kept))} kept. The same command resumes.", file=sys.stderr)
            raise typer.Exit(_INTERRUPTED) from None
        except BrokenExecutor:
            raise UnavailableError(
                f"a worker was killed, perhaps for want of memory, with {_points(len(study.kept))} kept. "
                "The same command resumes."
            ) from None
    if study.num_resumed:
        print(f"epsim: resumed {_points(study.num_resumed)} from a study that was stopped.", file=sys.stderr)


def _points(count: int) -> str:
    return f"{count:,} point{'s' * (count != 1)}"
