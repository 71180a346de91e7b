"""Turns a job into a trial: the adapter, routes, software NIC and faults that the rank processes run."""

import math
import os

import numpy as np

from epsim._util.errors import InputError, UnavailableError
from epsim.backends.gpu import fault_injection
from epsim.backends.gpu.buffer_layout_and_limits import MAX_CHUNK_TOKENS
from epsim.backends.gpu.gpu_job import GpuJob, installed_library
from epsim.backends.gpu.nic.settings_and_counters import SoftwareNicSettings
from epsim.backends.gpu.rank_messages import AdapterClass, OwnKernelSettings, QpCheck, Rings, Trial, TrialShape
from epsim.job.job import AnyJob
from epsim.job.time_model_constants import EFFICIENCY
from epsim.libraries.gpu_backend_settings import IbgdaRequest, Startup

DEADLINE_VARIABLE = "EPSIM_GPU_DEADLINE_S"
_MAX_OWN_QPS = 1024
_EMULATED_REPEATS = {"num_repeats": 3, "calls_per_repeat": 1}


def build_trial(gpu_job: GpuJob, *, timed: bool = True) -> Trial:
    """Raises `UnavailableError` for a data type that the harness cannot check."""
    job, workload = gpu_job.job, gpu_job.job.workload
    if workload.dispatch_dtype not in ("bf16", "fp8"):
        raise UnavailableError(
            f"The GPU kernels dispatch 'bf16' or 'fp8', not {workload.dispatch_dtype!r}. "
            "Change workload.dispatch_dtype, or use the simulator."
        )
    shape = TrialShape(
        **{name: getattr(workload, name) for name in ("mode", "ep", "hidden", "experts", "topk", "cached_handle")},
        max_tokens=max(workload.max_tokens, 1),
        use_fp8=workload.dispatch_dtype == "fp8",
    )
    # The library itself counts its QPs even if it maps every peer.
    has_nic = gpu_job.crosses_software_nics or (
        gpu_job.kernels == "installed" and gpu_job.emulates_nics and _ibgda_request(gpu_job) is not None
    )
    trial = Trial(
        shape=shape,
        topk_idx=job.routing.topk_idx.tolist(),
        seed=workload.seed,
        p2p_groups=gpu_job.p2p_groups.tolist(),
        nic=software_nic_settings(job) if has_nic else None,
    )
    changes = _adapter_fields(gpu_job) | _stated_deadline() | (_EMULATED_REPEATS if trial.is_emulated else {})
    if not timed:
        changes |= {"num_repeats": 0, "check_again": False}
    return fault_injection.inject_faults(trial.model_copy(update=changes), gpu_job)


def library_startup(gpu_job: GpuJob) -> Startup:
    """Returns the build of epsim's kernels and their first steps. For an adapter, it names the NIC's NVSHMEM."""
    if gpu_job.kernels == "epsim" and not gpu_job.why_not_compared:
        return gpu_job.settings.startup(gpu_job.job)
    if gpu_job.kernels == "epsim":
        return Startup(nvshmem=gpu_job.machine.nvshmem)
    return Startup(nvshmem=str(gpu_job.job.stack.nvshmem))


def rank_variables(gpu_job: GpuJob) -> dict[str, str]:
    """Returns the scenario's variables, and those that the library exports before it starts NVSHMEM."""
    env, request = dict(gpu_job.job.stack.env), _ibgda_request(gpu_job)
    if gpu_job.kernels != "epsim":
        # A library exports its own settings, and needs only that NVSHMEM's transports are left as they are.
        return env | ({"NVSHMEM_IB_ENABLE_IBGDA": "1"} if request else {})
    nodes, groups = gpu_job.job.topology.node, gpu_job.p2p_groups
    if not any(np.ptp(nodes[groups == group]) for group in np.unique(groups)):
        env["NVSHMEM_DISABLE_MNNVL"] = "1"  # NVSHMEM would otherwise map other hosts, which the prediction does not.
    return env | (dict(request.env) if request and not gpu_job.emulates_nics else {})


def software_nic_settings(job: AnyJob) -> SoftwareNicSettings:
    """Returns a NIC with one GPU's share of the NICs' rate, and the latency from the first rank to the last."""
    topology = job.topology
    route = topology.routes(np.array([0]), np.array([topology.num_ranks - 1]), np.array([True]))
    return SoftwareNicSettings(
        gbytes_s=topology.gbit_per_gpu / 8 * job.constant(EFFICIENCY["network"]),
        latency_us=float(topology.links.latency_us[route].sum()),
        seed=job.stated.schedule or 0,
    )


def _ibgda_request(gpu_job: GpuJob) -> IbgdaRequest | None:
    return gpu_job.settings.ibgda_request(gpu_job.job)


def _adapter_fields(gpu_job: GpuJob) -> dict[str, object]:
    job, kernels = gpu_job.job, gpu_job.kernels
    if kernels == "epsim":
        return {"own": _own_kernel_settings(gpu_job)}
    options = job.options.model_dump(mode="json")
    if kernels != "installed":
        return {"adapter": kernels, "options": options}
    installed = installed_library(job.stack.library)
    module, name = installed.adapter.split(":")
    return {"adapter": AdapterClass(module=module, name=name), "options": options | installed.adapter_options(job)}


def _own_kernel_settings(gpu_job: GpuJob) -> OwnKernelSettings:
    job, workload, request, rings = gpu_job.job, gpu_job.job.workload, _ibgda_request(gpu_job), None
    if workload.mode == "normal":
        ring = gpu_job.settings.ring_size(job)
        chunk_tokens = min(max(ring.chunk_tokens, 1), MAX_CHUNK_TOKENS)
        rings = Rings(
            num_channels=min(job.options.num_sms, gpu_job.machine.sms_per_rank(workload.ep)) // 2,
            chunk_tokens=chunk_tokens,
            num_stages=ring.capacity_tokens // chunk_tokens,
        )
    qp_check = None
    if request and not rings and not gpu_job.why_not_compared:
        emulated_qps = request.qps_per_peer if gpu_job.emulates_nics else None
        qp_check = QpCheck(only_with_rdma=request.checks_only_with_rdma, num_emulated_qps=emulated_qps)
    wanted_qps = job.options.num_sms if rings else workload.local_experts
    return OwnKernelSettings(
        rings=rings,
        qps_per_peer=max(min(wanted_qps, _MAX_OWN_QPS // workload.ep), 1),
        qp_check=qp_check,
        needs_ibgda=gpu_job.has_remote_peers and gpu_job.has_real_nics and request is not None,
    )


def _stated_deadline() -> dict[str, object]:
    if not (text := os.environ.get(DEADLINE_VARIABLE)):
        return {}
    try:
        deadline_s = float(text)
    except ValueError:
        deadline_s = math.nan
    if not 0 < deadline_s < math.inf:
        raise InputError(f"{DEADLINE_VARIABLE} = {text!r}: expected a number of seconds above 0")
    return {"deadline_s": deadline_s}
