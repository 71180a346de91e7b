"""Turns the ranks' reports into a result. The result holds only what they observed, and nothing predicted."""

import signal
from collections.abc import Iterator, Sequence

import numpy as np

from epsim.backends.gpu.launch.rank_processes import RankFailure
from epsim.backends.gpu.machine import Machine
from epsim.backends.gpu.rank_messages import (
    CallTimes,
    MicrobenchmarkSet,
    RankReport,
    SoftwareNicSettings,
    Stall,
    Trial,
    WaitKind,
)
from epsim.engine import finding_text
from epsim.engine.checkers.late_ranks import find_late_rank
from epsim.formats.result import Finding, Outcome, Phase, Result
from epsim.libraries.gpu_backend_settings import GpuBackendSettings, Startup

MISSING_PEER_CAUSES = ("deadline-passed", "peer-died", "peer-never-signalled")
"""The other ranks cannot tell these causes apart. In each, a wait for one peer reaches its deadline."""

_PHASES = ("dispatch", "combine")
_WAIT_DESCRIPTIONS: dict[WaitKind, str] = {
    "nic": "The software NIC cannot execute an entry of QP {index}, with opcode {seen:#x}.",
    "barrier": "in barrier for rank {src_rank} to arrive",
    "dispatch": "in dispatch for rank {src_rank}'s count of tokens for expert {index}",
    "layout": "in dispatch for rank {src_rank}'s counts",
    "normal dispatch": "in dispatch for the tail of rank {src_rank}'s ring on channel {index}",
    "combine": "in combine for the flag of expert {index} on rank {src_rank}",
    "normal combine": "in combine for the tail of rank {src_rank}'s ring on channel {index}",
    "credit": "for credit from rank {src_rank} on channel {index}",
    "send queue": "for room in QP {index}, to rank {src_rank}",
    "fetch": "in fetch for requests that had been rung",
}


def observable_failures(backend: GpuBackendSettings) -> dict[str, str]:
    """Returns the ids of the predicted failures that a GPU run can show, each with the id that the run reports."""
    timeouts = dict.fromkeys(MISSING_PEER_CAUSES, "gpu-wait-timeout")
    return {**timeouts, "doorbell-not-rung": "doorbell-not-rung", **backend.failures}


def trial_result(
    trial: Trial | MicrobenchmarkSet,
    startup: Startup,
    machine: Machine,
    reports: Sequence[RankReport],
    failure: RankFailure | None,
) -> Result:
    """Returns the result of one trial. If some ranks wrote no report, `failure` says why."""
    outcome, findings = _outcome_and_findings(trial, reports, failure)
    phases = {name: Phase() for name in _PHASES}
    notes = [_describe_gpus(machine, trial.ep), *(reports[0].observed if reports else ())]
    if outcome == "ok" and trial.num_repeats:
        phases = {name: timed_phase([report.times[name] for report in reports]) for name in reports[0].times}
        if isinstance(trial, Trial):
            notes += _describe_timing(trial, startup, reports)
            findings += _late_ranks(reports)
    return Result(
        outcome=outcome,
        phases=phases,
        evidence="emulated" if isinstance(trial, Trial) and trial.nic else "measured",
        evidence_notes=tuple(notes),
        buffer_bytes=trial.buffer_bytes,
        findings=tuple(findings),
    )


def timeout_findings(stalls: dict[int, Stall], *, deadline_s: float) -> list[Finding]:
    """Returns a finding for each rank whose wait timed out, with the likeliest cause first."""

    def describe(rank: int, stall: Stall) -> str:
        text = _WAIT_DESCRIPTIONS[stall.wait_kind].format(**dict(stall))
        return (
            text if stall.wait_kind == "nic" else f"Rank {rank} waited {deadline_s:g} s {text}, and saw {stall.seen}."
        )

    # A wait on a rank that was itself waiting only follows from the cause, as does a wait at a later step.
    ranks = sorted(
        stalls,
        key=lambda rank: (stalls[rank].src_rank in stalls, list(_WAIT_DESCRIPTIONS).index(stalls[rank].wait_kind)),
    )
    return [Finding(id="gpu-wait-timeout", message=describe(rank, stalls[rank])) for rank in ranks]


def doorbell_finding(
    queues: Sequence[tuple[Sequence[int], int, int]], noun: str, call: str, victims: Sequence[int]
) -> Finding:
    """Describes requests that were never rung, in the simulator's wording.

    Each queue is its (rank, peer, QP number), the number of requests posted, and the number rung.
    """
    lines = finding_text.truncate_lines([finding_text.format_stranded_requests(*queue, noun) for queue in queues])
    return Finding(id="doorbell-not-rung", message="\n".join([*lines, finding_text.format_stuck_ranks(call, victims)]))


