"""Checks in low-latency dispatch and combine."""

from epsim.libraries import nvshmem
from epsim.libraries.deepep_errors import device, host, python
from epsim.libraries.deepep_v1 import transport
from epsim.libraries.deepep_v1.buffers import low_latency_layout_bytes
from epsim.libraries.deepep_v1.low_latency import warp_groups_per_block
from epsim.libraries.deepep_v1.rules.startup import no_nic_reason
from epsim.libraries.deepep_v1.settings import V1Job
from epsim.libraries.rules import Rules

rules = Rules[V1Job](source="DeepEP dd758ca, internode_ll.cu and csrc/legacy/buffer.hpp", modes=["low_latency"])

_QP_CHECK = "ibgda_get_state()->num_rc_per_pe >= num_local_experts"
_HIDDEN_SIZES = (2048, 2560, 4096, 5120, 6144, 7168, 8192)


@rules.add(
    "qp-depth-too-small",
    python,
    "self.nvshmem_qp_depth >= (num_max_dispatch_tokens_per_rank + 1) * 2",
    fix="Set NVSHMEM_QP_DEPTH to at least 2 x (max_tokens + 1), or lower max_tokens.",
    source="DeepEP d981409",
    versions=">=2",
)
def _(job: V1Job) -> str | None:
    """`NVSHMEM_QP_DEPTH` is at least 2 x (`max_tokens` + 1)."""
    depth, needed = nvshmem.qp_depth(job), 2 * (job.workload.max_tokens + 1)
    return f"NVSHMEM_QP_DEPTH is {depth}, and max_tokens needs {needed}" if depth < needed else None


@rules.add(
    "hidden-not-multiple-of-128",
    host,
    "x.size(1) % sizeof(int4) == 0 and x.size(1) % 128 == 0",
    fix="Pad the hidden size to one that the kernels are compiled for.",
)
def _(job: V1Job) -> str | None:
    """`hidden` is a multiple of 128."""
    return f"hidden size {job.workload.hidden} is no multiple of 128" if job.workload.hidden % 128 else None


@rules.add(
    "tokens-exceed-max",
    host,
    "x.size(0) == topk_idx.size(0) and x.size(0) <= num_max_dispatch_tokens_per_rank",
    fix="Raise max_tokens (with the QP depth and the buffer), split the batch, or use normal mode.",
)
def _(job: V1Job) -> str | None:
    """`tokens` is at most `max_tokens`."""
    shape = job.workload
    return f"{shape.tokens} tokens, with slots for {shape.max_tokens}" if shape.tokens > shape.max_tokens else None


@rules.add(
    "experts-not-divisible",
    host,
    "num_experts % num_ranks == 0",
    fix="Change ep, or add redundant experts up to a multiple of it.",
)
def _(job: V1Job) -> str | None:
    """`ep` divides `experts`."""
    shape = job.workload
    return f"{shape.experts} experts do not divide among {shape.ep} ranks" if shape.experts % shape.ep else None


@rules.add(
    "buffer-too-small",
    host,
    "layout.total_bytes <= num_rdma_bytes",
    fix="Take num_rdma_bytes from get_low_latency_rdma_size_hint.",
)
def _(job: V1Job) -> str | None:
    """The layout fits `num_rdma_bytes`."""
    shape, given = job.workload, job.options.num_rdma_bytes
    needed = low_latency_layout_bytes(shape.max_tokens, shape.hidden, shape.experts)
    return f"the layout takes {needed} bytes, and num_rdma_bytes is {given}" if needed > given else None


@rules.add(
    "slots-not-multiple-of-4",
    host,
    "TMA requires the number of tokens to be multiple of 4",
    fix="Round max_tokens up to a multiple of 4.",
)
def _(job: V1Job) -> str | None:
    """`ep` x `max_tokens` is a multiple of 4."""
    slots = job.workload.ep * job.workload.max_tokens
    return f"ep x max_tokens is {slots}, which is no multiple of 4" if slots % 4 else None


