"""The kernels of one attention layer on one GPU, and the size of its KV cache."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from epsim._util.units_and_rounding import ceil_div
from epsim.job.compute.kernel_work import KernelWork, elementwise, gemm, linear, quantise, repeated
from epsim.job.compute.number_formats import BF16, FP8, NumberFormat
from epsim.job.workload.architecture import Attention, GroupedQueryAttention, LatentAttention

_SET_UP_SCORES = 512
"""Starting and finishing one query of one head, and its masked tiles, cost about as much as this many scores."""
_BLOCKS_TO_FILL_GPU = 128
_MIN_KEYS_PER_SPLIT = 256
_INDEX_SCALE_BYTES = 4
_SCORE_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class AttentionBatch:
    """The requests that one GPU's attention serves in one step."""

    is_prefill: bool
    tokens: float
    """The number of query tokens."""
    context: float
    """The number of cached tokens per request in decode, and the length of a prompt in prefill."""
    queries_per_request: int = 1
    """The number of query tokens that share one read of the KV cache in decode, which is more than 1 with drafts."""
    kv: NumberFormat = BF16

    def mean_keys(self, limit: float = 0) -> float:
        """Returns the mean number of tokens that a query attends to, if it sees at most `limit`, or all for 0."""
        seen = min(limit or self.context, self.context)
        return seen - seen**2 / (2 * self.context) if self.is_prefill else seen


@dataclass(frozen=True)
class AttentionKernels:
    """An attention layer, split where SGLang's two-batch overlap splits it."""

    projections: list[KernelWork]
    """The kernels that make the queries, keys and values."""
    core: list[KernelWork]
    """The attention itself and the output projection."""


