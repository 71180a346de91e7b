"""The few numbers of a mixture-of-experts model that decide its traffic."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Model:
    hidden: int
    """The width of a token as the routed experts see it."""
    experts: int
    topk: int
    moe_layers: int
    groups: int = 1
    topk_groups: int = 1
    num_layers: int = 0
    """With the dense ones. Here and below, 0 where a scenario gives sizes and names no model."""
    moe_intermediate_size: int = 0
    shared_experts: int = 0


# From each model's config.json on Hugging Face.
PRESETS = {
    "deepseek-v3": Model(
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
    "gpt-oss-120b": Model(hidden=2880, experts=128, topk=4, moe_layers=36, num_layers=36, moe_intermediate_size=2880),
    "kimi-k2": Model(
        hidden=7168, experts=384, topk=8, moe_layers=60, num_layers=61, moe_intermediate_size=2048, shared_experts=1
    ),
    "mixtral-8x7b": Model(hidden=4096, experts=8, topk=2, moe_layers=32, num_layers=32, moe_intermediate_size=14336),
    "qwen3-235b-a22b": Model(
        hidden=4096, experts=128, topk=8, moe_layers=94, num_layers=94, moe_intermediate_size=1536
    ),
    "qwen3-30b-a3b": Model(hidden=2048, experts=128, topk=8, moe_layers=48, num_layers=48, moe_intermediate_size=768),
}
ALIASES = {"deepseek-r1": "deepseek-v3", "mixtral": "mixtral-8x7b"}
