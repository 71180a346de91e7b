"""The sizes that decide a mixture-of-experts model's traffic, and their values for well-known models.

The pytest plugin imports this module in every pytest run, so it must not import numpy, pydantic or networkx.
"""

from dataclasses import dataclass, replace

from epsim.job.workload.architecture import Architecture, GroupedQueryAttention, LatentAttention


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
    has_gated_experts: bool = True
    """Whether an expert has a gate besides its up and down projections."""
    architecture: Architecture | None = None
    """The sizes of the other parts, or None if epsim cannot estimate the model's compute time."""
    why_no_architecture: str = ""
    """Why `architecture` is None, if it is."""
    why_no_moe_layers: str = ""
    """Why `moe_layers` is 0 for a model from a config, if it is."""

    @property
    def expert_parameters(self) -> int:
        return (3 if self.has_gated_experts else 2) * self.hidden * self.moe_intermediate_size

    @property
    def routing_sizes(self) -> dict[str, int]:
        """The fields that `epsim list` and `epsim inspect` show."""
        return {name: value for name, value in vars(self).items() if type(value) is int}

    def redundant_experts_for(self, ep: int, at_least: int) -> int:
        """Returns the fewest redundant experts that give each of `ep` ranks the same number."""
        return at_least + -(self.experts + at_least) % ep

    @property
    def dense_layers(self) -> int:
        return max(self.num_layers - self.moe_layers, 0)


_DEEPSEEK_ARCHITECTURE = Architecture(
    attention=LatentAttention(heads=128, query_rank=1536),
    vocab_size=129280,
    dense_intermediate_size=18432,
    shared_intermediate_size=2048,
)
_DEEPSEEK_V3 = MoeModel(
    hidden=7168,
    experts=256,
    topk=8,
    moe_layers=58,
    groups=8,
    topk_groups=4,
    num_layers=61,
    moe_intermediate_size=2048,
    shared_experts=1,
    architecture=_DEEPSEEK_ARCHITECTURE,
)
_SPARSE_ATTENTION = LatentAttention(heads=128, query_rank=1536, index_heads=64, index_dim=128, index_topk=2048)

# These values come from each model's config.json on Hugging Face.
MODEL_PRESETS = {
    "deepseek-v3": _DEEPSEEK_V3,
    "deepseek-v3.2": replace(_DEEPSEEK_V3, architecture=replace(_DEEPSEEK_ARCHITECTURE, attention=_SPARSE_ATTENTION)),
    "gpt-oss-120b": MoeModel(
        hidden=2880,
        experts=128,
        topk=4,
        moe_layers=36,
        num_layers=36,
        moe_intermediate_size=2880,
        architecture=Architecture(
            attention=GroupedQueryAttention(heads=64, kv_heads=8, head_dim=64, window=128, window_share=0.5),
            vocab_size=201088,
            default_weights="mxfp4",
        ),
    ),
    "kimi-k2": MoeModel(
        hidden=7168,
        experts=384,
        topk=8,
        moe_layers=60,
        num_layers=61,
        moe_intermediate_size=2048,
        shared_experts=1,
        architecture=replace(
            _DEEPSEEK_ARCHITECTURE, attention=LatentAttention(heads=64, query_rank=1536), vocab_size=163840
        ),
    ),
    "mixtral-8x7b": MoeModel(
        hidden=4096,
        experts=8,
        topk=2,
        moe_layers=32,
        num_layers=32,
        moe_intermediate_size=14336,
        architecture=Architecture(
            attention=GroupedQueryAttention(heads=32, kv_heads=8, head_dim=128), vocab_size=32000
        ),
    ),
    "qwen3-235b-a22b": MoeModel(
        hidden=4096,
        experts=128,
        topk=8,
        moe_layers=94,
        num_layers=94,
        moe_intermediate_size=1536,
        architecture=Architecture(
            attention=GroupedQueryAttention(heads=64, kv_heads=4, head_dim=128), vocab_size=151936
        ),
    ),
    "qwen3-30b-a3b": MoeModel(
        hidden=2048,
        experts=128,
        topk=8,
        moe_layers=48,
        num_layers=48,
        moe_intermediate_size=768,
        architecture=Architecture(
            attention=GroupedQueryAttention(heads=32, kv_heads=4, head_dim=128), vocab_size=151936
        ),
    ),
}
MODEL_ALIASES = {
    "deepseek-r1": "deepseek-v3",
    "gpt-oss": "gpt-oss-120b",
    "mixtral": "mixtral-8x7b",
    "qwen3-235b": "qwen3-235b-a22b",
    "qwen3-30b": "qwen3-30b-a3b",
}
