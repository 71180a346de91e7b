"""The sizes of a model that decide its compute time and its memory, apart from those of the routed experts."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """Multi-head latent attention (MLA). With an indexer it is DeepSeek's sparse attention (DSA)."""

    heads: int
    query_rank: int
    """`q_lora_rank`, or 0 if the queries are projected in one step."""
    kv_rank: int = 512
    nope_dim: int = 128
    rope_dim: int = 64
    value_dim: int = 128
    index_heads: int = 0
    index_dim: int = 0
    index_topk: int = 0
    """The number of tokens that the indexer lets a query attend to, or 0 if there is no indexer."""


@dataclass(frozen=True, kw_only=True)
class GroupedQueryAttention:
    """Grouped-query attention (GQA), which includes multi-head attention."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0
    """The number of tokens that a sliding-window layer sees."""
    window_share: float = 0.0
    """The fraction of the layers that have a sliding window."""


Attention = LatentAttention | GroupedQueryAttention


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What the compute model needs to know besides the fields of `MoeModel`."""

    attention: Attention
    vocab_size: int
    dense_intermediate_size: int = 0
    """The intermediate size of a layer that has no routed experts."""
    shared_intermediate_size: int = 0
    """The intermediate size of a layer's shared experts together."""
    default_weights: str = "fp8"
    """The format of the weights if the user names none: the checkpoint's if that has 4 bits, and else FP8."""
