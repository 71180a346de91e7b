"""The memory that a model's weights and KV cache take on one rank."""

from epsim.job.compute.attention import AttentionBatch, attention_kernels, kv_bytes_per_request, shard
from epsim.job.compute.number_formats import BF16, attention_format
from epsim.job.compute.step_shape import StepShape
from epsim.job.workload.model_presets import MoeModel


def expert_weight_bytes(model: MoeModel, shape: StepShape, local_experts: int) -> int:
    """Returns the size of one rank's routed experts and its copy of the shared experts, over all MoE layers."""
    shared_parameters = model.shared_experts * model.expert_parameters
    if model.architecture:
        shared_parameters = 3 * model.hidden * model.architecture.shared_intermediate_size
    parameters = local_experts * model.expert_parameters + shared_parameters
    return round((model.moe_layers + _draft_layers(shape)) * parameters * shape.weights.size_bytes)


def other_weight_bytes(model: MoeModel, shape: StepShape) -> int:
    """Returns the size of the attention, the routers, the dense layers, the embedding and the output head."""
    architecture = model.architecture
    assert architecture
    kernels = attention_kernels(
        shard(architecture.attention, shape.attention_tp),
        model.hidden,
        AttentionBatch(is_prefill=False, tokens=1, context=1),
        attention_format(shape.weights),
    )
    attention_bytes = sum(each.stored_bytes for each in (*kernels.projections, *kernels.core) if each.kind == "gemm")
    dense_parameters = model.dense_layers * 3 * model.hidden * architecture.dense_intermediate_size
    bf16_parameters = model.hidden * (model.moe_layers * model.experts + 2 * architecture.vocab_size)
    return round(
        (model.num_layers + _draft_layers(shape)) * attention_bytes
        + dense_parameters * shape.weights.size_bytes
        + bf16_parameters * BF16.size_bytes
    )


def request_kv_bytes(model: MoeModel, shape: StepShape) -> float:
    """Returns the size of one request's KV cache on each GPU that holds a part or a copy of it."""
    architecture = model.architecture
    assert architecture
    layer_bytes = kv_bytes_per_request(shard(architecture.attention, shape.attention_tp), shape.context, shape.kv)
    return (model.num_layers + _draft_layers(shape)) * layer_bytes


def kv_cache_bytes(model: MoeModel, shape: StepShape) -> int:
    """Returns the size of the KV cache of every request that a GPU's attention serves."""
    return round(max(shape.requests * shape.attention_tp, 1) * request_kv_bytes(model, shape))


def _draft_layers(shape: StepShape) -> int:
    """Every draft pass uses the same extra layer."""
    return min(shape.drafts, 1)
