"""From a run's logs to why it failed, or to whether it is as fast as it should be."""

from collections.abc import Sequence
from pathlib import Path

from epsim._util.errors import InputError
from epsim.backends.run import run
from epsim.formats.scenario import Scenario
from epsim.inputs.readers.benchmark_log import read_benchmark
from epsim.inputs.readers.measurement_table import Measurement, read_measurements
from epsim.inputs.resolve import resolve
from epsim.studies.diagnose.benchmark_scenario import setting_of
from epsim.studies.diagnose.benchmark_speed import diagnose_speed
from epsim.studies.diagnose.benchmark_timings import readings_of, row_of
from epsim.studies.diagnose.diagnosis import Diagnosis
from epsim.studies.diagnose.failure_causes import diagnose_failure
from epsim.studies.diagnose.log_scan import scan

__all__ = ["Diagnosis", "diagnose", "measurements"]


def diagnose(logs: Sequence[Path], scenario: Scenario | None = None) -> Diagnosis:
    """`logs` are of one run, such as one from each node. Raises `InputError`."""
    stated = scenario or Scenario()
    if stated.case:
        raise InputError(f"the scenario has cases; name the one that ran with --case: {', '.join(stated.cases())}")
    is_whole = stated.cluster.topology is not None and bool(stated.workload.model or stated.workload.hidden)
    found = scan(logs, library=stated.stack.library, ep=stated.workload.ep)
    failure = diagnose_failure(found, None)
    if failure.verdict != "failed" and found.benchmark.test:
        found.benchmark.check()
        speed = diagnose_speed(found.benchmark, stated)
        if found.error:
            verdict = "unknown" if speed.verdict == "healthy" else speed.verdict
            speed = speed.model_copy(update={"verdict": verdict, "summary": f"{speed.summary}; then {failure.summary}"})
        return speed.model_copy(update={"warnings": failure.warnings})
    if failure.verdict == "unknown" and not found.error and found.benchmark.notes:
        raise InputError(f"{found.benchmark.notes[0]}; there is no whole one")
    if is_whole:
        failure = diagnose_failure(found, run(stated))
    notes = found.benchmark.notes + ["it printed benchmark results before it failed"] * bool(found.benchmark.test)
    return failure.model_copy(update={"notes": (*failure.notes, *notes)})


def measurements(path: Path, stated: Scenario) -> list[Measurement]:
    """The rows of a table of measurements, or of a benchmark's log that ran on `stated`. Raises `InputError`."""
    benchmark = read_benchmark([path])
    if not benchmark.test:
        if stated != Scenario():
            raise InputError(f"{path} has no benchmark result, and --topology and --set are for a benchmark's log")
        return read_measurements(path)
    if benchmark.test == "engram":
        raise InputError(f"{path}: an Engram fetch has no constants to fit")
    if stated.cluster.topology is None:
        raise InputError(
            f"{path}: a log does not name its hardware, and a fit to the wrong one misleads; give --topology"
        )
    scenario = setting_of(benchmark, stated).scenario
    job, readings = resolve(scenario), readings_of(benchmark, scenario)
    return [row_of(reading, job, benchmark.settings.get("sms")) for reading in readings if reading.has_rates]