@rules.add("fp8-hidden-not-multiple-of-512", host, "hidden % 512 == 0", fix="Pad the hidden size, or dispatch BF16.")
def _(job: V1Job) -> str | None:
    """With FP8, `hidden` is a multiple of 512."""
    shape = job.workload
    odd = shape.dispatch_dtype == "fp8" and shape.hidden % 512
    return f"FP8 needs a hidden size that is a multiple of 512, not {shape.hidden}" if odd else None


@rules.add(
    "topk-too-large",
    host,
    "num_topk <= kNumMaxTopK",
    fix="Rebuild with a higher kNumMaxTopK, or use normal mode.",
)
def _(job: V1Job) -> str | None:
    """`topk` is at most 11."""
    return f"top-{job.workload.topk} is above the kernels' limit of 11" if job.workload.topk > 11 else None


@rules.add(
    "unsupported-hidden",
    host,
    'false and "Unsupported hidden"',
    fix="Pad the hidden size to the next one listed (2880 to 3072, on 2.1.0), or use normal mode.",
    source="DeepEP dd758ca, launch.cuh",
)
def _(job: V1Job) -> str | None:
    """`hidden` is 2048, 2560, 4096, 5120, 6144, 7168 or 8192; 2.1.0 adds 3072."""
    sizes = sorted((*_HIDDEN_SIZES, 3072) if job.stack.version.major >= 2 else _HIDDEN_SIZES)
    if job.workload.hidden in sizes:
        return None
    return f"the kernels are compiled for hidden sizes {', '.join(map(str, sizes))}, and not {job.workload.hidden}"


@rules.add(
    "too-many-experts-per-sm",
    device,
    "num_warps_per_group > 1 and num_warp_groups < 15",
    fix="Use fewer experts, or a GPU with more SMs.",
)
def _(job: V1Job) -> str | None:
    """There are at most 14 experts for each SM."""
    too_many = warp_groups_per_block(job) > 14
    return (
        f"{job.workload.experts} experts are over 14 for each of {job.topology.gpu.num_sms} SMs" if too_many else None
    )


def _fails_qp_check(job: V1Job) -> bool:
    if job.features.skip_qp_check_without_rdma and not transport.needs_rdma(job):
        return False
    return nvshmem.num_rc_per_pe(job, job.options.num_qps_per_rank) < job.workload.local_experts


@rules.add(
    "qp-check-without-rdma",
    device,
    _QP_CHECK,
    fix="Use NVSHMEM 3.5 or earlier (torch 2.15 brings 3.7.2), give NVSHMEM a NIC, or apply DeepEP PR 695"
    " (features.skip_qp_check_without_rdma).",
    source="DeepEP issue 774 and PR 695; NVSHMEM 04bf9aa, src/host/init/init.cu. Dating it to 3.6 is inferred",
    inferred=True,
)
def _(job: V1Job) -> str | None:
    """Without IBGDA, the QP count that NVSHMEM leaves on the GPU still passes the kernel's check."""
    if nvshmem.has_ibgda(job) or not _fails_qp_check(job):
        return None
    return (
        f"IBGDA did not start, since {no_nic_reason(job)}, so NVSHMEM {job.stack.nvshmem} leaves num_rc_per_pe at 0."
        f" Dispatch asks for {job.workload.local_experts} QPs"
        + ("" if transport.needs_rdma(job) else ", though no peer needs one")
    )


@rules.add("too-few-qps", device, _QP_CHECK, fix="Set num_qps_per_rank to the number of local experts.")
def _(job: V1Job) -> str | None:
    """`num_qps_per_rank` is at least the number of local experts."""
    if not (nvshmem.has_ibgda(job) and _fails_qp_check(job)):
        return None
    return f"{job.options.num_qps_per_rank} QPs for {job.workload.local_experts} local experts, which need one each"
