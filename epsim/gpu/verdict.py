"""Turns what the ranks reported into a result."""

import signal
from collections.abc import Sequence

import numpy as np

from epsim.gpu.launch import Failure
from epsim.gpu.machine import Machine
from epsim.gpu.trial import Report, Stall, Times, Trial
from epsim.result import Finding, Outcome, Phase, Result

_PHASES = ("dispatch", "combine")


def verdict(trial: Trial, machine: Machine, reports: Sequence[Report], failure: Failure | None) -> Result:
    """`reports` are from the ranks that wrote one. Where some did not, `failure` says why."""
    outcome, findings = _judge(trial, reports, failure)
    phases = {name: Phase() for name in _PHASES}
    notes = [_sharing(machine, trial.shape.ep)]
    if outcome == "ok":
        phases = {name: _phase([report.times[name] for report in reports]) for name in _PHASES}
        notes.append(
            f"epsim's own kernels over NVSHMEM {machine.nvshmem}, on {reports[0].num_sms} SMs a rank, "
            f"median of {trial.num_repeats} calls"
        )
        dispatch_us, combine_us = (
            np.median(np.max([report.times[name].send_us for report in reports], axis=0)) for name in _PHASES
        )
        notes.append(f"sending took {dispatch_us:.1f} us of dispatch and {combine_us:.1f} us of combine")
    return Result(
        outcome=outcome,
        phases=phases,
        evidence="measured",
        evidence_notes=tuple(notes),
        buffer_bytes=trial.shape.buffer_bytes,
        findings=tuple(findings),
    )


def _judge(trial: Trial, reports: Sequence[Report], failure: Failure | None) -> tuple[Outcome, list[Finding]]:
    if stalls := {report.rank: report.stall for report in reports if report.stall}:
        return "timeout", _stalled(stalls, trial.deadline_s)
    if len(reports) < trial.shape.ep:
        assert failure is not None, "a rank ended well without a report"
        return ("timeout" if failure.status is None else "abort"), [_failed(failure)]
    wrong = [
        Finding(id="gpu-wrong-output", message=f"Rank {report.rank}, {phase}: {report.wrong[phase]}.")
        for phase in _PHASES
        for report in reports
        if phase in report.wrong
    ]
    return ("corrupt" if wrong else "ok"), wrong


def _stalled(stalls: dict[int, Stall], deadline_s: float) -> list[Finding]:
    # A wait on a rank that was itself waiting is a victim, so it comes last.
    ranks = sorted(stalls, key=lambda rank: stalls[rank].src_rank in stalls)
    return [
        Finding(
            id="gpu-wait-timeout",
            message=f"Rank {rank} waited {deadline_s:g} s in {stalls[rank].phase} for "
            f"{_awaited(stalls[rank])}, and saw {stalls[rank].seen}.",
        )
        for rank in ranks
    ]


def _awaited(stall: Stall) -> str:
    match stall.phase:
        case "dispatch":
            return f"rank {stall.src_rank}'s count of tokens for expert {stall.expert}"
        case "combine":
            return f"the flag of expert {stall.expert} on rank {stall.src_rank}"
        case "barrier":
            return f"rank {stall.src_rank} to arrive"


def _failed(failure: Failure) -> Finding:
    if failure.status is None:
        name, what = "gpu-rank-stuck", "was still running on the host when time was up"
    elif failure.status < 0:
        name, what = (
            "gpu-rank-failed",
            f"died of signal {-failure.status} ({signal.strsignal(-failure.status)})",
        )
    else:
        name, what = "gpu-rank-failed", f"exited with status {failure.status}"
    output = "\n".join(("Its last lines:", *failure.last_lines)) if failure.last_lines else "It printed nothing."
    return Finding(
        id=name,
        message=f"Rank {failure.rank} {what}. {output}",
        signature=failure.last_lines[-1] if failure.last_lines else "",
    )


def _phase(ranks: Sequence[Times]) -> Phase:
    call_us = np.max([times.call_us for times in ranks], axis=0)
    kernel_us = np.max([times.kernel_us for times in ranks], axis=0)
    p10, median, p90 = np.percentile(call_us, [10, 50, 90]).tolist()
    return Phase(time_us=median, kernel_us=float(np.median(kernel_us)), range_us=(p10, p90))


def _sharing(machine: Machine, ep: int) -> str:
    if machine.ranks_per_gpu(ep) == 1:
        return f"on {ep} x {machine.gpu_name}, a GPU to each rank"
    return (
        f"on {machine.num_gpus} x {machine.gpu_name}, shared by {ep} ranks under MPS, "
        "so ranks on one GPU talk through its memory and not over a link"
    )
