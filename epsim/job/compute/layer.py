"""The kernels of one layer and of the output head on the busiest GPU, grouped into the stages that overlap moves."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Literal

from epsim.job.compute import kernel_work
from epsim.job.compute.attention import attention_kernels, shard
from epsim.job.compute.kernel_work import KernelWork, elementwise, feed_forward, gemm
from epsim.job.compute.number_formats import BF16, attention_format
from epsim.job.compute.step_shape import StepShape
from epsim.job.workload.model_presets import MoeModel

Stage = Literal["projections", "attention", "router", "shared expert", "experts up", "experts down", "dense", "head"]
ATTENTION_STAGES: tuple[Stage, ...] = ("projections", "attention")
EXPERT_STAGES: tuple[Stage, ...] = ("router", "shared expert", "experts up", "experts down")


@dataclass(frozen=True, kw_only=True)
class ExpertShare:
    """The busiest rank's share of the routed experts, and what its library leaves for it to do."""

    local_experts: int
    max_over_mean_load: float = 1.0
    unsorted_per_token: float = 0.0
    """The number of tokens that it receives and must sort by expert, per token of its own batch."""
    casts_tokens: bool = False
    """Whether a kernel must quantise the tokens before dispatch."""


def expected_max_over_mean_load(mean_rows: float, ep: int, local_experts: int, popularity_spread: float) -> float:
    """Returns the busiest rank's expected load, from the randomness of routing and the experts' uneven popularity."""
    # This is Blom's approximation of the expected maximum of `ep` normal variables.
    deviations = NormalDist().inv_cdf((ep - 0.375) / (ep + 0.25))
    return min(1 + deviations * math.sqrt(1 / mean_rows + popularity_spread**2 / local_experts), ep)


def layer_kernels(model: MoeModel, shape: StepShape, share: ExpertShare) -> dict[Stage, list[KernelWork]]:
    """Returns the kernels of each stage. A model without an `architecture` has only those of its routed experts."""
    stages = _routed_expert_stages(model, shape, share)
    if not (architecture := model.architecture):
        return stages
    rows, hidden, weights = shape.rows, model.hidden, shape.weights
    attention = attention_kernels(
        shard(architecture.attention, shape.attention_tp), hidden, shape.attention_batch, attention_format(weights)
    )
    add_and_norm = elementwise(rows * hidden * 8)
    cast = kernel_work.quantise(rows * hidden, weights) if share.casts_tokens else []
    # SGLang, vLLM and TensorRT-LLM all launch the shared expert on a second stream.
    shared = feed_forward(rows, hidden, architecture.shared_intermediate_size, weights)
    shared = [replace(each, hides_floor=True) for each in shared]
    # Only the last token of a prompt is sampled.
    head_rows = max(shape.requests, 1) if shape.phase == "prefill" else rows
    return stages | {
        "projections": [add_and_norm, *attention.projections],
        "attention": [*attention.core, add_and_norm],
        "router": [gemm(rows, hidden, model.experts, BF16), kernel_work.top_k(rows, model.experts), *cast],
        "shared expert": [*shared, elementwise(rows * hidden * 6)] if shared else [],
        "dense": feed_forward(rows, hidden, architecture.dense_intermediate_size, weights),
        "head": [
            gemm(head_rows, hidden, architecture.vocab_size, BF16),
            elementwise(head_rows * architecture.vocab_size * 10),  # Sampling widens the logits and reads them again.
        ],
    }


def _routed_expert_stages(model: MoeModel, shape: StepShape, share: ExpertShare) -> dict[Stage, list[KernelWork]]:
    if not model.moe_intermediate_size:
        return {}
    rows = shape.rows * model.topk * share.max_over_mean_load
    active_experts = kernel_work.experts_with_rows(rows, share.local_experts)
    intermediate = model.expert_parameters / (3 * model.hidden)
    *up, down = kernel_work.routed_experts(rows, active_experts, model.hidden, intermediate, shape.weights)
    if not share.unsorted_per_token:
        return {"experts up": up, "experts down": [down]}
    sort, unsort = kernel_work.permutation(shape.rows * share.unsorted_per_token, rows, model.hidden, shape.weights)
    return {"experts up": [sort, *up], "experts down": [down, unsort]}