def process_failure(failure: RankFailure) -> tuple[Outcome, list[Finding]]:
    """Describes a rank process that crashed or did not exit."""
    if failure.status is None:
        what = "was still running on the host at the deadline"
    elif failure.status < 0:
        what = f"died of signal {-failure.status} ({signal.strsignal(-failure.status)})"
    else:
        what = f"exited with status {failure.status}"
    output = "\n".join(("Its last lines:", *failure.last_lines)) if failure.last_lines else "It printed nothing."
    finding = Finding(
        id="gpu-rank-stuck" if failure.status is None else "gpu-rank-failed",
        message=f"Rank {failure.rank} {what}. {output}",
        signature=failure.last_lines[-1] if failure.last_lines else "",
    )
    return "timeout" if failure.status is None else "abort", [finding]


def timed_phase(ranks: Sequence[CallTimes]) -> Phase:
    """Takes the slowest rank of each repeat, and returns the median over the repeats."""
    call_us = np.max([times.call_us for times in ranks], axis=0)
    kernel_us = np.max([times.kernel_us for times in ranks], axis=0)
    p10, median, p90 = np.percentile(call_us, [10, 50, 90]).tolist()
    return Phase(time_us=median, kernel_us=float(np.median(kernel_us)), range_us=(p10, p90))


def describe_software_nic(nic: SoftwareNicSettings) -> str:
    return (
        f"through software NICs of {nic.num_sms} SMs, paced to {8 * nic.gbytes_s:.0f} Gb/s and "
        f"{nic.latency_us:.1f} us, which check queueing and protocol, and not a real NIC's speed"
    )


def _outcome_and_findings(
    trial: Trial | MicrobenchmarkSet, reports: Sequence[RankReport], failure: RankFailure | None
) -> tuple[Outcome, list[Finding]]:
    for report in reports:
        if abort := report.abort:
            return "abort", [Finding(id=f"gpu-{abort.step}", message=f"On rank {report.rank}, {abort.message}.")]
    if stalls := {report.rank: report.stall for report in reports if report.stall}:
        findings = timeout_findings(stalls, deadline_s=trial.deadline_s)
        queues = [
            ((report.rank, peer, qp), posted, rung) for report in reports for peer, qp, posted, rung in report.stranded
        ]
        if victims := sorted({peer for (_, peer, _), _, _ in queues} & stalls.keys()):
            findings.insert(0, doorbell_finding(queues, "request", stalls[victims[0]].wait_kind, victims))
        return "timeout", findings
    if len(reports) < trial.ep:
        assert failure is not None, "a rank exited with status 0 and wrote no report"
        return process_failure(failure)
    wrong = [
        Finding(id="gpu-wrong-output", message=f"Rank {report.rank}, {phase}: {report.wrong[phase]}.")
        for phase in _PHASES
        for report in reports
        if phase in report.wrong
    ]
    return ("corrupt" if wrong else "ok"), wrong


def _late_ranks(reports: Sequence[RankReport]) -> Iterator[Finding]:
    for name in _PHASES:
        spans = {}
        for report in reports:
            late_us, call_us = np.median(report.times[name].late_us or [0]), np.median(report.times[name].call_us)
            spans[report.rank] = float(late_us), float(call_us - late_us)
        if finding := find_late_rank(spans, name):
            yield finding


def _describe_timing(trial: Trial, startup: Startup, reports: Sequence[RankReport]) -> Iterator[str]:
    transport = f"NVSHMEM {startup.nvshmem}" if startup.nvshmem else "CUDA IPC"
    kernels = "portable kernels" if startup.portable else "kernels"
    yield (
        f"epsim's own {kernels} over {transport}, on {reports[0].num_sms} SMs per rank, "
        f"median of {trial.num_repeats} calls"
    )
    if trial.nic:
        yield describe_software_nic(trial.nic)
    dispatch_us, combine_us = (
        np.median(np.max([report.times[name].send_us for report in reports], axis=0)) for name in _PHASES
    )
    yield f"sending took {dispatch_us:.1f} us of dispatch and {combine_us:.1f} us of combine"


def _describe_gpus(machine: Machine, ep: int) -> str:
    if machine.ranks_per_gpu(ep) == 1:
        return f"on {ep} x {machine.gpu_name}, with one GPU per rank"
    how = "in time slices, unless the site runs MPS" if machine.launcher else "under MPS"
    return (
        f"on {machine.num_gpus * machine.num_hosts} x {machine.gpu_name}, shared by {ep} ranks {how}, "
        "so ranks on one GPU communicate through its memory and not over a link"
    )
