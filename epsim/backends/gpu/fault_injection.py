"""Acts out a scenario's faults on the kernels: a dropped doorbell, a skipped call, and a late or dead rank."""

from collections import defaultdict

from epsim.backends.gpu.rank_messages import RankFault, Trial
from epsim.formats.fault import Fault
from epsim.job.job import AnyJob
from epsim.libraries.deepep_v1.transport import TIMEOUT_S

CALLS = ("dispatch", "combine")

_DEADLINE_S = 2.0
"""Stands in for the library's, which nobody wants to wait for."""
_LONGEST_TIMED_S = 0.02
"""A longer delay is shortened as the deadline is, and then the calls are not timed."""


def why_not(job: AnyJob) -> str | None:
    """Why the kernels cannot act out the job's faults."""
    faults = job.stated.fault
    if faults and job.stack.library != "deepep-v1":
        return "faults are acted out only for deepep-v1"
    if faults and job.options.enable_shrink:
        return "the kernels do not mask a silent rank"
    for fault in faults:
        match fault.kind:
            case _ if _call(fault) not in CALLS:
                return f"the kernels have no call {fault.call!r}"
            case "drop_doorbell" if job.workload.mode != "low_latency":
                return "the kernels drop a doorbell only in low-latency mode"
            case "drop_doorbell" if fault.step.lower() in ("", "put", "signal"):
                pass
            case "delay_rank" | "kill_rank" | "skip_call" if not fault.step:
                pass
            case _:
                return f"only the simulator acts on {fault.kind}" + f" at the step {fault.step!r}" * bool(fault.step)
    for calls in _lapses(faults).values():
        if calls["dispatch"].is_absent and not calls["combine"].is_absent:
            return "a rank that skips dispatch has no handle for combine"
    return None


def injected(trial: Trial, faults: tuple[Fault, ...]) -> Trial:
    if not faults:
        return trial
    is_timed = all(fault.kind == "delay_rank" and _delay_s(fault) <= _LONGEST_TIMED_S for fault in faults)
    untimed = {} if is_timed else {"num_warmups": 0, "num_repeats": 0}
    return trial.model_copy(
        update={"faults": _lapses(faults), "deadline_s": _DEADLINE_S, "check_again": False} | untimed
    )


def _lapses(faults: tuple[Fault, ...]) -> dict[int, dict[str, RankFault]]:
    keys = defaultdict[int, dict[str, dict[str, float]]](lambda: {call: defaultdict(float) for call in CALLS})
    for fault in faults:
        for rank in fault.rank:
            call, step = _call(fault), fault.step.lower()
            own = keys[rank][call]
            match fault.kind:
                case "delay_rank":
                    delay_s = _delay_s(fault)
                    own["delay_s"] += max(min(delay_s, _LONGEST_TIMED_S), delay_s * _DEADLINE_S / TIMEOUT_S)
                case "drop_doorbell":
                    own |= {f"mutes_{verb}s": True for verb in ("put", "signal") if step in ("", verb)}
                case "skip_call":
                    own["is_absent"] = True
                case "kill_rank":
                    own["is_absent"] = keys[rank]["combine"]["is_absent"] = True
    return {rank: {call: RankFault.model_validate(own) for call, own in calls.items()} for rank, calls in keys.items()}


def _call(fault: Fault) -> str:
    return fault.call.lower().removesuffix(" 1") or CALLS[0]


def _delay_s(fault: Fault) -> float:
    # Any delay beyond twice the deadline ends alike.
    return min((fault.time_us or 0.0) / 1e6, 2 * TIMEOUT_S)
