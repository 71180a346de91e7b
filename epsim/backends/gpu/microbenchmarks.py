"""Measures a GPU with plain streams of bytes, signals and empty launches. No dispatch or combine is among them."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from epsim._util.cache_dir import cache_dir, writing_to_cache
from epsim._util.errors import UnavailableError
from epsim._util.files import read_table, write_text
from epsim.backends.gpu import run_trials
from epsim.backends.gpu.machine import Machine
from epsim.backends.gpu.rank_messages import Microbenchmark, MicrobenchmarkSet
from epsim.formats.result import Phase
from epsim.formats.validation import Count, Format, Positive, StrictModel, error_context

Stream = Literal["copy", "read", "write"]

SUM_BYTES = 2**26
"""What the terms of a timed sum hold together."""
_RANKS = (2, 4, 8)
_SIZES_BYTES = sorted([*(2**power for power in range(16, 31)), *(3 * 2**power for power in range(21, 26))])
"""Of all ranks together, and closest around the size of an L2 cache."""
_TERMS = (1, 2, 4, 8)
_NUM_TURNS = 100


class Sharing(StrictModel):
    """Costs that grow with the number of ranks on the GPU. MPS starts their kernels one after another."""

    launch_us: Positive
    """From the ranks' common start to the end of a kernel that does nothing."""
    rendezvous_us: Positive
    """The same for a kernel in which every block hears from every rank."""
    signal_us: Positive
    """A fence, a store to a peer, and the peer's seeing it."""


class GpuCalibration(StrictModel):
    """Times are of the slowest rank, with all ranks on one GPU."""

    format: Format = 1
    machine: dict[str, Any]
    sharing: dict[Count, Sharing]
    """By the number of ranks."""
    sizes_bytes: tuple[Count, ...]
    num_sms: tuple[Count, ...]
    stream_us: dict[Stream, tuple[tuple[Positive, ...], ...]]
    """[SMs][size]: from a kernel's start to its end, over the same bytes time after time."""
    sum_us: dict[Count, Positive]
    """By the number of terms: adding `SUM_BYTES` of BF16 on the fewest SMs."""

    def gbytes_s(self, kind: Stream) -> dict[int, float]:
        """By SMs, for the largest size. A copy's bytes count twice."""
        moved_bytes = self.sizes_bytes[-1] * (2 if kind == "copy" else 1)
        return {sms: moved_bytes / row[-1] / 1e3 for sms, row in zip(self.num_sms, self.stream_us[kind], strict=True)}


def calibrate(machine: Machine) -> GpuCalibration:
    """Of the first GPU. Raises `UnavailableError` if the micro-benchmarks cannot run."""
    machine = machine.first_gpu()
    results = run_trials.measure(surveys(machine), machine)
    for result in results:
        if result.outcome != "ok":
            raise UnavailableError(f"The micro-benchmarks did not finish. {result.findings[0].message}")
    return tabulate(machine, [result.phases for result in results])


def surveys(machine: Machine) -> list[MicrobenchmarkSet]:
    """One for each number of ranks. The streams run with the most."""
    points = {
        ep: {
            "launch": Microbenchmark(kind="read", num_sms=machine.sms_per_rank(ep)),
            "rendezvous": Microbenchmark(kind="rendezvous", num_sms=machine.sms_per_rank(ep)),
            "signal": Microbenchmark(kind="ping_pong", count=_NUM_TURNS),
        }
        for ep in _RANKS
    }
    ep = _RANKS[-1]
    for kind, num_sms, size_bytes in itertools.product(get_args(Stream), _sm_counts(machine), _SIZES_BYTES):
        points[ep][f"{kind} {num_sms} {size_bytes}"] = Microbenchmark(
            kind=kind, num_sms=num_sms // ep, size_bytes=size_bytes // ep
        )
    points[ep] |= {
        f"sum {terms}": Microbenchmark(kind="sum", size_bytes=SUM_BYTES // ep, count=terms) for terms in _TERMS
    }
    return [MicrobenchmarkSet(ep=ep, points=points[ep]) for ep in _RANKS]


def tabulate(machine: Machine, timed: Sequence[Mapping[str, Phase]]) -> GpuCalibration:
    """`timed` holds each survey's points."""
    sm_counts, streams = _sm_counts(machine), timed[-1]
    sharing = {
        ep: {
            "launch_us": points["launch"].time_us,
            "rendezvous_us": points["rendezvous"].time_us,
            "signal_us": (points["signal"].kernel_us or 0) / _NUM_TURNS,
        }
        for ep, points in zip(_RANKS, timed, strict=True)
    }
    return GpuCalibration.parse(
        {
            "machine": machine.description(),
            "sharing": sharing,
            "sizes_bytes": _SIZES_BYTES,
            "num_sms": sm_counts,
            "stream_us": {
                kind: [[streams[f"{kind} {sms} {size}"].kernel_us for size in _SIZES_BYTES] for sms in sm_counts]
                for kind in get_args(Stream)
            },
            "sum_us": {terms: streams[f"sum {terms}"].kernel_us for terms in _TERMS},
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
    with error_context(path):
        return GpuCalibration.parse(table)


def _sm_counts(machine: Machine) -> list[int]:
    """Doubling from one for each rank, up to all that they can share."""
    ep = _RANKS[-1]
    most = machine.sms_per_rank(ep)
    return [ep * share for share in sorted({*(2**power for power in range(most.bit_length())), most})]
