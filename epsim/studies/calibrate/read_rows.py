"""Reads the rows that `epsim calibrate` fits to, from a table of measurements or from a benchmark's log."""

from pathlib import Path

from epsim._util.errors import InputError
from epsim.formats.scenario import Scenario
from epsim.inputs.readers.benchmark_log import read_benchmark
from epsim.inputs.readers.csv_table import UnusedColumnsHandler
from epsim.inputs.readers.measurement_table import Measurement, read_measurements
from epsim.inputs.readers.nccl_tests import read_nccl_tests
from epsim.inputs.resolve import resolve
from epsim.studies.diagnose.benchmark_scenario import infer_benchmark_scenario
from epsim.studies.diagnose.benchmark_timings import collect_timings, to_measurement


def read_calibration_rows(path: Path, stated: Scenario, on_unused: UnusedColumnsHandler = None) -> list[Measurement]:
    """`stated` gives the hardware that a benchmark ran on, and must be empty for a table. Raises `InputError`."""
    benchmark = read_benchmark([path])
    if not benchmark.script:
        if read_nccl_tests([path]):
            raise InputError(f"{path}: epsim does not fit nccl-tests' output; `epsim diagnose` compares it")
        if stated != Scenario():
            raise InputError(f"{path} has no benchmark result, and --topology and --set are only for a benchmark's log")
        return read_measurements(path, on_unused)
    if not benchmark.script.can_calibrate:
        raise InputError(f"{path}: the {benchmark.test} benchmark has no constants to fit")
    if stated.cluster.topology is None:
        raise InputError(
            f"{path}: a log does not name its hardware, and a fit to the wrong hardware would mislead; give --topology"
        )
    scenario = infer_benchmark_scenario(benchmark, stated).scenario
    job, timings = resolve(scenario), collect_timings(benchmark, scenario)
    return [to_measurement(timing, benchmark, job) for timing in timings if not timing.adds_notify]
