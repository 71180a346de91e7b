"""Works out, from the ranks' reports, how a GPU run failed and which observation is nearest to the cause."""

import re
import signal
from collections import Counter
from collections.abc import Sequence

from epsim.backends.gpu.launch.rank_processes import RankFailure
from epsim.backends.gpu.rank_messages import CALLS, MicrobenchmarkSet, RankReport, Stall, Trial, WaitKind
from epsim.engine import finding_text
from epsim.formats.result import Finding, Outcome

_WAIT_DESCRIPTIONS: dict[WaitKind, str] = {
    "barrier": "in barrier for rank {src_rank} to arrive",
    "dispatch": "in dispatch for rank {src_rank}'s count of tokens for expert {index}",
    "layout": "in dispatch for rank {src_rank}'s counts",
    "normal dispatch": "in dispatch for the tail of rank {src_rank}'s ring on channel {index}",
    "combine": "in combine for the flag of expert {index} on rank {src_rank}",
    "normal combine": "in combine for the tail of rank {src_rank}'s ring on channel {index}",
    "credit": "for credit from rank {src_rank} on channel {index}",
    "send queue": "for room in QP {index}, to rank {src_rank}",
}
_TIMEOUT = re.compile(r"\btimeout\b|\btimed out\b", re.IGNORECASE)
_KERNEL_MESSAGE = re.compile(rf"{_TIMEOUT.pattern}|\bassert", re.IGNORECASE)
_SECONDARY_ERROR = re.compile(r"CUDA (?:runtime )?(?:error|exception)|by peer")
"""A kernel that traps gives a CUDA error in every rank on its GPU, and a rank that exits closes its connections."""
_MAX_PRINTED_LINES = 10
_PROCESS_FAILURE = r"Rank {} (?:was still running|died of signal|exited with status)"


def explain_failure(
    trial: Trial | MicrobenchmarkSet, reports: Sequence[RankReport], failure: RankFailure | None
) -> tuple[Outcome, list[Finding]]:
    """Returns the outcome and its findings, with the likeliest cause first."""
    outcome, findings = _first_failure(trial, reports, failure)
    if outcome in ("hang", "timeout"):
        findings = _queue_findings(reports) + findings
    problems = [f"On rank {report.rank}, {problem}." for report in reports for problem in report.nic_problems]
    if any(report.exception for report in reports):
        problems = [problem for problem in problems if "CUDA" not in problem]  # A kernel's trap stops the NICs too.
    if problems:
        message, severity = "\n".join(finding_text.truncate_lines(problems)), "warning" if outcome == "ok" else "fatal"
        findings.insert(0, Finding.model_validate({"id": "gpu-nic-error", "severity": severity, "message": message}))
    return outcome, findings


def timeout_findings(stalls: dict[int, Stall], *, deadline_s: float) -> list[Finding]:
    """Returns a finding for each rank whose wait in epsim's kernels timed out, with the likeliest cause first."""

    def describe(rank: int, stall: Stall) -> str:
        wait = _WAIT_DESCRIPTIONS[stall.wait_kind].format(**dict(stall))
        return f"Rank {rank} waited {deadline_s:g} s {wait}, and saw {stall.seen}."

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


def is_process_failure_of(finding: Finding, rank: int) -> bool:
    """Returns whether the finding is of that rank's crash, which only the rank's own parent process sees."""
    return re.match(_PROCESS_FAILURE.format(rank), finding.message) is not None


def _first_failure(
    trial: Trial | MicrobenchmarkSet, reports: Sequence[RankReport], failure: RankFailure | None
) -> tuple[Outcome, list[Finding]]:
    for report in reports:
        if abort := report.abort:
            return "abort", [Finding(id=f"gpu-{abort.step}", message=f"On rank {report.rank}, {abort.message}.")]
    # Whatever follows a wrong output may come of it.
    if wrong := [(call, report) for call in CALLS for report in reports if call in report.wrong]:
        lines = (f"Rank {report.rank}, {call}: {report.wrong[call]}." for call, report in wrong)
        return "corrupt", [Finding(id="gpu-wrong-output", message=line) for line in lines]
    if stalls := {report.rank: report.stall for report in reports if report.stall}:
        deadline_s = trial.own.wait_deadline_s if isinstance(trial, Trial) else trial.wait_deadline_s
        return "timeout", timeout_findings(stalls, deadline_s=deadline_s)
    missing = sorted(set(range(trial.ep)) - {report.rank for report in reports})
    if failure and failure.rank in missing:
        return process_failure(failure)
    if raised := [report for report in reports if report.exception]:
        return _exception_finding(raised, reports)
    if overdue := [report for report in reports if report.ending == "overdue"]:
        return "hang", [_overdue_finding(overdue, trial.deadline_s)]
    if stopped := missing or [report.rank for report in reports if report.ending == "stopped"]:
        message = (
            f"{finding_text.format_ranks(stopped).capitalize()} stopped without saying why. See that task's output."
        )
        return (
            process_failure(failure)
            if failure and not missing
            else ("abort", [Finding(id="gpu-rank-failed", message=message)])
        )
    return "ok", []


