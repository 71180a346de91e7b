"""The reasons why a machine, or the chosen kernels, cannot represent a scenario. Each function gives one or None."""

from epsim.backends.gpu.fault_injection import why_faults_are_unsupported
from epsim.backends.gpu.gpu_job import GpuJob, backend_settings, installed_library
from epsim.backends.gpu.kernel_choice import Kernels
from epsim.backends.gpu.machine import Machine
from epsim.formats.result import Result, failure_cause
from epsim.formats.scenario import Expect, Scenario
from epsim.job.job import AnyJob


def simulator_only_setting(scenario: Scenario) -> str | None:
    values = {
        "workload.calls and compute_us": scenario.workload.calls or scenario.workload.compute_us,
        "stack.unchecked": scenario.stack.unchecked,
    }
    return next((f"only the simulator follows {keys}" for keys, value in values.items() if value), None)


def hardware_mismatch(job: AnyJob, machine: Machine, kernels: Kernels) -> str | None:
    topology, startup = job.topology, backend_settings(job, kernels).startup(job)
    has_nics, uses_fabric = any(topology.nics), startup.fabric_handle != "unused" and job.workload.mode != "engram"
    if topology.num_nodes != machine.num_hosts and (machine.launcher or not has_nics):
        return f"it has {topology.num_nodes} nodes, and ranks were started on {machine.num_hosts}"
    if (uses_fabric or topology.nvlink_spans_nodes) and topology.hosts.imex_channel != machine.has_imex_channel:
        if machine.has_imex_channel:
            return "this machine has an IMEX channel, and the scenario has none"
        return "it has an IMEX channel, and this machine has none"
    # The portable build runs on any later GPU, and whether a fabric handle is refused does not depend on the GPU.
    if topology.gpu.sm_version // 10 != machine.capability[0] and not (startup.portable or uses_fabric):
        return f"it names the {topology.gpu.name}, and this machine has the {machine.gpu_name}"
    if machine.num_gpus > 1 and topology.has_full_nvlink != machine.nvlink:
        return f"its GPUs are joined by {'NVLink' if topology.has_full_nvlink else 'PCIe'}, and this machine's are not"
    if machine.num_nics and not has_nics and "NVSHMEM_HCA_LIST" not in job.stack.env:
        return "it has no RDMA NIC, and this machine has some. Hide them with stack.env.NVSHMEM_HCA_LIST"
    return None


def software_mismatch(gpu_job: GpuJob) -> str | None:
    job, stated = gpu_job.job, gpu_job.job.stated
    if reason := gpu_job.settings.why_unsupported(job) or why_faults_are_unsupported(gpu_job):
        return reason
    if not gpu_job.has_real_nics and (reason := gpu_job.settings.why_needs_real_nics(job)):
        return reason
    has_order = stated.uses_schedules or stated.cluster.network_routing
    if has_order and (gpu_job.is_fetch or not gpu_job.crosses_software_nics):
        return "only the simulator, or dispatch and combine over software NICs, follow schedules and network_routing"
    return _fetch_mismatch(gpu_job) if gpu_job.is_fetch else _kernels_mismatch(gpu_job)


def changed_failure(before: Result, there: str, after: Result, here: str) -> str | None:
    """Describes how two predictions of one scenario end differently, if they do. `there` and `here` name them."""
    ends = [
        "success" if result.outcome == "ok" else f"{failure_cause(result)} ({result.outcome})"
        for result in (before, after)
    ]
    return None if ends[0] == ends[1] else f"it ends in {ends[0]} {there}, and in {ends[1]} {here}"


def _fetch_mismatch(gpu_job: GpuJob) -> str | None:
    if gpu_job.kernels not in ("epsim", "installed"):
        return "an adapter dispatches and combines, and the scenario is an Engram fetch"
    return "an Engram fetch runs in one process, so start it without a launcher" if gpu_job.machine.launcher else None


def _kernels_mismatch(gpu_job: GpuJob) -> str | None:
    job = gpu_job.job
    expect = job.stated.expect or Expect()
    if gpu_job.crosses_software_nics and (expect.max_time_us or expect.slower_than):
        return "it expects a time, and software NICs are far slower than real ones"
    if gpu_job.kernels == "installed":
        installed = installed_library(job.stack.library)
        if gpu_job.crosses_software_nics and not installed.takes_software_nic:
            return f"its nodes are joined by NICs, and the software NIC does not attach to {job.stack.library}"
        cause = failure_cause(gpu_job.predicted)
        if gpu_job.crosses_software_nics and cause in installed.failures_needing_real_hosts:
            return f"it ends in {cause}, which takes real hosts and NICs to reproduce"
        return installed.why_unsupported(job)
    if gpu_job.kernels != "epsim" and job.workload.experts % job.workload.ep:
        return f"an adapter needs ep ({job.workload.ep}) to divide experts ({job.workload.experts})"
    crosses_nodes = gpu_job.predicted.outcome == "ok" and job.topology.num_nodes > 1
    if gpu_job.kernels == "epsim" and crosses_nodes and not gpu_job.settings.runs_across_nodes:
        return f"epsim's kernels run in place of {job.stack.library} only within one node"
    return None
