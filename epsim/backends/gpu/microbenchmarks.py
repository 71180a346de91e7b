"""Times plain copies, reads, writes, sums, signals and empty launches on a GPU, for `epsim calibrate --backend gpu`."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import get_args

from epsim._util.cache_dir import cache_dir, lock_cache_folder
from epsim._util.errors import UnavailableError
from epsim._util.write_output import write_text
from epsim.backends.gpu import run_trials
from epsim.backends.gpu.machine import Machine
from epsim.backends.gpu.rank_messages import Microbenchmark, MicrobenchmarkSet
from epsim.formats.gpu_calibration import SUM_BYTES, GpuCalibration, MemoryAccess
from epsim.formats.result import Phase

_RANKS = (2, 4, 8)
_SIZES_BYTES = sorted([*(2**power for power in range(16, 31)), *(3 * 2**power for power in range(21, 26))])
"""The bytes of all ranks together. The sizes are closest together around that of an L2 cache."""
_TERMS = (1, 2, 4, 8)
_NUM_SIGNALS = 100


def calibrate(machine: Machine) -> GpuCalibration:
    """Measures the first GPU. Raises `UnavailableError` if the micro-benchmarks cannot run."""
    machine = machine.first_gpu()
    results = run_trials.measure(microbenchmark_sets(machine), machine)
    for result in results:
        if result.outcome != "ok":
            raise UnavailableError(f"The micro-benchmarks did not finish. {result.findings[0].message}")
    return tabulate(machine, [result.phases for result in results])


def microbenchmark_sets(machine: Machine) -> list[MicrobenchmarkSet]:
    """Returns a set for each number of ranks. The memory benchmarks run only with the most ranks."""
    points = {
        ep: {
            "launch": Microbenchmark(kind="read", num_sms=machine.sms_per_rank(ep)),
            "rendezvous": Microbenchmark(kind="rendezvous", num_sms=machine.sms_per_rank(ep)),
            "signal": Microbenchmark(kind="ping_pong", count=_NUM_SIGNALS),
        }
        for ep in _RANKS
    }
    ep = _RANKS[-1]
    for kind, num_sms, size_bytes in itertools.product(get_args(MemoryAccess), _sm_counts(machine), _SIZES_BYTES):
        points[ep][f"{kind} {num_sms} {size_bytes}"] = Microbenchmark(
            kind=kind, num_sms=num_sms // ep, size_bytes=size_bytes // ep
        )
    points[ep] |= {
        f"sum {terms}": Microbenchmark(kind="sum", size_bytes=SUM_BYTES // ep, count=terms) for terms in _TERMS
    }
    return [MicrobenchmarkSet(ep=ep, points=points[ep]) for ep in _RANKS]


def tabulate(machine: Machine, timed: Sequence[Mapping[str, Phase]]) -> GpuCalibration:
    """`timed` holds the times of each set from `microbenchmark_sets`, by name."""
    sm_counts, memory_times = _sm_counts(machine), timed[-1]
    sharing = {
        ep: {
            "launch_us": points["launch"].time_us,
            "rendezvous_us": points["rendezvous"].time_us,
            "signal_us": (points["signal"].kernel_us or 0) / _NUM_SIGNALS,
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
                kind: [[memory_times[f"{kind} {sms} {size}"].kernel_us for size in _SIZES_BYTES] for sms in sm_counts]
                for kind in get_args(MemoryAccess)
            },
            "sum_us": {terms: memory_times[f"sum {terms}"].kernel_us for terms in _TERMS},
        }
    )


def cache_path(machine: Machine) -> Path:
    """Returns the file in which runs on this GPU model look for its calibration."""
    return cache_dir() / "machines" / re.sub(r"[^\w.]+", "-", f"{machine.gpu_name} {machine.num_sms}.json".lower())


def save(calibration: GpuCalibration, path: Path) -> None:
    write_text(path, calibration.model_dump_json(indent=1) + "\n")


def save_to_cache(calibration: GpuCalibration, machine: Machine) -> Path:
    """Saves the calibration where runs on that machine will find it, and returns the path."""
    path = cache_path(machine)
    with lock_cache_folder(path.parent):
        save(calibration, path)
    return path


def load(machine: Machine) -> GpuCalibration | None:
    path = cache_path(machine)
    return GpuCalibration.read(path) if path.exists() else None


def _sm_counts(machine: Machine) -> list[int]:
    """Returns SM counts that double from one per rank up to the whole GPU."""
    ep = _RANKS[-1]
    most = machine.sms_per_rank(ep)
    return [ep * share for share in sorted({*(2**power for power in range(most.bit_length())), most})]
