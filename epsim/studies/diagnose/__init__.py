"""`epsim diagnose`: reads a run's logs, and says why it failed or whether it was as fast as it should be.

This package scans, ranks and compares. What the lines mean comes from each library's rules and `known_errors`
folder, and from `Library.log_patterns` and `Library.benchmarks`.
"""

from collections.abc import Sequence
from pathlib import Path

from epsim._util.errors import InputError
from epsim.backends.run import run
from epsim.formats.scenario import Scenario
from epsim.inputs.launch import LaunchFile
from epsim.inputs.readers.benchmark_log import read_benchmark
from epsim.inputs.readers.csv_table import UnusedColumnsHandler
from epsim.inputs.readers.measurement_table import Measurement, read_measurements
from epsim.inputs.readers.nccl_tests import read_nccl_tests
from epsim.inputs.resolve import resolve
from epsim.studies.diagnose.benchmark_scenario import infer_benchmark_scenario
from epsim.studies.diagnose.benchmark_speed import diagnose_speed
from epsim.studies.diagnose.benchmark_timings import collect_timings, to_measurement
from epsim.studies.diagnose.collective_speed import diagnose_collectives
from epsim.studies.diagnose.diagnosis import Diagnosis
from epsim.studies.diagnose.evidence import gather_facts
from epsim.studies.diagnose.failure_causes import diagnose_failure
from epsim.studies.diagnose.launch_evidence import find_launch, launch_facts, launch_notes, predict_launch
from epsim.studies.diagnose.log_scan import scan_logs

__all__ = ["Diagnosis", "diagnose", "read_calibration_rows"]


def diagnose(logs: Sequence[Path], scenario: Scenario | None = None, launch: LaunchFile | None = None) -> Diagnosis:
    """Diagnoses one run from its logs, such as one per node, and from as much of its scenario as the user knows.

    Without a `launch`, that of the logs is used if they show one. Raises `InputError` if a log cannot be read, or
    contradicts the scenario.
    """
    stated = scenario or Scenario()
    if stated.case:
        raise InputError(f"the scenario has cases; name the one that ran with --case: {', '.join(stated.cases())}")
    scan = scan_logs(logs, library=stated.stack.library, ep=stated.workload.ep)
    # Beside a launch line that the user named, the scenario holds only the hardware and the model.
    has_workload = not launch and bool(stated.workload.model or stated.workload.hidden)
    launch, unread_launches = (launch, []) if launch else find_launch(logs, stated)
    facts = gather_facts(scan, stated, launch_facts(launch) if launch else {})
    benchmark, failure = scan.benchmark, diagnose_failure(scan, facts, None)

    collectives = read_nccl_tests(logs) if failure.verdict != "failed" else []
    if failure.verdict != "failed" and (benchmark.test or collectives):
        benchmark.check_single_run()
        speed = diagnose_speed(benchmark, stated) if benchmark.test else diagnose_collectives(collectives, stated)
        if benchmark.test and collectives:
            note = f"{collectives[0].where}: the output of nccl-tests is not judged; diagnose it by itself"
            speed = speed.model_copy(update={"notes": (*speed.notes, note)})
        if scan.unknown_error and speed.verdict != "failed":
            verdict = "unknown" if speed.verdict == "healthy" else speed.verdict
            speed = speed.model_copy(update={"verdict": verdict, "summary": f"{speed.summary}; then {failure.summary}"})
        return speed.model_copy(update={"warnings": failure.warnings})
    if failure.verdict == "unknown" and not scan.unknown_error and benchmark.notes:
        raise InputError(f"{benchmark.notes[0]}; the log has no complete result")

    if launch and (prediction := predict_launch(launch, [cause.id for cause in failure.causes], facts)):
        failure = diagnose_failure(scan, facts, prediction, is_from_launch=True)
    elif has_workload and stated.cluster.topology is not None:
        failure = diagnose_failure(scan, facts, run(stated))
    notes = [*failure.notes, *benchmark.notes]
    if failure.verdict in ("failed", "unknown"):
        notes += launch_notes(launch) if launch else unread_launches
    if benchmark.test:
        notes.append("the run printed benchmark results before it failed")
    return failure.model_copy(update={"notes": tuple(notes)})


def read_calibration_rows(path: Path, stated: Scenario, on_unused: UnusedColumnsHandler = None) -> list[Measurement]:
    """Reads the rows to calibrate with, from a table of measurements or from a benchmark's log.

    `stated` gives the hardware that a benchmark ran on, and must be empty for a table. Raises `InputError`.
    """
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
