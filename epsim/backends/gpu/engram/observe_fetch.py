"""Plans an Engram fetch, runs its process, and turns each QP's counters into a result."""

import sys
from dataclasses import dataclass

import numpy as np

from epsim._util.arrays import Ints
from epsim._util.errors import UnavailableError
from epsim.backends.gpu.build_trial import software_nic_settings
from epsim.backends.gpu.engram.compile_fetch import build_engram
from epsim.backends.gpu.engram.plan_and_report import ENTRIES_PER_RANK, FetchPlan, FetchReport
from epsim.backends.gpu.failure_findings import doorbell_finding, process_failure
from epsim.backends.gpu.gpu_job import backend_settings
from epsim.backends.gpu.launch.rank_env import rank_environment
from epsim.backends.gpu.launch.rank_processes import clean_up_on_sigterm, hold_gpu_lock, launch, temporary_run_folder
from epsim.backends.gpu.machine import Machine
from epsim.backends.gpu.observed_result import timed_phase
from epsim.backends.gpu.rank_messages import CallTimes, plan_path, report_path
from epsim.backends.gpu.toolchain import library_headers, vendor_wheels
from epsim.backends.gpu.toolchain.compile_kernels import build_nic
from epsim.formats.result import Finding, Outcome, Phase, Result
from epsim.job.job import AnyJob
from epsim.libraries.gpu_backend_settings import FetchPattern

_FETCH_COMMAND = (sys.executable, "-P", "-m", "epsim.backends.gpu.engram.fetch_process")
_TIMEOUT_S = 120.0
_MAX_RANKS = 64
_BYTES_PER_SLOT = 128
"""Each slot of a QP has a work queue entry and a completion, of 64 bytes each."""
_CPU_PROXY, _GPU_DOORBELL, _GPU_DOORBELL_WITHOUT_LOCK = 1, 2, 10
_NIC_HANDLERS = {0: _GPU_DOORBELL, 1: _CPU_PROXY, 2: _GPU_DOORBELL, 10: _GPU_DOORBELL_WITHOUT_LOCK}
"""The handler for each value of NCCL_GIN_GDAKI_NIC_HANDLER. With 0, NCCL lets the GPU ring the doorbell if it can."""


@dataclass(frozen=True)
class FetchObservation:
    """A fetch's result, and its counts as ranks x peers x contexts. The counts are None if the process failed."""

    result: Result
    stranded: Ints | None
    """The requests that were posted and never rung."""
    stranded_tolerance: Ints | int = 0
    """By how many requests the order in which warps took their slots may have changed `stranded`."""


def fetch(job: AnyJob, machine: Machine, *, installed: bool) -> FetchObservation:
    """Runs the job's fetch in one process, with the library's own kernels if `installed`, and otherwise with epsim's.

    Raises `UnavailableError` if it cannot run on this machine, or if those kernels cannot follow the job.
    """
    pattern = fetch_pattern(job, orders_rdma_writes=machine.orders_rdma_writes)
    _check_kernels_follow_job(pattern, installed=installed)
    _check_fits_machine(job, machine, pattern)
    plan = _plan(job, machine, pattern, installed=installed)
    with clean_up_on_sigterm(), hold_gpu_lock(), temporary_run_folder() as folder:
        plan_path(folder).write_text(plan.model_dump_json())
        # With the most connections to the GPU, a NIC's copies need not queue behind a kernel that waits for them.
        env = rank_environment(machine, {}) | {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}
        failure = launch([*_FETCH_COMMAND, str(folder)], ranks=[0], env=env, folder=folder, timeout_s=_TIMEOUT_S)
        if failure:
            outcome, findings = process_failure(failure)
            return FetchObservation(Result(outcome=outcome, evidence="emulated", findings=tuple(findings)), None)
        report = FetchReport.model_validate_json(report_path(folder, 0, 0).read_text())

    posted, rung, completed = np.moveaxis(np.array(report.counters), -1, 0)
    outcome, findings = _outcome_and_findings(report, posted, rung, completed, fix=pattern.doorbell_fix)
    result = Result(
        outcome=outcome,
        phases={"fetch": timed_phase([CallTimes(call_us=report.times_us)]) if outcome == "ok" else Phase()},
        evidence="emulated",
        evidence_notes=(
            _describe_kernels(pattern, installed=installed),
            f"NCCL {job.stack.nccl}'s own device code on one {machine.gpu_name}, with use_mcst {plan.use_mcst}",
            "through software NICs on host threads, with the ranks' kernels run one at a time, which checks queueing "
            "and protocol, and says nothing about a real fetch's time",
            f"{posted.sum()} requests posted, {rung.sum()} rung and {completed.sum()} completed",
        ),
        findings=tuple(findings),
    )
    # The order of the slots matters only on a QP whose doorbell was rung.
    tolerance = np.where(rung > 0, pattern.installed.max_slot_shift, 0) if installed else 0
    return FetchObservation(result, posted - rung, tolerance)


