"""The checks in DeepEP V1's low-latency dispatch and combine."""

from epsim._util.units_and_rounding import ceil_div
from epsim.libraries.deepep_v1 import transport
from epsim.libraries.deepep_v1.buffer_sizes import low_latency_layout_bytes
from epsim.libraries.deepep_v1.kernel_config import RANKS_PER_NODE
from epsim.libraries.deepep_v1.low_latency_dispatch_combine import warp_groups_per_block
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.deepep_v1.upstream_history import includes_73b6ea4
from epsim.libraries.rule import Rules, join_numbers, verbatim
from epsim.libraries.shared import nvshmem, workload_rules
from epsim.libraries.shared.deepep_errors import bare_python_assert, cuda_error, device_assert, host_assert

rules = Rules[V1Job](
    "Low-latency mode",
    source="DeepEP dd758ca, internode_ll.cu and csrc/legacy/buffer.hpp",
    applies=lambda job: job.workload.mode == "low_latency",
)

_QP_CHECK = "ibgda_get_state()->num_rc_per_pe >= num_local_experts"
_HIDDEN_SIZES = (2048, 2560, 4096, 5120, 6144, 7168, 8192)
_NORMAL_BUFFER_MESSAGE = "the buffer was made for normal mode only"


def _lacks_qp_depth(job: V1Job) -> bool:
    """Returns whether dispatch reads the QP depth of a buffer that never started NVSHMEM, and so has none."""
    return includes_73b6ea4(job) and not job.options.low_latency_mode and job.workload.ep <= RANKS_PER_NODE


@rules.add(
    "not-a-low-latency-buffer",
    verbatim,
    "'Buffer' object has no attribute 'nvshmem_qp_depth'",
    fix="Make the buffer with low_latency_mode = true.",
    source="DeepEP d981409",
)
def check_buffer_has_qp_depth(job: V1Job) -> str | None:
    """A buffer for at most 8 ranks was made with `low_latency_mode`, without which it has no QP depth to check."""
    return _NORMAL_BUFFER_MESSAGE if _lacks_qp_depth(job) else None


@rules.add(
    "qp-depth-too-small",
    bare_python_assert,
    "assert self.nvshmem_qp_depth >= (num_max_dispatch_tokens_per_rank + 1) * 2",
    fix="Set NVSHMEM_QP_DEPTH to at least 2 x (max_tokens + 1), or lower max_tokens.",
    source="DeepEP d981409",
)
def check_qp_depth_covers_max_tokens(job: V1Job) -> str | None:
    """`NVSHMEM_QP_DEPTH` is at least 2 x (`max_tokens` + 1). The tag v1.2.1 does not check this."""
    if not includes_73b6ea4(job):
        return None
    depth, needed = nvshmem.qp_depth(job), 2 * (job.workload.max_tokens + 1)
    return f"NVSHMEM_QP_DEPTH is {depth}, and max_tokens needs {needed}" if depth < needed else None


@rules.add(
    "not-a-low-latency-buffer",
    host_assert,
    "low_latency_mode",
    fix="Make the buffer with low_latency_mode = true.",
)
def check_buffer_is_for_low_latency_mode(job: V1Job) -> str | None:
    """The buffer was made with `low_latency_mode`."""
    return None if job.options.low_latency_mode or _lacks_qp_depth(job) else _NORMAL_BUFFER_MESSAGE


@rules.add(
    "hidden-not-multiple-of-128",
    host_assert,
    "x.size(1) % sizeof(int4) == 0 and x.size(1) % 128 == 0",
    fix="Pad the hidden size to one that the kernels are compiled for.",
)
def check_hidden_is_multiple_of_128(job: V1Job) -> str | None:
    """`hidden` is a multiple of 128."""
    return f"hidden size {job.workload.hidden} is no multiple of 128" if job.workload.hidden % 128 else None


rules.add_shared(
    workload_rules.check_tokens_are_at_most_max_tokens,
    host_assert,
    "x.size(0) == topk_idx.size(0) and x.size(0) <= num_max_dispatch_tokens_per_rank",
    fix="Raise max_tokens (with the QP depth and the buffer), split the batch, or use normal mode.",
)
rules.add_shared(workload_rules.check_ep_divides_experts, host_assert, "num_experts % num_ranks == 0")


