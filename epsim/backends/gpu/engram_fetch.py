"""Runs an Engram fetch through NCCL's own device code and the software NIC, and reports each QP's counters."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from epsim._util.arrays import Ints
from epsim._util.errors import UnavailableError
from epsim.backends.gpu.build_trial import THREADS_PER_SM, backend_settings, software_nic_settings
from epsim.backends.gpu.launch.rank_env import rank_environment
from epsim.backends.gpu.launch.rank_processes import exit_on_sigterm, hold_gpu_lock, launch, temporary_run_folder
from epsim.backends.gpu.machine import Machine
from epsim.backends.gpu.observed_result import (
    describe_software_nic,
    doorbell_finding,
    process_failure,
    timed_phase,
    timeout_findings,
)
from epsim.backends.gpu.rank.engram_fetch import FetchPlan, FetchReport, window_bytes
from epsim.backends.gpu.rank_messages import CallTimes, plan_path, report_path
from epsim.backends.gpu.toolchain import vendor_wheels
from epsim.backends.gpu.toolchain.compile_kernels import build_engram
from epsim.formats.result import Finding, Outcome, Phase, Result
from epsim.job.job import AnyJob
from epsim.libraries.gpu_backend_settings import FetchPattern

FETCH_COMMAND = (sys.executable, "-P", "-m", "epsim.backends.gpu.rank.engram_fetch")

_TIMEOUT_S = 120.0
_GPU_DOORBELL = 2
_NIC_HANDLERS = {0: _GPU_DOORBELL, 1: 1, 2: _GPU_DOORBELL, 10: 10}
"""The handler for each value of NCCL_GIN_GDAKI_NIC_HANDLER. With 0, NCCL lets the GPU ring the doorbell if it can."""


@dataclass(frozen=True)
class FetchObservation:
    result: Result
    stranded: Ints | None
    """The requests that were posted and never rung, as ranks x peers x contexts, or None if the process failed."""


def fetch(job: AnyJob, machine: Machine) -> FetchObservation:
    """Runs the job's fetch in one process. Raises `UnavailableError` if it cannot run on this machine."""
    if not (fetch_pattern := backend_settings(job).fetch_pattern):
        raise UnavailableError(f"epsim has no GPU kernel for the Engram fetch of {job.stack.library}.")
    pattern = fetch_pattern(job, machine.orders_rdma_writes)
    plan = _plan(job, machine, pattern)
    with exit_on_sigterm(), hold_gpu_lock(), temporary_run_folder() as folder:
        plan_path(folder).write_text(plan.model_dump_json())
        env = rank_environment(machine, {})
        failure = launch([*FETCH_COMMAND, str(folder)], ranks=[0], env=env, folder=folder, timeout_s=_TIMEOUT_S)
        if failure:
            outcome, findings = process_failure(failure)
            return FetchObservation(Result(outcome=outcome, evidence="emulated", findings=tuple(findings)), None)
        report = FetchReport.model_validate_json(report_path(folder, 0, 0).read_text())

    posted, rung, completed = np.moveaxis(np.array(report.counters), -1, 0)
    outcome, findings = _outcome_and_findings(report, posted, rung, completed, fix=pattern.doorbell_fix)
    times = CallTimes(call_us=report.times_us, kernel_us=report.times_us, send_us=[])
    result = Result(
        outcome=outcome,
        phases={"fetch": timed_phase([times]) if outcome == "ok" else Phase()},
        evidence="emulated",
        evidence_notes=(
            f"NCCL {job.stack.nccl}'s own device code on one {machine.gpu_name}, with use_mcst {plan.use_mcst}",
            describe_software_nic(plan.nic),
            f"{posted.sum()} requests posted, {rung.sum()} rung and {completed.sum()} completed",
        ),
        findings=tuple(findings),
    )
    return FetchObservation(result, posted - rung)


def _plan(job: AnyJob, machine: Machine, pattern: FetchPattern) -> FetchPlan:
    ep, peers, num_contexts, handler = job.workload.ep, pattern.peers, pattern.num_contexts, pattern.nic_handler
    if handler not in _NIC_HANDLERS:
        raise UnavailableError(f"The software NIC has no doorbell for NCCL_GIN_GDAKI_NIC_HANDLER={handler}.")
    nic = software_nic_settings(job, max_sms=machine.num_sms // (2 * ep), qps_per_peer=num_contexts)
    if 2 * ep > machine.num_sms or ep * num_contexts > nic.num_sms * THREADS_PER_SM:
        raise UnavailableError(
            f"One {machine.gpu_name} has too few SMs for the software NICs of {ep} ranks. Lower ep or num_qps."
        )
    if ep * window_bytes(peers.shape[1], job.workload.hidden_bytes) > machine.memory_bytes // 4:
        raise UnavailableError(f"The fetched entries of {ep} ranks are too large for one GPU. Lower tokens.")
    return FetchPlan(
        library=_build_kernel(job, machine),
        peers=peers.tolist(),
        entry_bytes=job.workload.hidden_bytes,
        gets_per_doorbell=pattern.gets_per_doorbell,
        gets_per_block=pattern.gets_per_block,
        ring_last_get=pattern.ring_last_get,
        use_mcst=pattern.use_mcst,
        nic_handler=_NIC_HANDLERS[handler],
        nic=nic,
        num_sms=machine.num_sms,
        seed=job.workload.seed,
    )


def _build_kernel(job: AnyJob, machine: Machine) -> Path:
    return build_engram(machine.arch, vendor_wheels.find("nccl", str(job.stack.nccl)))


def _outcome_and_findings(
    report: FetchReport, posted: Ints, rung: Ints, completed: Ints, *, fix: str
) -> tuple[Outcome, list[Finding]]:
    if report.stall is None:
        wrong = [Finding(id="gpu-wrong-output", message=report.wrong)] if report.wrong else []
        return "corrupt" if wrong else "ok", wrong
    if report.stall.wait_kind != "fetch" or (completed != rung).any() or (posted == rung).all():
        return "timeout", timeout_findings({0: report.stall}, deadline_s=0.2)

    # As in the simulator's finding, a rank's queues to itself come after its others.
    queues = sorted(np.argwhere(posted > rung).tolist(), key=lambda queue: (queue[0], queue[0] == queue[1]))
    counts = [(queue, int(posted[*queue]), int(rung[*queue])) for queue in queues]
    finding = doorbell_finding(counts, "get", "fetch", sorted({queue[0] for queue in queues}))
    return "hang", [finding.model_copy(update={"fix": fix})]
