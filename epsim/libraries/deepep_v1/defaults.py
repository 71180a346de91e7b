"""The settings that epsim chooses for DeepEP V1 where a scenario leaves them out."""

import math
from dataclasses import replace

from packaging.version import Version

from epsim._util.units_and_rounding import round_up
from epsim.libraries.deepep_v1 import transport
from epsim.libraries.deepep_v1.buffer_sizes import size_hints_bytes
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.rule import JobT
from epsim.libraries.shared import nvshmem

EFA_PATCH_NVSHMEM = Version("3.7.0")
"""The oldest NVSHMEM that the patch for EFA works with."""


def apply_defaults(job: V1Job) -> V1Job:
    """Returns the job with the build, NICs, data type and options that suit its hardware and workload."""
    job = _with_usable_nics(with_aligned_max_tokens(_with_default_build(_with_efa_patch_base(job))))
    topology, shape, low_latency = job.topology, job.workload, job.workload.mode == "low_latency"
    if low_latency:
        depth = max(2 * (shape.max_tokens + 1), nvshmem.DEFAULT_QP_DEPTH)
        job = job.fill_env(NVSHMEM_QP_DEPTH=str(min(depth, nvshmem.QP_DEPTHS[-1])))
    has_fp8 = job.features.built_with_sm90 and shape.hidden % (512 if low_latency else 128) == 0
    job = job.fill_dtype("fp8" if has_fp8 else "bf16")
    job = job.fill_options(allow_mnnvl=topology.nvlink_spans_nodes)
    if not low_latency and topology.num_sms < job.options.num_sms:
        job = job.fill_options(num_sms=max(topology.num_sms // 2 * 2, 2))
    nvl_bytes, rdma_bytes = size_hints_bytes(job)
    return job.fill_options(
        low_latency_mode=low_latency,
        use_fabric=job.options.allow_mnnvl and job.features.has_use_fabric,
        num_qps_per_rank=max(shape.local_experts, 1) if low_latency else job.options.num_sms,
        num_nvl_bytes=nvl_bytes,
        num_rdma_bytes=rdma_bytes,
        **({"round_scale": True} if job.options.use_ue8m0 else {}),
    )


def _with_usable_nics(job: V1Job) -> V1Job:
    """Leaves the job with the NICs that NVSHMEM's transport can use, and says how each rank chooses among them."""
    if job.features.efa_patch:
        is_usable = transport.uses_libfabric(job) and job.topology.hosts.gpudirect_rdma
        return job.using_paths(stripes_over_nics=True) if is_usable else job.using_paths(usable_nics=())
    one_pe_per_host = job.workload.mode != "low_latency" and job.options.allow_nvlink_for_normal_mode
    choice = nvshmem.nic_choice(
        job, pe_is_alone_on_host=one_pe_per_host, named_per_process=job.features.nic_per_process
    )
    usable = [] if transport.lacks_ibgda_nics(job) else nvshmem.usable_nics(job)
    if len(usable) < job.topology.nics_per_node or choice != "nearest_least_used":
        return job.using_paths(usable_nics=tuple(usable), nic_choice=choice)
    return job


def _with_efa_patch_base(job: V1Job) -> V1Job:
    """Fills in what the patch for EFA is built on: commit 567632d, which follows 1.2.1, and NVSHMEM with libfabric."""
    if not job.features.efa_patch:
        return job
    stated, stack = job.stated.stack, job.stack
    version = stack.version if stated.version else Version("1.2.1")
    job = replace(
        job, stack=replace(stack, version=version, nvshmem=stack.nvshmem if stated.nvshmem else EFA_PATCH_NVSHMEM)
    )
    job = job.fill_features(low_latency_timeout=True, has_use_fabric=True, has_hidden_3072=True)
    return job.fill_env(NVSHMEM_REMOTE_TRANSPORT="libfabric")


def with_aligned_max_tokens(job: JobT) -> JobT:
    """Rounds the default `max_tokens` up, since the low-latency kernels need `ep` x `max_tokens` to divide by 4."""
    shape = job.workload
    if shape.mode != "low_latency" or job.stated.workload.max_tokens:
        return job
    return replace(job, workload=replace(shape, max_tokens=round_up(shape.tokens, 4 // math.gcd(shape.ep, 4))))


def _with_default_build(job: V1Job) -> V1Job:
    """Fills in the build switches that suit the GPU, and the upstream fixes that the version has."""
    suits_sm90 = job.topology.gpu.sm_version >= 90 and not job.stack.env_flag("DISABLE_SM90_FEATURES")
    job = job.fill_features(built_with_sm90=suits_sm90)
    job = job.fill_features(built_with_nvshmem=job.features.built_with_sm90)
    if job.stated.stack.version is None and not (job.features.built_with_sm90 and job.features.built_with_nvshmem):
        # 1.2.1 is the last release that can be built without the SM90 features or without NVSHMEM.
        job = replace(job, stack=replace(job.stack, version=Version("1.2.1")))
    job = job.fill_features(max_topk=16) if job.features.sglang_wheel else job
    is_2_1_or_later = job.stack.version.major >= 2
    return job.fill_features(
        low_latency_timeout=is_2_1_or_later, has_use_fabric=is_2_1_or_later, has_hidden_3072=is_2_1_or_later
    )
