"""The settings that epsim chooses for UCCL-EP where a scenario leaves them out."""

from epsim.libraries.deepep_v1.defaults import with_aligned_max_tokens
from epsim.libraries.deepep_v1.kernel_config import RANKS_PER_NODE
from epsim.libraries.uccl_ep.buffer_sizes import size_hints_bytes
from epsim.libraries.uccl_ep.kernel_config import counts_at_receiver, is_amd, needs_strict_flow_control, uses_tma
from epsim.libraries.uccl_ep.options_and_features import UcclJob


def apply_defaults(job: UcclJob) -> UcclJob:
    """Returns the job with the build, NICs, data type and options that suit its hardware and workload."""
    job = with_aligned_max_tokens(job).using_paths(stripes_over_nics=True)
    shape, low_latency = job.workload, job.workload.mode == "low_latency"
    has_fp8 = (uses_tma(job) or is_amd(job)) and shape.hidden % (512 if low_latency else 128) == 0
    job = job.fill_dtype("fp8" if has_fp8 else "bf16")
    if is_amd(job):
        job = job.fill_features(max_topk=9)
    if not low_latency:
        job = _with_normal_mode_defaults(job)
    nvl_bytes, rdma_bytes = size_hints_bytes(job)
    return job.fill_options(num_nvl_bytes=nvl_bytes, num_rdma_bytes=rdma_bytes)


def _with_normal_mode_defaults(job: UcclJob) -> UcclJob:
    ep = job.workload.ep
    amd_sms = 64 if ep < 4 * RANKS_PER_NODE else 32
    num_sms = amd_sms if is_amd(job) else job.options.num_sms
    job = job.fill_options(num_sms=min(num_sms, max(job.topology.num_sms // 2 * 2, 2)))
    if counts_at_receiver(job) and job.features.yields_in_sender_lock and ep in (16, 32):
        job = job.fill_options(num_max_rdma_chunked_recv_tokens=512)
    if needs_strict_flow_control(job):
        # These are the README's values for Thor 2. It allows Pollara 2 MiB.
        job = job.fill_env(UCCL_IB_MAX_INFLIGHT_NORMAL="1", UCCL_IB_MAX_INFLIGHT_BYTES=str(3 * 2**19))
    return job
