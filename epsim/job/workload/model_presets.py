"""The sizes that decide a mixture-of-experts model's traffic, and their values for well-known models.

The pytest plugin imports this module in every pytest run, so it must not import numpy, pydantic or networkx.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MoeModel:
    """The sizes of a mixture-of-experts model.

    `moe_layers`, `num_layers`, `moe_intermediate_size` and `shared_experts` are 0 if a scenario names no model.
    """

    hidden: int
    """The number of elements per token that the routed experts receive."""
    experts: int
    """The number of routed experts per MoE layer."""
    topk: int
    """The number of routed experts that each token selects."""
    moe_layers: int
    """The number of layers that have routed experts."""
    groups: int = 1
    """The number of equal groups that the experts are divided into."""
    topk_groups: int = 1
    """The largest number of groups in which one token may select experts."""
    num_layers: int = 0
    """The number of layers, including the dense ones."""
    moe_intermediate_size: int = 0
    """The intermediate size of one expert's feed-forward network."""
    shared_experts: int = 0
    """The number of experts per MoE layer that every token uses."""


# These values come from each model's config.json on Hugging Face.
MODEL_PRESETS = {
    "deepseek-v3": MoeModel(
        hidden=7168,
        experts=256,
        topk=8,
        moe_layers=58,
        groups=8,
        topk_groups=4,
        num_layers=61,
        moe_intermediate_size=2048,
        shared_experts=1,
    ),
    "gpt-oss-120b": MoeModel(
        hidden=2880, experts=128, topk=4, moe_layers=36, num_layers=36, moe_intermediate_size=2880
    ),
    "kimi-k2": MoeModel(
        hidden=7168, experts=384, topk=8, moe_layers=60, num_layers=61, moe_intermediate_size=2048, shared_experts=1
    ),
    "mixtral-8x7b": MoeModel(hidden=4096, experts=8, topk=2, moe_layers=32, num_layers=32, moe_intermediate_size=14336),
    "qwen3-235b-a22b": MoeModel(
        hidden=4096, experts=128, topk=8, moe_layers=94, num_layers=94, moe_intermediate_size=1536
    ),
    "qwen3-30b-a3b": MoeModel(
        hidden=2048, experts=128, topk=8, moe_layers=48, num_layers=48, moe_intermediate_size=768
    ),
}
MODEL_ALIASES = {"deepseek-r1": "deepseek-v3", "mixtral": "mixtral-8x7b"}
