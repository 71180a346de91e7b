"""Reads what the compute model needs from a model's config: its attention, its dense parts and its vocabulary."""

from epsim._util.errors import InputError
from epsim.inputs.readers.config_values import Config, get_count
from epsim.job.workload.architecture import Architecture, Attention, GroupedQueryAttention, LatentAttention
from epsim.job.workload.model_presets import MoeModel

_HEADS_KEYS = ("num_attention_heads", "n_heads")
_WINDOWED_LAYER_TYPES = ("sliding_attention", "chunked_attention")
_LAYERS_BY_KEY_PREFIX = {
    ("linear_", "full_attention_interval", "attn_type_list", "layer_group_size"): "linear attention",
    ("mamba_", "ssm_", "hybrid_override_pattern", "layers_block_type"): "Mamba layers",
    ("compress_ratios",): "compressed attention",
    ("moe_latent_size", "routed_expert_hidden_size"): "experts that work on a latent vector",
    ("hybrid_layer_pattern", "swa_", "attention_other_setting"): "two kinds of attention with different heads",
    ("zero_expert_num",): "experts that compute nothing",
    ("enable_moe_block",): "a dense network beside the experts of each layer",
    ("share_q_dim",): "factorised attention",
}
"""The layers that the compute model lacks, by the start of a key that only such models set."""


def read_architecture(config: Config, model: MoeModel) -> Architecture:
    """Raises `InputError`, with the reason, if epsim cannot price the model's layers or the config lacks a size."""
    for prefixes, layers in _LAYERS_BY_KEY_PREFIX.items():
        if key := next((key for key in config if key.startswith(prefixes) and config[key]), None):
            raise InputError(f"it has {layers} ({key})")
    if model.why_no_moe_layers:
        raise InputError("its MoE layers cannot be counted")
    shared_size = model.shared_experts * model.moe_intermediate_size
    shared_keys = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")
    dense_keys = ("intermediate_size_mlp", "dense_intermediate_size", "intermediate_size")
    if not (model.num_layers and model.moe_intermediate_size):
        raise InputError("its config lacks num_hidden_layers or moe_intermediate_size")
    return Architecture(
        attention=_read_attention(config, model),
        vocab_size=_required(config, "vocab_size"),
        dense_intermediate_size=_required(config, *dense_keys) if model.dense_layers else 0,
        shared_intermediate_size=get_count(config, shared_keys, default=shared_size),
        default_weights=_default_weights(config),
    )


def _required(config: Config, *keys: str) -> int:
    if not (count := get_count(config, keys, default=0)):
        raise InputError(f"its config lacks {' or '.join(keys)}")
    return count


def _read_attention(config: Config, model: MoeModel) -> Attention:
    heads, (window, window_share) = _required(config, *_HEADS_KEYS), _read_window(config)
    is_sparse = bool(config.get("index_topk"))
    if not config.get("kv_lora_rank"):
        if is_sparse or config.get("q_lora_rank"):
            raise InputError("it has sparse or low-rank attention without kv_lora_rank")
        return GroupedQueryAttention(
            heads=heads,
            kv_heads=get_count(config, ("num_key_value_heads", "kv_n_heads"), default=heads),
            head_dim=get_count(config, ("head_dim",), default=max(model.hidden // heads, 1)),
            window=window,
            window_share=window_share,
        )
    if window_share:
        raise InputError("it has latent attention with a sliding window")
    return LatentAttention(
        heads=heads,
        query_rank=get_count(config, ("q_lora_rank",), default=0),
        kv_rank=_required(config, "kv_lora_rank"),
        nope_dim=_required(config, "qk_nope_head_dim"),
        rope_dim=_required(config, "qk_rope_head_dim"),
        value_dim=_required(config, "v_head_dim"),
        index_heads=_required(config, "index_n_heads") if is_sparse else 0,
        index_dim=_required(config, "index_head_dim") if is_sparse else 0,
        index_topk=get_count(config, ("index_topk",), default=0),
    )


def _read_window(config: Config) -> tuple[int, float]:
    """Returns the window, and the fraction of the layers that have it. A chunk counts as a window of its size."""
    window = get_count(config, ("sliding_window", "attention_chunk_size"), default=0)
    if isinstance(types := config.get("layer_types"), list) and types:
        if unknown := [each for each in types if each not in ("full_attention", *_WINDOWED_LAYER_TYPES)]:
            raise InputError(f"it has {unknown[0]!r:.80} layers")
        share = sum(each in _WINDOWED_LAYER_TYPES for each in types) / len(types)
    elif config.get("use_sliding_window") is False:
        share = 0.0
    else:
        # Every nth layer has full attention. Llama 4's default is every fourth.
        default = 4 if config.get("attention_chunk_size") else 0
        period = get_count(config, ("sliding_window_pattern", "nope_layer_interval"), default=default)
        share = 1 - 1 / period if period else 1.0
    return (window, share) if window and share else (0, 0.0)


def _default_weights(config: Config) -> str:
    quantisation = str(config.get("quantization_config")).lower()
    return next((name for name in ("mxfp4", "nvfp4") if name in quantisation), "fp8")
