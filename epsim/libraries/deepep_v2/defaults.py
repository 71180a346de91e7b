"""The settings that epsim chooses for DeepEP V2 where a scenario leaves them out."""

from dataclasses import replace

from packaging.version import Version

from epsim.libraries.deepep_v2 import engram_batches, scale_out, sm_and_qp_counts
from epsim.libraries.deepep_v2.buffer_sizes import size_hint_bytes
from epsim.libraries.deepep_v2.options_and_features import V2Job
from epsim.libraries.shared import connectivity, nccl_gin

NCCL_FOR_2_5 = Version("2.32.3")
"""The oldest NCCL that DeepEP 2.5 accepts."""


def apply_defaults(job: V2Job) -> V2Job:
    """Returns the job with the data type, buffer size, and SM and QP counts that DeepEP itself would suggest."""
    is_engram = job.workload.mode == "engram"
    job = _with_gin_settings(_with_version_features(job)).fill_dtype("bf16" if is_engram else "fp8")
    if is_engram and job.features.ring_last_batch:
        num_allocated_qps, _ = engram_batches.theoretical_config(job)
    else:
        num_allocated_qps = sm_and_qp_counts.default_num_allocated_qps(job)
    if is_engram:  # Its callers size the buffer for the QPs that they use.
        num_allocated_qps = max(num_allocated_qps, job.options.num_qps)
    job = job.fill_options(num_allocated_qps=num_allocated_qps, num_bytes=size_hint_bytes(job))
    if is_engram:
        return job
    num_sms = sm_and_qp_counts.theoretical_num_sms(job, rdma_gbytes_s=sm_and_qp_counts.port_gbytes_s(job))
    job = _fill_if_zero(job, "num_sms", num_sms)
    job = _fill_if_zero(job, "num_qps", sm_and_qp_counts.theoretical_num_qps(job))
    return job.fill_options(do_cpu_sync=not job.workload.cached_handle, do_expand=job.options.do_zero_padding)


def _with_version_features(job: V2Job) -> V2Job:
    """Fills in the features that the version has, and an NCCL that it accepts."""
    if job.stack.version < Version("2.5"):
        return job
    return job.fill_nccl(NCCL_FOR_2_5).fill_features(
        ring_last_batch=True,
        fences_direct_barrier=True,
        estimates_sms_for_combine=True,
        max_local_experts=512,
        requires_gdaki=not job.features.unordered_kernels,
    )


def _with_gin_settings(job: V2Job) -> V2Job:
    """Turns GIN off where it is neither needed nor usual, and sets it up on EFA as AWS advises."""
    network = job.topology.network
    has_gdaki = connectivity.has_gpudirect_nics(job) and network.supports_ibgda
    if not (has_gdaki or scale_out.uses_gin(job)):
        job = job.fill_env(EP_DISABLE_GIN="1")
    if not nccl_gin.needs_plugin(job):
        return job
    job = nccl_gin.with_efa_plugin(job)
    if job.features.unordered_kernels and "efa-gda" in nccl_gin.available_backends(job):
        job = job.fill_env(NCCL_GIN_TYPE=str(nccl_gin.GIN_TYPES["efa-gda"]))
    return job.fill_env(NCCL_SYM_GIN_KERNELS_ENABLE="0") if nccl_gin.backend(job) == "efa-gda" else job


def _fill_if_zero(job: V2Job, option: str, estimate: int) -> V2Job:
    """Sets an option to `estimate` if it is 0. DeepEP treats an explicit 0 as a request for its estimate too."""
    return replace(job, options=job.options.model_copy(update={option: getattr(job.options, option) or estimate}))
