"""Injects a scenario's faults into a GPU trial: a dropped doorbell, a skipped call, and a late or dead rank."""

from collections import defaultdict
from collections.abc import Sequence

from epsim.backends.gpu.rank_messages import RankFault, Trial
from epsim.formats.fault import Fault
from epsim.job.job import AnyJob
from epsim.libraries.gpu_backend_settings import GpuBackendSettings

_CALLS = ("dispatch", "combine")
_DEADLINE_S = 2.0
"""The kernels' deadline in a run with faults. The library's own would make each such run take minutes."""
_LONGEST_TIMED_DELAY_S = 0.02
"""A longer delay is shortened in the same ratio as the deadline, and the calls are then not timed."""


def why_faults_are_unsupported(job: AnyJob, backend: GpuBackendSettings) -> str | None:
    """Returns the reason why the job's faults cannot be injected into the kernels, if there is one."""
    if not (faults := job.stated.fault):
        return None
    if backend.fault_deadline_s is None:
        return f"only the simulator injects faults into {job.stack.library}"
    for fault in faults:
        match fault.kind:
            case _ if _call_name(fault) not in _CALLS:
                return f"the kernels have no call {fault.call!r}"
            case "drop_doorbell" if job.workload.mode != "low_latency":
                return "the kernels drop a doorbell only in low-latency mode"
            case "drop_doorbell" if fault.step.lower() in ("", "put", "signal"):
                pass
            case "delay_rank" | "kill_rank" | "skip_call" if not fault.step:
                pass
            case _:
                step = f" at the step {fault.step!r}" if fault.step else ""
                return f"only the simulator injects {fault.kind}{step}"
    for calls in _faults_by_rank(faults, backend.fault_deadline_s).values():
        if calls["dispatch"].skips_call and not calls["combine"].skips_call:
            return "a rank that skips dispatch has no handle for combine"
    return None


def inject_faults(trial: Trial, faults: Sequence[Fault], backend: GpuBackendSettings) -> Trial:
    """Returns the trial with the faults, which `why_faults_are_unsupported` must have accepted."""
    if not faults:
        return trial
    assert backend.fault_deadline_s is not None
    changes: dict[str, object] = {
        "faults": _faults_by_rank(faults, backend.fault_deadline_s),
        "deadline_s": _DEADLINE_S,
        "check_again": False,
    }
    if any(fault.kind != "delay_rank" or _delay_s(fault) > _LONGEST_TIMED_DELAY_S for fault in faults):
        changes |= {"num_warmups": 0, "num_repeats": 0}
    return trial.model_copy(update=changes)


def _faults_by_rank(faults: Sequence[Fault], library_deadline_s: float) -> dict[int, dict[str, RankFault]]:
    """Returns what each faulty rank does in each call."""
    fields = defaultdict[int, dict[str, dict[str, float]]](lambda: {call: defaultdict(float) for call in _CALLS})
    for fault in faults:
        for rank in fault.rank:
            in_call, step = fields[rank][_call_name(fault)], fault.step.lower()
            match fault.kind:
                case "delay_rank":
                    delay_s = min(_delay_s(fault), 2 * library_deadline_s)  # All longer delays end in the same way.
                    scaled_s = delay_s * _DEADLINE_S / library_deadline_s
                    in_call["delay_s"] += max(min(delay_s, _LONGEST_TIMED_DELAY_S), scaled_s)
                case "drop_doorbell":
                    if step in ("", "put"):
                        in_call["drop_put_doorbell"] = True
                    if step in ("", "signal"):
                        in_call["drop_signal_doorbell"] = True
                case "skip_call":
                    in_call["skips_call"] = True
                case "kill_rank":
                    in_call["skips_call"] = fields[rank]["combine"]["skips_call"] = True
    return {
        rank: {call: RankFault.model_validate(values) for call, values in calls.items()}
        for rank, calls in fields.items()
    }


def _call_name(fault: Fault) -> str:
    return fault.call.lower().removesuffix(" 1") or _CALLS[0]


def _delay_s(fault: Fault) -> float:
    return (fault.time_us or 0.0) / 1e6
