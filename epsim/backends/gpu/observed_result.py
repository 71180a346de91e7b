"""Turns the ranks' reports into a result. The result holds only what they observed, and nothing predicted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from epsim._util.arrays import Ints
from epsim.backends.gpu.failure_findings import explain_failure
from epsim.backends.gpu.launch.rank_processes import RankFailure
from epsim.backends.gpu.machine import Machine
from epsim.backends.gpu.nic.settings_and_counters import SoftwareNicSettings
from epsim.backends.gpu.rank_messages import CALLS, CallTimes, MicrobenchmarkSet, RankReport, Trial
from epsim.engine.checkers.late_ranks import find_late_rank
from epsim.formats.result import Finding, Phase, Result
from epsim.libraries.gpu_backend_settings import GpuBackendSettings

MISSING_PEER_CAUSES = ("deadline-passed", "peer-died", "peer-never-signalled")
"""The other ranks cannot tell these causes apart. In each, a wait for one peer reaches its deadline."""


@dataclass(frozen=True)
class Observation:
    result: Result
    nic_bytes: dict[str, Ints]
    """By call, the payload bytes that the software NICs carried, as source ranks x target ranks."""
    failed_before_faults: bool = False
    """Whether faults were to be injected, and the run failed in the rounds before them."""

    def with_findings(self, findings: Sequence[Finding]) -> "Observation":
        return replace(self, result=self.result.model_copy(update={"findings": (*self.result.findings, *findings)}))


def observable_failures(backend: GpuBackendSettings) -> dict[str, str]:
    """Returns the ids of the predicted failures that epsim's kernels can show, each with the id that a run reports."""
    timeouts = dict.fromkeys(MISSING_PEER_CAUSES, "gpu-wait-timeout")
    return {**timeouts, "doorbell-not-rung": "doorbell-not-rung", "link-cut": "gpu-not-delivered", **backend.failures}


def observe_trial(
    trial: Trial | MicrobenchmarkSet, machine: Machine, reports: Sequence[RankReport], failure: RankFailure | None
) -> Observation:
    """If some ranks wrote no report, `failure` says why."""
    outcome, findings = explain_failure(trial, reports, failure)
    phases, nic_bytes = {name: Phase() for name in CALLS}, {}
    notes = [_describe_gpus(machine, trial.ep), *(reports[0].notes if reports else ())]
    is_emulated = isinstance(trial, Trial) and trial.is_emulated
    if outcome == "ok" and reports[0].times:
        phases = {name: timed_phase([report.times[name] for report in reports]) for name in reports[0].times}
        if isinstance(trial, Trial):
            notes.append(f"median of {trial.num_repeats} means of {trial.calls_per_repeat} back-to-back calls")
            findings += _late_ranks(reports)
    if isinstance(trial, Trial) and trial.nic and is_emulated:
        notes.append(_describe_software_nic(trial.nic))
        if outcome == "ok":
            nic_bytes = {name: np.array([report.nic_bytes[name] for report in reports]) for name in CALLS}
    result = Result(
        outcome=outcome,
        phases=phases,
        evidence="emulated" if is_emulated else "measured",
        evidence_notes=tuple(notes),
        buffer_bytes=trial.buffer_bytes,
        findings=tuple(findings),
    )
    has_faults = isinstance(trial, Trial) and bool(trial.faults)
    return Observation(result, nic_bytes, has_faults and not any(report.has_faults for report in reports))


def timed_phase(ranks: Sequence[CallTimes]) -> Phase:
    """Takes the slowest rank of each repeat, and returns the median over the repeats."""
    p10, median, p90 = np.percentile(np.max([times.call_us for times in ranks], axis=0), [10, 50, 90]).tolist()
    kernel_us = np.max([times.kernel_us for times in ranks], axis=0)
    return Phase(time_us=median, kernel_us=float(np.median(kernel_us)) if len(kernel_us) else None, range_us=(p10, p90))


def _describe_software_nic(nic: SoftwareNicSettings) -> str:
    return (
        f"through software NICs on host threads, no faster than {8 * nic.gbytes_s:.0f} Gb/s and "
        f"{nic.latency_us:.1f} us, which check queueing and protocol, and are far slower than a real NIC"
    )


def _late_ranks(reports: Sequence[RankReport]) -> Iterator[Finding]:
    for name in CALLS:
        times = {report.rank: report.times[name] for report in reports}
        spans = {rank: (each.late_us, float(np.median(each.call_us)) - each.late_us) for rank, each in times.items()}
        if finding := find_late_rank(spans, name):
            yield finding


def _describe_gpus(machine: Machine, ep: int) -> str:
    if machine.ranks_per_gpu(ep) == 1:
        return f"on {ep} x {machine.gpu_name}, with one GPU per rank"
    how = "in time slices, unless the site runs MPS" if machine.launcher else "under MPS"
    return (
        f"on {machine.num_gpus * machine.num_hosts} x {machine.gpu_name}, shared by {ep} ranks {how}, "
        "so ranks on one GPU communicate through its memory and not over a link"
    )
