"""Times plain copies, reads, writes, sums, signals and empty launches on a GPU, for `epsim calibrate --backend gpu`.

The times scale the simulator's constants from the H100 on which they were fitted to this GPU.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import get_args

from epsim._util import shipped_paths
from epsim._util.cache_dir import cache_dir, lock_cache_folder
from epsim._util.errors import UnavailableError
from epsim._util.write_output import write_text
from epsim.backends.gpu import run_trials
from epsim.backends.gpu.machine import Machine
from epsim.backends.gpu.rank_messages import Microbenchmark, MicrobenchmarkSet
from epsim.formats.calibration import SCALED_TO_GPU
from epsim.formats.gpu_calibration import SUM_BYTES, GpuCalibration, MemoryAccess
from epsim.formats.result import Phase
from epsim.job.job import AnyJob
from epsim.job.time_model_constants import FOLLOWERS, GpuCost
from epsim.job.topology import part_catalogue

_RANKS = (2, 4, 8)
_SIZES_BYTES = sorted([*(2**power for power in range(16, 31)), *(3 * 2**power for power in range(21, 26))])
"""The bytes of all ranks together. The sizes are closest together around that of an L2 cache."""
_TERMS = (1, 2, 4, 8)
_NUM_SIGNALS = 100
_REFERENCE_GPU = "h100"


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


def apply_to_job(job: AnyJob, machine: Machine) -> AnyJob:
    """Returns the job with its constants scaled to this machine's GPU. Its prediction says so in an evidence note.

    The job is unchanged if this GPU has no calibration, if the job is on another model of GPU, or if its scenario
    names a calibration of its own. Constants that were fitted for Blackwell alone keep their values.
    """
    gpu, match = job.topology.gpu, part_catalogue.match_shipped_gpu
    is_this_gpu = gpu.name == machine.gpu_name or match(gpu.name) == (match(machine.gpu_name) or "")
    is_calibrated = job.stated.calibration or SCALED_TO_GPU in job.calibration.fitted_on
    if is_calibrated or not is_this_gpu or not (measured := load(machine)):
        return job
    reference_gpu = part_catalogue.load_gpu(_REFERENCE_GPU)
    reference = _costs(GpuCalibration.read(shipped_paths.MICROBENCHMARKS), reference_gpu.hbm_gbytes_s)
    costs, constants = _costs(measured, gpu.hbm_gbytes_s), dict(job.calibration.constants)
    for follower in FOLLOWERS.values():
        assert follower.follows
        constant, ratio = follower.on(reference_gpu.family), costs[follower.follows] / reference[follower.follows]
        constants[constant.name] = constants.get(constant.name, constant.initial) * ratio**constant.power
    changes = {"constants": constants, "fitted_on": (*job.calibration.fitted_on, SCALED_TO_GPU)}
    return replace(job, calibration=job.calibration.model_copy(update=changes))


def _costs(measured: GpuCalibration, hbm_gbytes_s: float) -> dict[GpuCost, float]:
    """Returns numbers that grow with the time that each thing takes. Only their ratios between GPUs have a meaning."""
    copy_gbytes_s, fewest_sms = measured.gbytes_s("copy"), min(measured.num_sms)
    return {
        "hbm_copy": hbm_gbytes_s / max(copy_gbytes_s.values()),
        "sm_copy": fewest_sms / copy_gbytes_s[fewest_sms],
        # A sum of one term waits for each load before it starts the next.
        "load": measured.sum_us[min(measured.sum_us)] * fewest_sms,
        "signal": fmean(costs.signal_us for costs in measured.sharing.values()),
        "shared_launch": fmean(costs.launch_us / ranks for ranks, costs in measured.sharing.items()),
    }


def _sm_counts(machine: Machine) -> list[int]:
    """Returns SM counts that double from one per rank up to the whole GPU."""
    ep = _RANKS[-1]
    most = machine.sms_per_rank(ep)
    return [ep * share for share in sorted({*(2**power for power in range(most.bit_length())), most})]