@rules.add(
    "buffer-too-small",
    host_assert,
    "layout.total_bytes <= num_rdma_bytes",
    fix="Take num_rdma_bytes from get_low_latency_rdma_size_hint.",
)
def check_layout_fits_buffer(job: V1Job) -> str | None:
    """The low-latency layout fits in `num_rdma_bytes`."""
    shape, given_bytes = job.workload, job.options.num_rdma_bytes
    needed_bytes = low_latency_layout_bytes(shape.max_tokens, shape.hidden, shape.experts)
    return (
        f"the layout takes {needed_bytes} bytes, and num_rdma_bytes is {given_bytes}"
        if needed_bytes > given_bytes
        else None
    )


def _negated_host_assert(job: V1Job, condition: str) -> str:
    """Formats a failed `not (condition)` assertion. Only the tag v1.2.1 prints a space after `not`."""
    return host_assert(job, f"not{'' if includes_73b6ea4(job) else ' '}({condition})")


@rules.add(
    "async-with-hook",
    _negated_host_assert,
    "async and return_recv_hook",
    fix="Set only one of async_finish and return_recv_hook.",
)
def check_async_finish_excludes_hook(job: V1Job) -> str | None:
    """`async_finish` and `return_recv_hook` are not both set."""
    both = job.options.async_finish and job.options.return_recv_hook
    return "a call can return an event or a hook, but not both" if both else None


@rules.add(
    "slots-not-multiple-of-4",
    host_assert,
    '... and "TMA requires the number of tokens to be multiple of 4"',
    fix="Round max_tokens up to a multiple of 4.",
)
def check_slots_are_multiple_of_4(job: V1Job) -> str | None:
    """`ep` x `max_tokens` is a multiple of 4."""
    slots = job.workload.ep * job.workload.max_tokens
    return f"ep x max_tokens is {slots}, which is no multiple of 4" if slots % 4 else None


rules.add_shared(workload_rules.check_fp8_hidden_is_multiple_of_512, host_assert, "hidden % 512 == 0")


@rules.add("ue8m0-without-rounding", host_assert, "round_scale", fix="Set round_scale.")
def check_ue8m0_has_round_scale(job: V1Job) -> str | None:
    """If `use_ue8m0` is set with FP8, so is `round_scale`."""
    return _unrounded_ue8m0_problem(job) if job.workload.dispatch_dtype == "fp8" else None


def _unrounded_ue8m0_problem(job: V1Job) -> str | None:
    unrounded = job.options.use_ue8m0 and not job.options.round_scale
    return "UE8M0 holds only scales that are powers of two" if unrounded else None


@rules.add(
    "no-warp-for-expert",
    host_assert,
    "num_warp_groups > 0 and num_warps_per_group > 0",
    fix="Use fewer experts, or normal mode.",
)
def check_experts_per_sm_are_at_most_32(job: V1Job) -> str | None:
    """There are at most 32 experts per SM."""
    return _experts_per_sm_problem(job, 32)


def _experts_per_sm_problem(job: V1Job, limit: int) -> str | None:
    if warp_groups_per_block(job) <= limit:
        return None
    return f"{job.workload.experts} experts are over {limit} for each of {job.topology.gpu.num_sms} SMs"


@rules.add(
    "topk-too-large",
    host_assert,
    "num_topk <= kNumMaxTopK",
    fix="Use SGLang's wheel (stack.features.sglang_wheel) up to top-16, rebuild with a higher kNumMaxTopK"
    " (stack.features.max_topk), or use normal mode.",
)
def check_topk_is_at_most_max_topk(job: V1Job) -> str | None:
    """`topk` is at most `max_topk`, which is 11 by default and 16 in SGLang's wheel."""
    topk, limit = job.workload.topk, job.features.max_topk
    return f"top-{topk} is above the kernels' limit of {limit}" if topk > limit else None


@rules.add(
    "ue8m0-without-rounding",
    host_assert,
    'round_scale and "UE8M0 SF requires `round_scale=True`"',
    fix="Set round_scale.",
)
def check_ue8m0_has_round_scale_without_fp8(job: V1Job) -> str | None:
    """If `use_ue8m0` is set with BF16, so is `round_scale`."""
    return _unrounded_ue8m0_problem(job) if job.workload.dispatch_dtype == "bf16" else None


