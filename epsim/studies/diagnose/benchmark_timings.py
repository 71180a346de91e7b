"""Turns a benchmark's results into times that compare with the simulator's, and into rows for a calibration."""

from dataclasses import dataclass
from statistics import median
from typing import Literal

from epsim import libraries
from epsim._util.errors import InputError
from epsim.formats.result import Phase
from epsim.formats.scenario import Scenario
from epsim.inputs.readers.benchmark_log import BenchmarkLog
from epsim.inputs.readers.measurement_table import Measurement
from epsim.inputs.resolve import resolve
from epsim.job.job import AnyJob
from epsim.job.topology.part_catalogue import match_shipped_gpu
from epsim.libraries.benchmark_format import BenchmarkFormat, ResultSeries

_MAX_SEPARATE_OVER_ROUND_TRIP = 1.3
"""Separate times that add up to more than this multiple of the round trip are mostly waiting under the profiler."""


@dataclass(frozen=True, eq=False)
class BenchmarkTiming:
    """One time from a benchmark, as the median over its ranks."""

    series: ResultSeries
    timer: Literal["kernel", "api"]
    """Whether the time is that of the main kernel or of the whole call, as in a table of measurements."""
    time_us: float
    adds_notify: bool = False
    """Whether this is the sum of the notify and kernel times. The series' bandwidths do not refer to that sum."""

    @property
    def name(self) -> str:
        return f"{self.series.name} with notify" if self.adds_notify else self.series.name

    def covered_phases(self, phases: dict[str, Phase]) -> list[Phase]:
        """Returns the predicted phase that has the series' name, or all of them for a round trip."""
        return [phases[self.series.phase]] if self.series.phase in phases else list(phases.values())

    def predicted_us(self, phases: dict[str, Phase]) -> float:
        covered = self.covered_phases(phases)
        return sum((phase.kernel_us if self.timer == "kernel" else phase.time_us) or 0.0 for phase in covered)


def find_benchmark_format(benchmark: BenchmarkLog) -> BenchmarkFormat:
    """Returns the `Library.benchmarks` of the library whose results the log has."""
    declared = libraries.find(benchmark.library).benchmarks
    assert declared
    return declared


def collect_timings(benchmark: BenchmarkLog, scenario: Scenario) -> list[BenchmarkTiming]:
    """Returns the times that can be compared with a prediction. Raises `InputError` if one cannot be derived."""
    all_series = benchmark.series.values()
    # Variants such as "cached dispatch" are used only if the log has no plain call.
    plain_series = [series for series in all_series if " " not in series.phase]
    timings = []
    for series in plain_series or all_series:
        if kernel_us := series.values("kernel_us"):
            timings.append(BenchmarkTiming(series, "kernel", median(kernel_us.values())))
            if notify_us := series.values("notify_us"):
                total_us = timings[-1].time_us + median(notify_us.values())
                timings.append(BenchmarkTiming(series, "api", total_us, adds_notify=True))
        elif call_us := series.values("time_us"):
            timings.append(BenchmarkTiming(series, "api", median(call_us.values())))
        elif benchmark.script and benchmark.script.implied_time_us:
            implied_us = benchmark.script.implied_time_us(series, resolve(scenario))
            if implied_us is None:
                raise InputError(f"{series.where}: the result has no time, and none follows from the scenario")
            timings.append(BenchmarkTiming(series, "api", implied_us))
    round_trip = [timing for timing in timings if timing.series.phase == "round_trip"]
    separate_us = sum(timing.time_us for timing in timings if timing not in round_trip)
    return round_trip if round_trip and separate_us > _MAX_SEPARATE_OVER_ROUND_TRIP * round_trip[0].time_us else timings


def to_measurement(timing: BenchmarkTiming, benchmark: BenchmarkLog, job: AnyJob) -> Measurement:
    """Returns the timing as a row of a table of measurements. `job` is what the benchmark ran."""
    workload, topology, series = job.workload, job.topology, timing.series
    row = {key: getattr(workload, key) for key in ("mode", "ep", "tokens", "hidden", "experts", "topk", "routing")}
    if topology.nvlink_domain_size < workload.ep and (num_nics := len(set(topology.nics) - {None})):
        row |= {
            "network": topology.hosts.network,
            "nic_gbit": topology.gbit_per_gpu * workload.ep / num_nics,
            "nics_per_node": num_nics // topology.num_nodes,
        }
    for column, option in find_benchmark_format(benchmark).option_columns.items():
        row[column] = getattr(job.options, option)
    if topology.num_nodes == 1 and (chunks := series.values("nvl_chunk")):
        row["nvl_chunk_tokens"] = int(max(chunks.values()))  # Each series has its own best chunk size.
    row |= {
        "id": f"{series.where} {timing.name}",
        "library": job.stack.library,
        "phase": series.phase.split()[-1],
        "timer": timing.timer,
        "gpu": (match_shipped_gpu(topology.gpu.name) or topology.gpu.name).upper(),
        "gpus_per_node": workload.ep // topology.num_nodes,
        "nvlink_domain": topology.nvlink_domain_size,
        "topk_groups": workload.topk_groups if workload.topk_groups < workload.groups else None,
        "dtype": "bf16" if series.phase.endswith("combine") else series.dtype or "fp8",
        "num_sms": benchmark.settings.get("sms"),
        "measured_us": timing.time_us,
    }
    return Measurement.parse(row)