def shard(attention: Attention, tp: int) -> Attention:
    """Returns the part of the heads that one of `tp` GPUs computes. A KV head that cannot be split is copied."""
    if isinstance(attention, GroupedQueryAttention):
        attention = replace(attention, kv_heads=ceil_div(attention.kv_heads, tp))
    return replace(attention, heads=attention.heads // tp)


def kv_bytes_per_request(attention: Attention, context: float, kv: NumberFormat) -> float:
    """Returns the size of one request's KV cache, as a mean per layer."""
    if isinstance(attention, LatentAttention):
        index_bytes = attention.index_dim + _INDEX_SCALE_BYTES if attention.index_topk else 0
        return context * ((attention.kv_rank + attention.rope_dim) * kv.size_bytes + index_bytes)
    kept = attention.window_share * min(attention.window, context) + (1 - attention.window_share) * context
    return kept * 2 * attention.kv_heads * attention.head_dim * kv.size_bytes


def attention_kernels(
    attention: Attention, hidden: int, batch: AttentionBatch, weights: NumberFormat
) -> AttentionKernels:
    if batch.is_prefill:
        batch = replace(batch, kv=BF16)  # A prompt attends to its own keys before they are narrowed for the cache.
    if isinstance(attention, LatentAttention):
        return _latent_kernels(attention, hidden, batch, weights)
    width = (attention.heads + 2 * attention.kv_heads) * attention.head_dim
    rope_and_cache = elementwise(batch.tokens * width * 4)
    return AttentionKernels(
        [*linear(batch.tokens, hidden, width, weights), rope_and_cache],
        [
            *grouped_query_core(attention, batch),
            *linear(batch.tokens, attention.heads * attention.head_dim, hidden, weights),
        ],
    )


def grouped_query_core(attention: GroupedQueryAttention, batch: AttentionBatch) -> list[KernelWork]:
    width, kv_width = (2 * heads * attention.head_dim for heads in (attention.heads, attention.kv_heads))
    heads = _Heads(attention.heads, attention.kv_heads, width, kv_width * batch.kv.size_bytes)
    return [
        *quantise(batch.tokens * width / 2, batch.kv),
        *repeated([_core(batch, heads)], 1 - attention.window_share),
        *repeated([_core(batch, heads, attention.window)], attention.window_share),
    ]


def latent_core(attention: LatentAttention, batch: AttentionBatch) -> list[KernelWork]:
    """Returns the core. It attends to the latent vectors, unless a dense prefill has expanded them to every head."""
    if _expands_latent(attention, batch):
        width = attention.heads * (attention.nope_dim + attention.rope_dim + attention.value_dim)
        core = _core(batch, _Heads(attention.heads, attention.heads, width, width * batch.kv.size_bytes))
    else:
        width = attention.heads * (2 * attention.kv_rank + attention.rope_dim)
        heads = _Heads(attention.heads, 1, width, (attention.kv_rank + attention.rope_dim) * batch.kv.size_bytes)
        core = replace(_core(batch, heads, attention.index_topk), kind="latent_attention")
    if attention.index_topk:
        return [replace(core, precision="bf16")]  # The kernel widens the tokens that it gathers.
    return [*quantise(batch.tokens * width / 2, batch.kv), core]


def _expands_latent(attention: LatentAttention, batch: AttentionBatch) -> bool:
    return batch.is_prefill and not attention.index_topk


class _Heads(NamedTuple):
    query_heads: int
    kv_heads: int
    width: int
    """The number of elements in one token's queries and outputs, over all heads."""
    kv_bytes: float
    """The size of one token's keys and values."""


def _core(batch: AttentionBatch, heads: _Heads, max_keys: int = 0) -> KernelWork:
    keys, io_bytes = batch.mean_keys(max_keys), batch.tokens * heads.width * BF16.size_bytes
    core = KernelWork(
        "attention",
        flops=2 * batch.tokens * keys * heads.width,
        precision=batch.kv.precision,
        scores=batch.tokens * heads.query_heads * (keys + _SET_UP_SCORES),
    )
    if batch.is_prefill:
        return replace(core, stored_bytes=batch.tokens * heads.kv_bytes, unhidden_bytes=io_bytes)
    # Too few requests to fill the GPU are split by keys, and each split writes a partial output that is read again.
    requests = batch.tokens / batch.queries_per_request
    splits = max(min(_BLOCKS_TO_FILL_GPU / (requests * heads.kv_heads), keys / _MIN_KEYS_PER_SPLIT), 1)
    return replace(core, stored_bytes=requests * keys * heads.kv_bytes, activation_bytes=io_bytes * (2 * splits - 1))


def _latent_kernels(
    attention: LatentAttention, hidden: int, batch: AttentionBatch, weights: NumberFormat
) -> AttentionKernels:
    tokens, heads, latent = batch.tokens, attention.heads, attention.kv_rank + attention.rope_dim
    projections = [
        *linear(tokens, hidden, attention.query_rank + latent, weights),
        elementwise(tokens * attention.query_rank * 4),  # The norm of the queries.
        elementwise(tokens * latent * 4),  # The norm of the keys and values.
        *linear(tokens, attention.query_rank or hidden, heads * (attention.nope_dim + attention.rope_dim), weights),
        elementwise(tokens * (heads + 1) * attention.rope_dim * 4),  # RoPE.
        elementwise(tokens * latent * 4),  # The write to the cache.
    ]
    core = latent_core(attention, batch)
    if _expands_latent(attention, batch):
        projections += linear(tokens, attention.kv_rank, heads * (attention.nope_dim + attention.value_dim), weights)
        head_dim = attention.nope_dim + attention.rope_dim
    else:
        # Each of the two products per head comes with a kernel that transposes or narrows its smaller side.
        absorb, expand = (elementwise(tokens * heads * dim * 3) for dim in (attention.nope_dim, attention.value_dim))
        projections += [absorb, gemm(tokens, attention.nope_dim, attention.kv_rank, BF16, groups=heads)]
        core += [gemm(tokens, attention.kv_rank, attention.value_dim, BF16, groups=heads), expand]
        head_dim = attention.rope_dim
    projections.append(elementwise(tokens * heads * head_dim * 4))  # RoPE's part is joined to the rest of each head.
    if attention.index_topk:
        projections += _indexer_kernels(attention, hidden, batch, weights)
    return AttentionKernels(projections, core + linear(tokens, heads * attention.value_dim, hidden, weights))


def _indexer_kernels(
    attention: LatentAttention, hidden: int, batch: AttentionBatch, weights: NumberFormat
) -> list[KernelWork]:
    """Returns the kernels that score every cached token in FP8, and select the best."""
    tokens, width = batch.tokens, attention.index_heads * attention.index_dim
    heads = _Heads(attention.index_heads, 1, width, attention.index_dim + _INDEX_SCALE_BYTES)
    score_bytes = tokens * batch.mean_keys() * _SCORE_BYTES
    return [
        *linear(tokens, attention.query_rank or hidden, width, weights),
        gemm(tokens, hidden, attention.index_dim + attention.index_heads, BF16),
        elementwise(tokens * attention.index_dim * 4),  # The norm of the keys.
        elementwise(tokens * width * 4),  # RoPE.
        *quantise(tokens * width, FP8),
        replace(_core(batch, heads), activation_bytes=score_bytes, precision="fp8"),
        elementwise(2 * score_bytes),  # The top-k reads the scores twice.
    ]