@rules.add(
    "unsupported-hidden",
    host_assert,
    'false and "Unsupported hidden"',
    fix="Pad the hidden size to the next supported one (2880 to 3072, on 2.1.0), or use normal mode. For 3584, use"
    " SGLang's wheel (stack.features.sglang_wheel).",
    source="DeepEP dd758ca, launch.cuh",
)
def check_hidden_has_kernel(job: V1Job) -> str | None:
    """`hidden` is 2048, 2560, 4096, 5120, 6144, 7168 or 8192. 2.1.0 adds 3072, and SGLang's wheel 3584."""
    added = {3072: job.features.has_hidden_3072, 3584: job.features.sglang_wheel}
    sizes = sorted((*_HIDDEN_SIZES, *(size for size, is_compiled in added.items() if is_compiled)))
    if job.workload.hidden in sizes:
        return None
    return f"the kernels are compiled for hidden sizes {join_numbers(sizes, 'and')}, and not {job.workload.hidden}"


@rules.add(
    "cooperative-grid-exceeds-sms",
    cuda_error,
    "too many blocks in cooperative launch",
    fix="Use DeepEP 1b92be8 or later (stack.features.fits_grid_to_sms).",
    source="DeepEP issue 77 and 1b92be8",
)
def check_cooperative_grid_fits_sms(job: V1Job) -> str | None:
    """Without `fits_grid_to_sms`, there are at most 3 experts per SM."""
    blocks, sms = ceil_div(job.workload.experts, 3), job.topology.gpu.num_sms
    too_many = blocks > sms and not job.features.fits_grid_to_sms
    return f"{blocks} blocks of 3 experts must all be resident on {sms} SMs" if too_many else None


@rules.add("too-few-experts", device_assert, "num_sms > 1", fix="Use at least 2 experts.")
def check_experts_are_at_least_2(job: V1Job) -> str | None:
    """There are at least 2 experts."""
    return "one expert makes one block, and dispatch needs two" if job.workload.experts < 2 else None


def _fails_qp_check(job: V1Job) -> bool:
    """Returns whether the dispatch kernel's assertion on the number of QPs per peer fails."""
    if job.features.skip_qp_check_without_rdma and not transport.needs_rdma(job):
        return False
    return nvshmem.num_rc_per_pe(job, job.options.num_qps_per_rank) < job.workload.local_experts


@rules.add(
    "qp-check-without-rdma",
    device_assert,
    _QP_CHECK,
    fix="Use NVSHMEM 3.5 or earlier (torch 2.15 brings 3.7.2), give NVSHMEM a NIC, or apply DeepEP PR 695"
    " (stack.features.skip_qp_check_without_rdma).",
    source="DeepEP issue 774 and PR 695; NVSHMEM 04bf9aa, src/host/init/init.cu. Dating it to 3.6 is inferred",
    inferred=True,
)
def check_qp_count_passes_without_ibgda(job: V1Job) -> str | None:
    """Without IBGDA, the QP count that NVSHMEM leaves on the GPU still passes the kernel's check."""
    if nvshmem.has_ibgda(job) or not _fails_qp_check(job):
        return None
    return (
        f"IBGDA did not start, since {nvshmem.no_nic_reason(job)}, so NVSHMEM {job.stack.nvshmem}"
        f" leaves num_rc_per_pe at 0. Dispatch asks for {job.workload.local_experts} QPs"
        + ("" if transport.needs_rdma(job) else ", though no peer needs one")
    )


@rules.add("too-few-qps", device_assert, _QP_CHECK, fix="Set num_qps_per_rank to the number of local experts.")
def check_qps_cover_local_experts(job: V1Job) -> str | None:
    """`num_qps_per_rank` is at least the number of local experts."""
    if not (nvshmem.has_ibgda(job) and _fails_qp_check(job)):
        return None
    return f"{job.options.num_qps_per_rank} QPs for {job.workload.local_experts} local experts, which need one each"


@rules.add(
    "too-many-experts-per-sm",
    device_assert,
    "num_warps_per_group > 1 and num_warp_groups < 15",
    fix="Use fewer experts, or a GPU with more SMs.",
)
def check_experts_per_sm_are_at_most_14(job: V1Job) -> str | None:
    """There are at most 14 experts per SM."""
    return _experts_per_sm_problem(job, 14)


@rules.add(
    "zero-copy-with-logfmt",
    _negated_host_assert,
    "zero_copy and use_logfmt",
    fix="Set only one of zero_copy and use_logfmt.",
)
def check_zero_copy_excludes_logfmt(job: V1Job) -> str | None:
    """`zero_copy` and `use_logfmt` are not both set."""
    both = job.options.zero_copy and job.options.use_logfmt
    return "LogFMT compresses while it copies, and zero_copy leaves that copy out" if both else None