def fetch_pattern(job: AnyJob, *, orders_rdma_writes: bool) -> FetchPattern:
    """Raises `UnavailableError` if the job's library has no Engram fetch that can run on a GPU."""
    if not (make_pattern := backend_settings(job).fetch_pattern):
        raise UnavailableError(f"epsim has no GPU kernel for the Engram fetch of {job.stack.library}.")
    return make_pattern(job, orders_rdma_writes)


def _check_kernels_follow_job(pattern: FetchPattern, *, installed: bool) -> None:
    wheel = pattern.installed.wheel
    own_reason, library_reason = pattern.why_unsupported, pattern.installed.why_unsupported
    if installed and library_reason:
        alternative = "the simulator" if own_reason else "`--kernels epsim`"
        raise UnavailableError(
            f"{wheel.title} {wheel.version}'s own kernels cannot follow the scenario: {library_reason}. "
            f"Use {alternative}."
        )
    if not installed and own_reason:
        alternative = "the simulator" if library_reason else "`--kernels installed`"
        raise UnavailableError(f"epsim's fetch kernel cannot follow the scenario: {own_reason}. Use {alternative}.")
    if pattern.nic_handler not in _NIC_HANDLERS:
        raise UnavailableError(
            f"The software NIC has no doorbell for NCCL_GIN_GDAKI_NIC_HANDLER={pattern.nic_handler}."
        )
    if installed and pattern.nic_handler == _GPU_DOORBELL_WITHOUT_LOCK:
        raise UnavailableError(
            f"With NCCL_GIN_GDAKI_NIC_HANDLER={pattern.nic_handler}, one warp's doorbell can overwrite another's "
            "before the software NIC has read it. Leave that variable unset, or use the simulator."
        )


def _check_fits_machine(job: AnyJob, machine: Machine, pattern: FetchPattern) -> None:
    ep, num_requests = pattern.peers.shape
    if ep > _MAX_RANKS:
        raise UnavailableError(f"Each rank's software NIC is a thread, so ep is at most {_MAX_RANKS}, and not {ep}.")
    queue_bytes = ep // pattern.ranks_per_peer * pattern.num_contexts * pattern.qp_depth * _BYTES_PER_SLOT
    if ep * queue_bytes > machine.memory_bytes // 4:
        raise UnavailableError(f"The QPs of {ep} ranks are too large for one GPU. Lower ep or num_qps.")
    window_bytes = (ENTRIES_PER_RANK * pattern.ranks_per_peer + num_requests) * job.workload.hidden_bytes
    if ep * window_bytes > machine.memory_bytes // 4:
        raise UnavailableError(f"The fetched entries of {ep} ranks are too large for one GPU. Lower tokens.")


def _plan(job: AnyJob, machine: Machine, pattern: FetchPattern, *, installed: bool) -> FetchPlan:
    nccl, handler = vendor_wheels.find("nccl", str(job.stack.nccl)), _NIC_HANDLERS[pattern.nic_handler]
    return FetchPlan(
        kernel_library=build_engram(machine.arch, nccl, pattern.installed if installed else None),
        nic_library=build_nic(None, cuda_major=nccl.cuda_major),
        nic=software_nic_settings(job),
        peers=pattern.peers.tolist(),
        ranks_per_peer=pattern.ranks_per_peer,
        num_contexts=pattern.num_contexts,
        qp_depth=pattern.qp_depth,
        entry_bytes=job.workload.hidden_bytes,
        gets_per_doorbell=pattern.gets_per_doorbell,
        gets_per_block=pattern.gets_per_block,
        ring_last_get=pattern.ring_last_get,
        use_mcst=pattern.use_mcst,
        nic_handler=handler,
        cpu_proxy=handler == _CPU_PROXY,
        seed=job.workload.seed,
    )


def _describe_kernels(pattern: FetchPattern, *, installed: bool) -> str:
    if not installed:
        return "epsim's own fetch and wait kernels"
    wheel = pattern.installed.wheel
    return f"{wheel.title} {wheel.version}'s own fetch and wait kernels, from {library_headers.find(wheel)}"


def _outcome_and_findings(
    report: FetchReport, posted: Ints, rung: Ints, completed: Ints, *, fix: str
) -> tuple[Outcome, list[Finding]]:
    if not (stuck := report.stuck):
        wrong = [Finding(id="gpu-wrong-output", message=report.wrong)] if report.wrong else []
        return "corrupt" if wrong else "ok", wrong
    rank = stuck.rank
    if (completed != rung).any() or (posted[rank] == rung[rank]).all():
        message = (
            f"Rank {rank}'s {stuck.kernel} kernel was still running when no QP had moved for {stuck.idle_s:g} s. "
            f"It had {posted[rank].sum()} requests posted, {rung[rank].sum()} rung and "
            f"{completed[rank].sum()} completed."
        )
        return "timeout", [Finding(id="gpu-wait-timeout", message=message)]

    # As in the simulator's finding, a rank's queues to itself come after its others.
    queues = sorted(np.argwhere(posted > rung).tolist(), key=lambda queue: (queue[0], queue[0] == queue[1]))
    counts = [(queue, int(posted[*queue]), int(rung[*queue])) for queue in queues]
    finding = doorbell_finding(counts, "get", "fetch", sorted({queue[0] for queue in queues}))
    return "hang", [finding.model_copy(update={"fix": fix})]
