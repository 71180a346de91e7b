"""Rules about the workload's shape and data type that several libraries share."""

from epsim.job.job import AnyJob
from epsim.libraries.rule import shared_rules, verbatim

_shared = shared_rules()


@_shared.add("experts-not-divisible", verbatim, "", fix="Change ep, or add redundant experts up to a multiple of it.")
def check_ep_divides_experts(job: AnyJob) -> str | None:
    """`ep` divides `experts`."""
    shape = job.workload
    return f"{shape.experts} experts do not divide among {shape.ep} ranks" if shape.experts % shape.ep else None


@_shared.add("tokens-exceed-max", verbatim, "", fix="Raise max_tokens, and the buffer with it, or split the batch.")
def check_tokens_are_at_most_max_tokens(job: AnyJob) -> str | None:
    """`tokens` is at most `max_tokens`."""
    shape = job.workload
    return f"{shape.tokens} tokens, with slots for {shape.max_tokens}" if shape.tokens > shape.max_tokens else None


@_shared.add("topk-too-large", verbatim, "", fix="Select at most 32 experts, or use another library.")
def check_topk_is_at_most_32(job: AnyJob) -> str | None:
    """`topk` is at most 32, the number of lanes in a warp."""
    return f"top-{job.workload.topk} is above a warp's 32 lanes" if job.workload.topk > 32 else None


@_shared.add("unsupported-dtype", verbatim, "", fix="Dispatch FP8 or BF16, or use trtllm or nccl for NVFP4.")
def check_dtype_is_bf16_or_fp8(job: AnyJob) -> str | None:
    """`dispatch_dtype` is BF16 or FP8."""
    return f"{job.stack.library} has no NVFP4 dispatch" if job.workload.dispatch_dtype == "nvfp4" else None


@_shared.add("fp8-hidden-not-multiple-of-512", verbatim, "", fix="Pad the hidden size, or dispatch BF16.")
def check_fp8_hidden_is_multiple_of_512(job: AnyJob) -> str | None:
    """With FP8, `hidden` is a multiple of 512."""
    shape = job.workload
    misaligned = shape.dispatch_dtype == "fp8" and shape.hidden % 512
    return f"FP8 needs a hidden size that is a multiple of 512, not {shape.hidden}" if misaligned else None


@_shared.add("hidden-not-multiple-of-256", verbatim, "", fix="Pad the hidden size (2880 to 3072).")
def check_hidden_is_multiple_of_256(job: AnyJob) -> str | None:
    """`hidden` is a multiple of 256."""
    hidden = job.workload.hidden
    return f"a warp combines 256 channels at a time, and hidden size {hidden} is no multiple" if hidden % 256 else None
