"""The settings that epsim chooses for DeepEP V2 where a scenario leaves them out."""

from dataclasses import replace

from epsim.libraries.deepep_v2 import kernel_config, sm_and_qp_counts
from epsim.libraries.deepep_v2.buffer_sizes import size_hint_bytes
from epsim.libraries.deepep_v2.options_and_features import V2Job
from epsim.libraries.shared import connectivity


def apply_defaults(job: V2Job) -> V2Job:
    """Returns the job with the data type, buffer size, and SM and QP counts that DeepEP itself would suggest."""
    is_engram, num_allocated_qps = job.workload.mode == "engram", 129 if job.options.allow_hybrid_mode else 17
    job = job.fill_dtype("bf16" if is_engram else "fp8")
    job = job.fill_options(
        num_allocated_qps=max(num_allocated_qps, job.options.num_qps), num_bytes=size_hint_bytes(job)
    )
    if is_engram:
        return job
    if not connectivity.has_gpudirect_nics(job) and kernel_config.domain_size(job) == job.workload.ep:
        job = job.fill_env(EP_DISABLE_GIN="1")
    job = _fill_if_zero(job, "num_sms", sm_and_qp_counts.theoretical_num_sms(job))
    job = _fill_if_zero(job, "num_qps", sm_and_qp_counts.theoretical_num_qps(job))
    return job.fill_options(do_cpu_sync=not job.workload.cached_handle, do_expand=job.options.do_zero_padding)


def _fill_if_zero(job: V2Job, option: str, estimate: int) -> V2Job:
    """Sets an option to `estimate` if it is 0. DeepEP treats an explicit 0 as a request for its estimate too."""
    return replace(job, options=job.options.model_copy(update={option: getattr(job.options, option) or estimate}))
