"""What a careful operator would choose for DeepEP V2."""

from epsim.libraries.deepep_v2.settings import V2Job


def complete(job: V2Job) -> V2Job:
    allocated = 129 if job.options.allow_hybrid_mode else 17
    return job.fill_dtype("bf16").fill_options(num_allocated_qps=max(allocated, job.options.num_qps))
