"""A benchmark's results as timers of the simulator, and as rows for a calibration."""

from dataclasses import dataclass
from statistics import median

from epsim.formats.result import Phase
from epsim.formats.scenario import Scenario
from epsim.inputs.readers.benchmark_log import Benchmark, Series
from epsim.inputs.readers.measurement_table import Measurement
from epsim.job.job import AnyJob
from epsim.job.topology.part_catalogue import gpu_called
from epsim.studies.diagnose.benchmark_scenario import implied_time_us

UNITS = {
    "gbytes_s": "GB/s",
    "rdma_gbytes_s": "GB/s (RDMA)",
    "nvl_gbytes_s": "GB/s (NVL)",
    "so_gbytes_s": "GB/s (SO)",
    "su_gbytes_s": "GB/s (SU)",
}
_WAITING = 1.3
"""Separate times that add up to this much more than the joint one are mostly the profiler's waiting."""


@dataclass(frozen=True, eq=False)
class Reading:
    series: Series
    timer: str
    """kernel or api, as in a table of measurements."""
    time_us: float
    has_rates: bool = True
    """The series' bandwidths divide by this time."""

    @property
    def name(self) -> str:
        return self.series.name + " with notify" * (not self.has_rates)

    def phases(self, phases: dict[str, Phase]) -> list[Phase]:
        return [phases[self.series.phase]] if self.series.phase in phases else list(phases.values())

    def predicted_us(self, phases: dict[str, Phase]) -> float:
        return sum((p.kernel_us if self.timer == "kernel" else p.time_us) or 0.0 for p in self.phases(phases))


def readings_of(benchmark: Benchmark, scenario: Scenario) -> list[Reading]:
    readings = []
    for series in benchmark.series.values():
        if " " in series.phase and any(" " not in other.phase for other in benchmark.series.values()):
            continue
        if kernel := series.values("kernel_us"):
            readings.append(Reading(series, "kernel", median(kernel.values())))
            if notify := series.values("notify_us"):
                readings.append(Reading(series, "api", readings[-1].time_us + median(notify.values()), has_rates=False))
        elif call := series.values("time_us"):
            readings.append(Reading(series, "api", median(call.values())))
        elif series.values("nvl_gbytes_s"):
            readings.append(Reading(series, "api", implied_time_us(series, scenario)))
    joint = [reading for reading in readings if reading.series.phase == "round_trip"]
    apart = sum(reading.time_us for reading in readings if reading not in joint)
    return joint if joint and apart > _WAITING * joint[0].time_us else readings


def row_of(reading: Reading, job: AnyJob, num_sms: int | None) -> Measurement:
    shape, topology, series = job.workload, job.topology, reading.series
    nics = len(set(topology.nics) - {None}) if topology.nvlink_domain_size < shape.ep else 0
    network = {
        "network": topology.hosts.network,
        "nic_gbit": topology.gbit_per_gpu * shape.ep / max(nics, 1),
        "nics_per_node": nics // topology.num_nodes,
    }
    return Measurement.parse(
        {key: getattr(shape, key) for key in ("mode", "ep", "tokens", "hidden", "experts", "topk", "routing")}
        | (network if nics else {})
        | {
            "id": f"{series.first.where} {reading.name}",
            "library": job.stack.library,
            "phase": series.phase.split()[-1],
            "timer": reading.timer,
            "gpu": (gpu_called(topology.gpu.name) or topology.gpu.name).upper(),
            "gpus_per_node": shape.ep // topology.num_nodes,
            "nvlink_domain": topology.nvlink_domain_size,
            "ll_uses_nvlink": getattr(job.options, "allow_nvlink_for_low_latency_mode", True),
            "topk_groups": shape.topk_groups if shape.topk_groups < shape.groups else None,
            "dtype": "bf16" if series.phase.endswith("combine") else series.dtype or "fp8",
            "num_sms": num_sms,
            "measured_us": reading.time_us,
        }
    )
