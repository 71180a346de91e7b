"""What a careful operator would choose for DeepEP V2."""

from dataclasses import replace

from epsim.libraries.deepep_v2 import layout, sizing
from epsim.libraries.deepep_v2.buffers import size_hint
from epsim.libraries.deepep_v2.settings import V2Job
from epsim.libraries.shared import connectivity


def apply_defaults(job: V2Job) -> V2Job:
    engram, allocated = job.workload.mode == "engram", 129 if job.options.allow_hybrid_mode else 17
    job = job.fill_dtype("bf16" if engram else "fp8")
    job = job.fill_options(num_allocated_qps=max(allocated, job.options.num_qps), num_bytes=size_hint(job))
    if engram:
        return job
    if not connectivity.has_gpudirect_nics(job) and layout.domain_size(job) == job.workload.ep:
        job = job.fill_env(EP_DISABLE_GIN="1")
    job = _unless_nonzero(job, "num_sms", sizing.theoretical_num_sms(job))
    job = _unless_nonzero(job, "num_qps", sizing.theoretical_num_qps(job))
    return job.fill_options(do_cpu_sync=not job.workload.cached_handle, do_expand=job.options.do_zero_padding)


def _unless_nonzero(job: V2Job, option: str, estimate: int) -> V2Job:
    """To DeepEP a stated 0 also asks for its estimate."""
    return replace(job, options=job.options.model_copy(update={option: getattr(job.options, option) or estimate}))
