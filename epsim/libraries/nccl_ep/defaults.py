"""The settings that epsim chooses for NCCL EP where a scenario leaves them out."""

import math
from dataclasses import replace

from packaging.version import Version

from epsim._util.units_and_rounding import round_up
from epsim.libraries.nccl_ep import kernel_config
from epsim.libraries.nccl_ep.options_and_features import Features, NcclEpJob
from epsim.libraries.shared import nccl_gin

_NORMAL_SMS = 16


def apply_defaults(job: NcclEpJob) -> NcclEpJob:
    """Returns the job with its version's fixes, the library's own defaults, and an NCCL that has GIN on its network."""
    job = job.fill_features(**dict.fromkeys(Features.model_fields, job.stack.version >= Version("0.2")))
    job = _with_aligned_max_tokens(job.fill_dtype("bf16"))
    if nccl_gin.needs_plugin(job):
        job = nccl_gin.with_efa_plugin(job)
    shape, num_sms = job.workload, job.topology.num_sms
    job = job.fill_options(num_sms=min(_NORMAL_SMS, num_sms) if shape.mode == "normal" else num_sms)
    return job.fill_options(
        max_recv_tokens_per_rank=shape.ep * shape.max_tokens,
        num_qp_per_rank=kernel_config.CONTEXTS_PER_SM * job.options.num_sms,
    )


def _with_aligned_max_tokens(job: NcclEpJob) -> NcclEpJob:
    """Rounds the default `max_tokens` up, since each mode needs some multiple of it to divide by 4."""
    shape = job.workload
    if job.stated.workload.max_tokens:
        return job
    factor = kernel_config.domain_size(job) if shape.mode == "normal" else shape.local_experts
    return replace(job, workload=replace(shape, max_tokens=round_up(shape.tokens, 4 // math.gcd(factor, 4))))
