"""`epsim diagnose`: reads a run's logs, and says why it failed or whether it was as fast as it should be.

This package scans, ranks and compares. What the lines mean comes from each library's rules and `known_errors`
folder, and from `Library.log_patterns` and `Library.benchmarks`.
"""

from collections.abc import Sequence
from pathlib import Path

from epsim._util.errors import InputError
from epsim.formats.scenario import Scenario
from epsim.inputs.launch import LaunchFile
from epsim.inputs.readers.nccl_tests import read_nccl_tests
from epsim.inputs.readers.nccl_tests_run import CollectiveRun
from epsim.studies.diagnose.diagnosis import Diagnosis
from epsim.studies.diagnose.evidence import gather_facts
from epsim.studies.diagnose.failure_causes import diagnose_failure
from epsim.studies.diagnose.launch_evidence import find_launch, launch_notes, predict_launch
from epsim.studies.diagnose.log_scan import LogScan, scan_logs

__all__ = ["Diagnosis", "diagnose", "diagnose_error_lines"]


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
    facts = gather_facts(scan, stated, launch)
    benchmark, failure = scan.benchmark, diagnose_failure(scan, facts, None)

    collectives = read_nccl_tests(logs) if failure.verdict != "failed" else []
    if failure.verdict != "failed" and (benchmark.test or collectives):
        return _judge_speed(scan, collectives, stated, failure)
    if failure.verdict == "unknown" and not scan.unknown_error and benchmark.notes:
        raise InputError(f"{benchmark.notes[0]}; the log has no complete result")

    if launch and (prediction := predict_launch(launch, [cause.id for cause in failure.causes], facts)):
        failure = diagnose_failure(scan, facts, prediction, is_from_launch=True)
    elif has_workload and stated.cluster.topology is not None:
        from epsim.backends.run import run

        failure = diagnose_failure(scan, facts, run(stated))
    notes = [*failure.notes, *benchmark.notes]
    if failure.verdict in ("failed", "unknown"):
        notes += launch_notes(launch) if launch else unread_launches
    if benchmark.test:
        notes.append("the run printed benchmark results before it failed")
    return failure.model_copy(update={"notes": tuple(notes)})


def diagnose_error_lines(log: Path, launch: LaunchFile | None) -> Diagnosis:
    """Diagnoses only the failure that a log shows, and simulates nothing. `launch` is the log's own, if it has one."""
    scan = scan_logs([log])
    return diagnose_failure(scan, gather_facts(scan, Scenario(), launch), None)


def _judge_speed(scan: LogScan, collectives: list[CollectiveRun], stated: Scenario, failure: Diagnosis) -> Diagnosis:
    """Judges the benchmark's results, or else those of nccl-tests. `failure` diagnoses the logs' other lines."""
    # These load the simulator, which most failure logs do not need.
    from epsim.studies.diagnose.benchmark_speed import diagnose_speed
    from epsim.studies.diagnose.collective_speed import diagnose_collectives

    benchmark = scan.benchmark
    benchmark.check_single_run()
    speed = diagnose_speed(benchmark, stated) if benchmark.test else diagnose_collectives(collectives, stated)
    if benchmark.test and collectives:
        note = f"{collectives[0].where}: the output of nccl-tests is not judged; diagnose it by itself"
        speed = speed.model_copy(update={"notes": (*speed.notes, note)})
    if scan.unknown_error and speed.verdict != "failed":
        verdict = "unknown" if speed.verdict == "healthy" else speed.verdict
        speed = speed.model_copy(update={"verdict": verdict, "summary": f"{speed.summary}; then {failure.summary}"})
    return speed.model_copy(update={"warnings": failure.warnings})
