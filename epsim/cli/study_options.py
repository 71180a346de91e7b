"""What `epsim plan` and `epsim sweep` share: parsing lists of values, and messages about stopping and resuming."""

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

Scheduler = Annotated[str | None, Option(help="The address of a dask.distributed scheduler to run the simulations on.")]

_MAX_RANGE_LENGTH = 100_000
_INTERRUPTED_EXIT_STATUS = 130


def parse_list(arguments: list[str] | None) -> list[str]:
    """Returns the distinct values of a flag that may be repeated and may hold commas. `0..3` means `0,1,2,3`."""
    values: list[str] = []
    for value in (part.strip() for argument in arguments or () for part in argument.split(",")):
        if not (ends := re.fullmatch(r"(\d{1,18})\.\.(\d{1,18})", value)):
            values.append(value)
        elif 0 <= int(ends[2]) - int(ends[1]) < _MAX_RANGE_LENGTH:
            values += map(str, range(int(ends[1]), int(ends[2]) + 1))
        else:
            raise InputError(f"{value}: a range must go upwards, and may have at most {_MAX_RANGE_LENGTH:,} values")
    return list(dict.fromkeys(values))


def parse_counts(flag: str, arguments: list[str] | None) -> list[int]:
    """Returns the distinct whole numbers that a flag lists. `flag` is its name, for the error message."""
    values = parse_list(arguments)
    for value in values:
        # Refusing a leading zero catches a thousands separator, since 4,096 splits into 4 and 096.
        if not re.fullmatch(r"0|[1-9]\d{0,17}", value):
            raise InputError(f"{flag} {value!r}: expected whole numbers with commas between them, such as 128,4096")
    return list(dict.fromkeys(map(int, values)))


def parse_axes(flag: str, arguments: list[str] | None) -> dict[str, list[object]]:
    """Parses `KEY=A,B` arguments into the values of each key. `none` becomes None, which leaves the key unset."""
    values_by_key: dict[str, list[object]] = {}
    for argument in arguments or ():
        key, _, text = (part.strip() for part in argument.partition("="))
        if not (key and all(values := parse_list([text]))):
            raise InputError(f"{flag} {argument!r}: expected KEY=A,B, such as cluster.nic_gbit=400,200")
        if key in values_by_key:
            raise InputError(f"{flag}: {key} is given twice. Give it once, with commas between its values.")
        values_by_key[key] = [None if value == "none" else parse_settings([f"{key}={value}"])[key] for value in values]
    return values_by_key


@contextmanager
def announce(activity: str) -> Iterator[None]:
    """On a terminal, names the activity until a progress bar covers that line or the block ends."""
    if not sys.stderr.isatty():
        yield
        return
    print(f"{activity}...", end="\r", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        print(" " * len(f"{activity}..."), end="\r", file=sys.stderr, flush=True)


@contextmanager
def resumable_simulation_pool(scheduler: str | None) -> Iterator["SimulationPool"]:
    """Opens a `SimulationPool`, and tells the user when a study stops early or resumes."""
    from epsim.studies.parallel import WORKER_KILLED
    from epsim.studies.simulation_pool import simulation_pool

    with simulation_pool(scheduler) as pool:
        try:
            yield pool
        except KeyboardInterrupt:
            print(f"epsim: the study was interrupted. {_how_to_resume(pool)}", file=sys.stderr)
            raise typer.Exit(_INTERRUPTED_EXIT_STATUS) from None
        except BrokenExecutor:
            raise UnavailableError(f"{WORKER_KILLED}. {_how_to_resume(pool)}") from None
    if pool.num_resumed:
        print(f"epsim: reused {_format_count(pool.num_resumed)} from a study that was stopped.", file=sys.stderr)


def _how_to_resume(pool: "SimulationPool") -> str:
    return f"Run the same command to resume from {_format_count(len(pool.saved_files()))}."


def _format_count(num_results: int) -> str:
    return "1 saved result" if num_results == 1 else f"{num_results:,} saved results"
