"""Measures a GPU with plain streams of bytes, signals and empty launches. No dispatch or combine is among them."""

import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args

from epsim.errors import UnavailableError
from epsim.files import read_table, write_text
from epsim.gpu import backend
from epsim.gpu.folders import cache_dir, writing_to_cache
from epsim.gpu.machine import Machine
from epsim.gpu.trial import Point, Survey
from epsim.result import Phase
from epsim.schema import Count, Format, Positive, Table, blamed_on

Stream = Literal["copy", "read", "write"]

_NUM_RANKS = 8
_SIZES_BYTES = sorted([*(2**power for power in range(16, 31)), *(3 * 2**power for power in range(21, 26))])
"""Of all ranks together, and closest around the size of an L2 cache."""
_NUM_TURNS = 100


class GpuCalibration(Table):
    """Times are of the slowest rank, with all ranks on one GPU."""

    format: Format = 1
    machine: dict[str, Any]
    launch_us: dict[Count, Positive]
    """By the number of ranks: from their common start to the end of a kernel that does nothing."""
    signal_us: Positive
    """A fence, a store to a peer, and the peer's seeing it."""
    sizes_bytes: tuple[Count, ...]
    num_sms: tuple[Count, ...]
    stream_us: dict[Stream, tuple[tuple[Positive, ...], ...]]
    """[SMs][size]: from a kernel's start to its end, over the same bytes time after time."""

    def gbytes_s(self, kind: Stream) -> dict[int, float]:
        """By SMs, for the largest size. A copy's bytes count twice."""
        moved_bytes = self.sizes_bytes[-1] * (2 if kind == "copy" else 1)
        return {sms: moved_bytes / row[-1] / 1e3 for sms, row in zip(self.num_sms, self.stream_us[kind], strict=True)}


def calibrate(machine: Machine) -> GpuCalibration:
    """Of the first GPU. Raises `UnavailableError` if the micro-benchmarks cannot run."""
    machine = machine.first_gpu()
    [result] = backend.measure([survey(machine)], machine)
    if result.outcome != "ok":
        raise UnavailableError(f"The micro-benchmarks did not finish. {result.findings[0].message}")
    return tabulate(machine, result.phases)


def survey(machine: Machine) -> Survey:
    points = {"signal": Point(kind="ping_pong", count=_NUM_TURNS)}
    for num_ranks in _doubling(_NUM_RANKS):
        points[f"launch {num_ranks}"] = Point(kind="read", num_sms=machine.num_sms // _NUM_RANKS)
    for kind, num_sms, size_bytes in itertools.product(get_args(Stream), _sm_counts(machine), _SIZES_BYTES):
        points[f"{kind} {num_sms} {size_bytes}"] = Point(
            kind=kind, num_sms=num_sms // _NUM_RANKS, size_bytes=size_bytes // _NUM_RANKS
        )
    return Survey(ep=_NUM_RANKS, points=points)


def tabulate(machine: Machine, phases: Mapping[str, Phase]) -> GpuCalibration:
    sm_counts = _sm_counts(machine)
    return GpuCalibration.parse(
        {
            "machine": machine.description(),
            "launch_us": {num_ranks: phases[f"launch {num_ranks}"].time_us for num_ranks in _doubling(_NUM_RANKS)},
            "signal_us": (phases["signal"].kernel_us or 0) / _NUM_TURNS,
            "sizes_bytes": _SIZES_BYTES,
            "num_sms": sm_counts,
            "stream_us": {
                kind: [[phases[f"{kind} {sms} {size}"].kernel_us for size in _SIZES_BYTES] for sms in sm_counts]
                for kind in get_args(Stream)
            },
        }
    )


def path_for(machine: Machine) -> Path:
    """Where runs look for it."""
    return cache_dir() / "machines" / re.sub(r"[^\w.]+", "-", f"{machine.gpu_name} {machine.num_sms}.json".lower())


def save(calibration: GpuCalibration, path: Path) -> None:
    write_text(path, calibration.model_dump_json(indent=1) + "\n")


def keep(calibration: GpuCalibration, machine: Machine) -> Path:
    """Saves it where runs on that machine will find it."""
    path = path_for(machine)
    with writing_to_cache(path.parent):
        save(calibration, path)
    return path


def load(machine: Machine) -> GpuCalibration | None:
    if not (path := path_for(machine)).exists():
        return None
    table = read_table(path)
    with blamed_on(path):
        return GpuCalibration.parse(table)


def _sm_counts(machine: Machine) -> list[int]:
    return [_NUM_RANKS * share for share in _doubling(machine.num_sms // _NUM_RANKS)]


def _doubling(most: int) -> list[int]:
    return sorted({*(2**power for power in range(most.bit_length())), most})
