"""Checks in dispatch, combine and Engram fetch, and as their kernels are compiled."""

from epsim.libraries.deepep_v2 import layout, sizing
from epsim.libraries.deepep_v2.buffers import needed_bytes
from epsim.libraries.deepep_v2.settings import V2Job
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import common_rules
from epsim.libraries.shared.deepep_errors import compiler, device, host, python

_SOURCE = "DeepEP dd758ca, csrc/elastic/buffer.hpp, elastic.py and impls/"


def _moves_tokens(job: V2Job) -> bool:
    return job.workload.mode != "engram"


rules = Rules[V2Job]("Every call", source=_SOURCE)
tokens = Rules[V2Job]("Dispatch and combine", source=_SOURCE, applies=_moves_tokens)
direct = Rules[V2Job](
    "Direct kernels", source=_SOURCE, applies=lambda job: _moves_tokens(job) and layout.scale_out(job) == 1
)
hybrid = Rules[V2Job](
    "Hybrid kernels", source=_SOURCE, applies=lambda job: _moves_tokens(job) and layout.scale_out(job) > 1
)


@rules.add("too-few-qps", python, "Allocated QPs are not enough", fix="Raise num_allocated_qps, or lower num_qps.")
def _(job: V2Job) -> str | None:
    """`num_qps` is at most `num_allocated_qps`."""
    used, allocated = job.options.num_qps, job.options.num_allocated_qps
    return f"{used} QPs asked for, and {allocated} allocated" if used > allocated else None


rules.adopt(common_rules.dtype_is_bf16_or_fp8, inferred=True)
rules.adopt(common_rules.tokens_fit, host, "num_tokens <= num_max_tokens_per_rank")


def _layout_check(job: V2Job, text: str) -> str:
    return host(job, text if _moves_tokens(job) else "... <= num_gpu_buffer_bytes")


@rules.add(
    "buffer-too-small",
    _layout_check,
    "get_dispatch_buffer_size(...) <= ...",
    fix="Take num_bytes from get_buffer_size_hint.",
)
def _(job: V2Job) -> str | None:
    """The layout, or Engram's fetched rows, fit `num_bytes`."""
    needed, given = needed_bytes(job), job.options.num_bytes
    return f"the layout takes {needed} bytes, and num_bytes is {given}" if needed > given else None


tokens.adopt(common_rules.experts_divide, host, "num_experts % nccl_context->num_ranks == 0")


@tokens.add("cpu-sync-with-cached-handle", python, "Cannot do CPU sync with cached handle", fix="Drop do_cpu_sync.")
def _(job: V2Job) -> str | None:
    """`do_cpu_sync` and `cached_handle` are not both set."""
    both = job.options.do_cpu_sync and job.workload.cached_handle
    return "a cached handle exchanges no counts for the CPU to wait on" if both else None


@tokens.add("padding-without-expand", host, "not do_zero_padding or do_expand", fix="Set do_expand.")
def _(job: V2Job) -> str | None:
    """`do_zero_padding` comes with `do_expand`."""
    unexpanded = job.options.do_zero_padding and not job.options.do_expand
    return "only an expanded output has padding" if unexpanded else None


tokens.adopt(common_rules.sms_exist, host, "num_sms <= jit::device_runtime->get_num_sms()")


@tokens.add(
    "token-not-multiple-of-32-bytes", host, "num_hidden_bytes % ptx::kNumTMAAlignBytes == 0", fix="Pad the hidden size."
)
def _(job: V2Job) -> str | None:
    """A token's values take a multiple of 32 bytes."""
    size = job.workload.hidden_bytes
    return f"TMA cannot move a token of {size} bytes" if size % layout.TMA_ALIGNMENT_BYTES else None


@tokens.add("too-many-experts", host, "num_experts <= kNumMaxExperts", fix="Use at most 2048 experts, or nccl.")
def _(job: V2Job) -> str | None:
    """There are at most 2048 experts."""
    count = job.workload.experts
    return f"the workspace has room for 2048 experts, and not {count}" if count > 2048 else None


@tokens.add("too-many-local-experts", host, "num_experts_per_rank <= kNumMaxExpertsPerRank", fix="Raise ep.")
def _(job: V2Job) -> str | None:
    """A rank has at most 256 experts."""
    count = job.workload.local_experts
    return f"the workspace has room for 256 experts on a rank, and not {count}" if count > 256 else None


tokens.adopt(common_rules.topk_fits_a_warp, compiler, "Insufficient lanes")


@tokens.add("token-exceeds-shared-memory", verbatim, "", fix="Use a smaller hidden size, or nccl.", inferred=True)
def _(job: V2Job) -> str | None:
    """Shared memory holds a token of each phase, and for a hybrid channel two."""
    needed = 1 if layout.scale_out(job) == 1 else 2
    if min(layout.dispatch_warps(job), layout.combine_warps(job)) >= needed:
        return None
    return f"tokens of hidden size {job.workload.hidden} do not fit {job.topology.gpu.shared_memory_kib} KiB"


tokens.adopt(common_rules.combine_hidden_fits, compiler, "Invalid hidden")


@direct.add("too-few-threads", compiler, "Insufficient threads", fix="Allow hybrid mode, or lower ep.")
def _(job: V2Job) -> str | None:
    """A block has a thread for each rank."""
    threads = 32 * (layout.NOTIFY_WARPS + layout.dispatch_warps(job))
    return f"a block of {threads} threads cannot signal {job.workload.ep} ranks" if job.workload.ep > threads else None


@hybrid.add("link-speed-unknown", verbatim, "ZeroDivisionError", fix="Set num_sms yourself.", inferred=True)
def _(job: V2Job) -> str | None:
    """With `num_sms = 0`, DeepEP can read the NVLink speed."""
    unknown = job.stated.stack.options.get("num_sms") == 0 and not sizing.nvlink_gbytes_s(job)
    return "the SM estimate divides by the NVLink speed, and there is no NVLink" if unknown else None


@hybrid.add("too-many-hybrid-sms", host, "num_sms <= kNumMaxSMs", fix="Use at most 160 SMs.")
def _(job: V2Job) -> str | None:
    """`num_sms` is at most 160."""
    return f"there are channels for 160 SMs, and not {job.options.num_sms}" if job.options.num_sms > 160 else None


@hybrid.add(
    "too-many-domains",
    compiler,
    "Invalid number of scale-out ranks",
    fix="Lower ep, or set allow_hybrid_mode = false.",
)
def _(job: V2Job) -> str | None:
    """There are at most 32 NVLink domains."""
    count = layout.scale_out(job)
    return f"{count} NVLink domains are above a warp's 32 lanes" if count > 32 else None


@hybrid.add(
    "domain-too-large",
    compiler,
    "Invalid number of scale-up peers",
    fix="Place at most 64 ranks in each domain, keep to one domain, or set allow_hybrid_mode = false.",
)
def _(job: V2Job) -> str | None:
    """A domain has at most 64 ranks, so several full NVL72 racks fail."""
    size = layout.scale_up(job)
    return f"the hybrid kernels forward to 64 ranks, and a domain has {size}" if size > 64 else None


@hybrid.add("too-few-sms", device, '... "At least 2 SMs for a hybrid barrier"', fix="Use at least 2 SMs.")
def _(job: V2Job) -> str | None:
    """`num_sms` is at least 2."""
    return "the barrier's two levels each take an SM" if job.options.num_sms < 2 else None
