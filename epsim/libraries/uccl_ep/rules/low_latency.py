"""The checks in UCCL-EP's low-latency dispatch and combine, and in the proxy that sends their writes."""

from epsim._util.units_and_rounding import ceil_div
from epsim.libraries.deepep_v1.rules import low_latency as v1
from epsim.libraries.rule import Rules, join_numbers, verbatim
from epsim.libraries.shared import workload_rules
from epsim.libraries.shared.deepep_errors import device_assert, host_assert
from epsim.libraries.uccl_ep.buffer_sizes import low_latency_layout_bytes
from epsim.libraries.uccl_ep.kernel_config import counts_at_receiver, crosses_nodes, is_amd
from epsim.libraries.uccl_ep.options_and_features import UcclJob
from epsim.libraries.uccl_ep.rules.kept_from_v1 import keep

rules = Rules[UcclJob](
    "Low-latency mode",
    source="uccl da914a2, ep/src/internode_ll.cu and ep/src/uccl_ep.cc",
    applies=lambda job: job.workload.mode == "low_latency",
)

_HIDDEN_SIZES = (2048, 2560, 4096, 5120, 6144, 7168, 8192)
_AMD_FIX = "On AMD GPUs, build from before PR 1016 (stack.features.max_topk = 9), or use normal mode."

rules.add_shared(
    workload_rules.check_tokens_are_at_most_max_tokens, host_assert, "x_rows <= num_max_dispatch_tokens_per_rank"
)
keep(rules, v1.check_slots_are_multiple_of_4, text="(num_ranks * num_max_dispatch_tokens_per_rank) % 4 == 0 && ...")
rules.add_shared(workload_rules.check_fp8_hidden_is_multiple_of_512, host_assert, "x_cols % 512 == 0")


@rules.add(
    "buffer-too-small",
    host_assert,
    "layout.total_bytes <= ...",
    fix="Take num_rdma_bytes from get_low_latency_rdma_size_hint.",
)
def check_layout_fits_buffer(job: UcclJob) -> str | None:
    """The low-latency layout fits in `num_rdma_bytes`."""
    needed, given = low_latency_layout_bytes(job), job.options.num_rdma_bytes
    return f"the layout takes {needed} bytes, and num_rdma_bytes is {given}" if needed > given else None


@rules.add(
    "too-few-warps",
    host_assert,
    "kNumMaxTopK + 1 <= num_warp_groups * num_warps_per_group",
    fix=f"{_AMD_FIX} On other GPUs, use fewer experts.",
    source="uccl da914a2, ep/src/internode_ll.cu; InferenceX 843c625, experimental/CollectiveX/README.md",
)
def check_block_has_warp_per_selection(job: UcclJob) -> str | None:
    """A block has more warps than `max_topk`. It has at most 32, or on AMD GPUs 16."""
    num_groups = ceil_div(job.workload.experts, job.topology.gpu.num_sms)
    warps, needed = (16 if is_amd(job) else 32) // num_groups * num_groups, job.features.max_topk + 1
    return f"a block has {warps} warps, and dispatch asks for {needed}" if warps < needed else None


@rules.add("amd-needs-older-build", verbatim, "", fix=_AMD_FIX, source="uccl 66170bc", severity="warning")
def check_amd_build_is_stated(job: UcclJob) -> str | None:
    """On AMD GPUs, the scenario states `max_topk`, since the newest build does not start there."""
    if not is_amd(job) or "max_topk" in job.stated.stack.features:
        return None
    return "this is for a build from before PR 1016 (2026-07-13). Later ones ask for 17 waves, and a block has 16"


@rules.add(
    "topk-too-large",
    host_assert,
    "num_topk <= kNumMaxTopK",
    fix="Rebuild with a higher kNumMaxTopK"
    " (stack.features.max_topk), which on AMD GPUs is at most 15, or use normal mode.",
)
def check_topk_is_at_most_max_topk(job: UcclJob) -> str | None:
    """`topk` is at most `max_topk`."""
    topk, limit = job.workload.topk, job.features.max_topk
    return f"top-{topk} is above the kernels' limit of {limit}" if topk > limit else None


@rules.add(
    "unsupported-hidden",
    host_assert,
    'false and "Unsupported hidden"',
    fix="Pad the hidden size to the next supported one, or use normal mode.",
    source="uccl da914a2, ep/include/ep_launch.cuh",
)
def check_hidden_has_kernel(job: UcclJob) -> str | None:
    """`hidden` is 2048, 2560, 4096, 5120, 6144, 7168 or 8192."""
    if (hidden := job.workload.hidden) in _HIDDEN_SIZES:
        return None
    return f"the kernels are compiled for hidden sizes {join_numbers(_HIDDEN_SIZES, 'and')}, and not {hidden}"


keep(rules, v1.check_experts_are_at_least_2)


@rules.add(
    "expert-overflows-command",
    device_assert,
    "expert_idx <= kLLExpertMask",
    fix="Use at most 1024 experts, or normal mode.",
    source="uccl da914a2, ep/include/uccl_ibgda.cuh",
)
def check_expert_fits_command(job: UcclJob) -> str | None:
    """Across nodes, there are at most 1024 experts."""
    experts = job.workload.experts
    return f"a command has 10 bits for one of {experts} experts" if experts > 1024 and crosses_nodes(job) else None


@rules.add(
    "expert-overflows-immediate",
    verbatim,
    "exceeds 9-bit limit (max 511)",
    fix="Use a build with PR 1021 (stack.features.has_10_bit_expert_index), or normal mode.",
    source="uccl 828a8d3",
)
def check_expert_fits_immediate(job: UcclJob) -> str | None:
    """On EFA without `has_10_bit_expert_index`, there are at most 512 experts."""
    experts = job.workload.experts
    overflows = experts > 512 and counts_at_receiver(job) and not job.features.has_10_bit_expert_index
    return f"the immediate of combine's writes has 9 bits for one of {experts} experts" if overflows else None


@rules.add(
    "rank-overflows-immediate",
    verbatim,
    "exceeds 6-bit limit (max 63)",
    fix="Use at most 64 ranks, or normal mode.",
    source="uccl da914a2, ep/include/rdma.hpp",
    inferred=True,
)
def check_rank_fits_immediate(job: UcclJob) -> str | None:
    """On EFA, `ep` is at most 64."""
    ep = job.workload.ep
    return f"a write's immediate has 6 bits for one of {ep} senders" if ep > 64 and counts_at_receiver(job) else None


@rules.add(
    "rank-overflows-command",
    verbatim,
    "",
    fix="Use at most 256 ranks.",
    source="uccl da914a2, ep/include/ring_buffer.cuh",
    inferred=True,
)
def check_rank_fits_command(job: UcclJob) -> str | None:
    """`ep` is at most 256."""
    ep = job.workload.ep
    return f"a command has 8 bits for one of {ep} ranks, so writes go to the wrong ones" if ep > 256 else None
