"""Turns a scenario's faults into what each rank and its software NIC do in each call of a GPU trial."""

from collections import defaultdict
from typing import Any

import numpy as np

from epsim._util.arrays import Floats
from epsim.backends.gpu.gpu_job import GpuJob
from epsim.backends.gpu.nic.settings_and_counters import NicFaults
from epsim.backends.gpu.rank_messages import CALLS, RankFault, Trial
from epsim.formats.fault import Fault

_OWN_DEADLINE_S = 2.0
"""The deadline of epsim's kernels in a run with faults. The library's own would make each such run take minutes."""
_LONGEST_TIMED_DELAY_S = 0.02
"""With a longer delay the calls are not timed. For epsim's kernels it is shortened as the deadline is."""
_SHORTEST_OVERTAKE_US = 100_000
"""A put is at least this late, because a receiver on a shared GPU may start milliseconds after its signal."""
_NIC_FAULTS = ("drop_doorbell", "reorder", "slow_link", "cut_link")


def why_faults_are_unsupported(gpu_job: GpuJob) -> str | None:
    """Returns the reason why the job's faults cannot be injected, if there is one."""
    job = gpu_job.job
    if not (faults := job.stated.fault):
        return None
    if gpu_job.is_fetch or (gpu_job.kernels == "epsim" and gpu_job.settings.fault_deadline_s is None):
        return f"only the simulator injects faults into {job.stack.library}"
    for fault in faults:
        match fault.kind:
            case _ if _call_name(fault) not in CALLS:
                return f"the kernels have no call {fault.call!r}"
            case kind if kind in _NIC_FAULTS and not gpu_job.crosses_software_nics:
                return f"only the simulator and the software NIC act out {kind}, and no traffic crosses a software NIC"
            case "drop_doorbell" if fault.step.lower() in ("", "put", "signal"):
                pass
            case "delay_rank" | "kill_rank" | "skip_call" | "reorder" | "slow_link" | "cut_link" if not fault.step:
                pass
            case _:
                step = f" at the step {fault.step!r}" if fault.step else ""
                return f"only the simulator injects {fault.kind}{step}"
    if any(fault.link for fault in faults) and (_link_slowdowns(gpu_job, via_nic=False) > 1).any():
        return "only the simulator slows or cuts a link inside a node"
    for calls in _faults_by_rank(gpu_job).values():
        if calls["dispatch"].skips_call and not calls["combine"].skips_call:
            return "a rank that skips dispatch has no handle for combine"
    return None


def inject_faults(trial: Trial, gpu_job: GpuJob) -> Trial:
    """Returns the trial with the faults, which `why_faults_are_unsupported` must have accepted."""
    if not (by_rank := _faults_by_rank(gpu_job)):
        return trial
    own = trial.own.model_copy(update={"wait_deadline_s": _OWN_DEADLINE_S})
    changes: dict[str, object] = {"faults": by_rank, "own": own, "check_again": False}
    faults = gpu_job.job.stated.fault
    if not faults or any(fault.kind != "delay_rank" or _delay_s(fault) > _LONGEST_TIMED_DELAY_S for fault in faults):
        changes["num_repeats"] = 0
    return trial.model_copy(update=changes)


def _faults_by_rank(gpu_job: GpuJob) -> dict[int, dict[str, RankFault]]:
    """Returns what each faulty rank does in each call."""
    job = gpu_job.job
    fields = defaultdict[int, dict[str, dict[str, Any]]](lambda: {call: {"delay_s": 0.0} for call in CALLS})
    for fault in job.stated.fault:
        for rank in fault.rank:
            in_call, step = fields[rank][_call_name(fault)], fault.step.lower()
            match fault.kind:
                case "delay_rank":
                    in_call["delay_s"] += _real_delay_s(fault, gpu_job)
                    in_call["passes_deadline"] = _delay_s(fault) > (gpu_job.settings.fault_deadline_s or np.inf)
                case "drop_doorbell":
                    in_call |= {f"drop_{kind}_doorbell": True for kind in ("put", "signal") if step in ("", kind)}
                case "reorder":
                    in_call["puts_late_us"] = max(fault.time_us or 0.0, _SHORTEST_OVERTAKE_US)
                case "skip_call":
                    in_call["skips_call"] = True
                case "kill_rank":
                    in_call["skips_call"] = fields[rank]["combine"]["skips_call"] = True
    in_every_call = _link_faults(gpu_job) if any(fault.link for fault in job.stated.fault) else {}
    # As in the simulator, the network reorders only under a schedule.
    if job.stated.uses_schedules and gpu_job.crosses_software_nics and gpu_job.settings.signals_can_overtake(job):
        late = {"puts_late_us": _SHORTEST_OVERTAKE_US}
        in_every_call = {rank: in_every_call.get(rank, {}) | late for rank in range(job.workload.ep)}
    for rank, values in in_every_call.items():
        for call in CALLS:
            fields[rank][call] = values | fields[rank][call]
    return {rank: {call: _rank_fault(values) for call, values in calls.items()} for rank, calls in fields.items()}


def _rank_fault(values: dict[str, Any]) -> RankFault:
    nic = {name: value for name, value in values.items() if name in NicFaults.model_fields}
    return RankFault(**{name: value for name, value in values.items() if name not in nic}, nic=NicFaults(**nic))


def _link_faults(gpu_job: GpuJob) -> dict[int, dict[str, Any]]:
    """Returns, for each rank whose traffic crosses a slow or cut link, those fields of its `NicFaults`."""
    faults = {}
    for rank, slowdowns in enumerate(_link_slowdowns(gpu_job, via_nic=True).tolist()):
        slow = {peer: factor for peer, factor in enumerate(slowdowns) if 1 < factor < np.inf}
        cut = tuple(peer for peer, factor in enumerate(slowdowns) if factor == np.inf)
        if slow or cut:
            faults[rank] = {"slowdown_by_peer": slow, "cut_peers": cut}
    return faults


def _link_slowdowns(gpu_job: GpuJob, *, via_nic: bool) -> Floats:
    """Returns, as ranks x ranks, the worst slowdown on each route of that kind. It is infinite for a cut link."""
    topology, groups, faults = gpu_job.job.topology, gpu_job.p2p_groups, gpu_job.world.faults
    by_link = np.where(faults.cut_link_mask(), np.inf, 1 / faults.apply_slow_links(np.ones(len(topology.links.names))))
    sources, targets = np.nonzero((groups[:, np.newaxis] != groups) == via_nic)
    slowdowns = np.ones((len(groups), len(groups)))
    slowdowns[sources, targets] = by_link[topology.routes(sources, targets, np.full(len(sources), via_nic))].max(axis=0)
    return slowdowns


def _real_delay_s(fault: Fault, gpu_job: GpuJob) -> float:
    if gpu_job.kernels != "epsim" or not (library_deadline_s := gpu_job.settings.fault_deadline_s):
        return _delay_s(fault)
    delay_s = min(_delay_s(fault), 2 * library_deadline_s)  # All longer delays end in the same way.
    return max(min(delay_s, _LONGEST_TIMED_DELAY_S), delay_s * _OWN_DEADLINE_S / library_deadline_s)


def _call_name(fault: Fault) -> str:
    return fault.call.lower().removesuffix(" 1") or CALLS[0]


def _delay_s(fault: Fault) -> float:
    return (fault.time_us or 0.0) / 1e6