def _exception_finding(raised: Sequence[RankReport], reports: Sequence[RankReport]) -> tuple[Outcome, list[Finding]]:
    """Names the first exception that is not secondary, or else the first line that a failing kernel printed."""
    raised = sorted(raised, key=lambda report: (_is_secondary(report), report.failed_at_s))
    printed = [line for report in (*raised, *reports) for line in report.output if _KERNEL_MESSAGE.search(line)]
    first = raised[0]
    signature = printed[0] if printed and _is_secondary(first) else first.exception[1]
    others = [report.exception[1] for report in raised[1:] if not _is_secondary(report)]
    shown = _varied_lines([line for line in (*others, *printed) if line != first.exception[1]])
    lines = [f"Rank {first.rank} failed in {first.step}, at {first.exception[0]}", *first.exception[1:2]]
    if not _is_secondary(first):
        lines += first.exception[2:]
    if shown:
        lines += ["The ranks printed:", *shown]
    is_timeout = _TIMEOUT.search(signature) is not None
    finding_id = "gpu-wait-timeout" if is_timeout else "gpu-rank-failed"
    return "timeout" if is_timeout else "abort", [Finding(id=finding_id, message="\n".join(lines), signature=signature)]


def _varied_lines(lines: Sequence[str]) -> list[str]:
    """Returns a few of the lines. Each wording appears once before any appears again with other numbers."""
    counts, repeat_by_line = Counter[str](), {}
    for line in dict.fromkeys(lines):
        counts[wording := re.sub(r"\d+", "", line)] += 1
        repeat_by_line[line] = counts[wording]
    return sorted(repeat_by_line, key=repeat_by_line.__getitem__)[:_MAX_PRINTED_LINES]


def _is_secondary(report: RankReport) -> bool:
    return _SECONDARY_ERROR.search(report.exception[1]) is not None


def _overdue_finding(overdue: Sequence[RankReport], deadline_s: float) -> Finding:
    in_calls = [report for report in overdue if not report.waited_for]
    if not in_calls:
        ranks = finding_text.format_ranks(overdue[0].waited_for)
        return Finding(
            id="gpu-rank-stuck", message=f"Rank {overdue[0].rank} waited in vain for {ranks} to reach a barrier."
        )
    step = in_calls[0].step
    ranks = finding_text.format_ranks([report.rank for report in in_calls if report.step == step])
    output = ("Its last lines:", *in_calls[0].output) if in_calls[0].output else ()
    message = "\n".join([f"After {deadline_s:g} s, {step} had not ended on {ranks}, and had raised no error.", *output])
    return Finding(id="gpu-rank-stuck", message=message)


def _queue_findings(reports: Sequence[RankReport]) -> list[Finding]:
    """Describes the software NICs' unfinished requests, with each QP's counters."""
    stuck = {report.rank: report for report in reports if report.ending in ("failed", "overdue")}
    queues = [((report.rank, qp.peer, qp.qp), qp) for report in reports for qp in report.unfinished_qps]
    if not queues:
        return []
    lines = [
        f"{finding_text.format_qp(*queue)}: {qp.posted} posted, {qp.rung} rung, {qp.completed} completed"
        for queue, qp in queues
    ]
    counters = "\n".join(finding_text.truncate_lines(lines))
    if any(qp.completed < qp.rung for _, qp in queues):
        return [Finding(id="gpu-not-delivered", message=f"Requests that were rung did not complete.\n{counters}")]
    # A poster that gave up waiting for room leaves its request unrung, which is then no fault of the doorbell.
    gave_up = any(report.stall and report.stall.wait_kind == "send queue" for report in reports)
    if gave_up or not (victims := sorted({qp.peer for _, qp in queues} & stuck.keys())):
        return []
    finding = doorbell_finding(
        [(queue, qp.posted, qp.rung) for queue, qp in queues], "request", stuck[victims[0]].step, victims
    )
    return [finding.model_copy(update={"message": f"{finding.message}\nThe NICs' counters:\n{counters}"})]
