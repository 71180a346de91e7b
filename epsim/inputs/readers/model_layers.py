"""Counts a model's layers, and those with routed experts, from the lists and the rules that model families use."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from epsim.inputs.readers.config_values import Config, get_count

_LAYERS_KEYS = ("num_hidden_layers", "n_layers", "num_layers")

_IS_MOE_BY_LETTER = {"E": True, "M": False, "*": False, "-": False}
_IS_MOE_BY_NAME = {"moe": True, "sparse": True, "1": True, "true": True}
_IS_MOE_BY_NAME |= dict.fromkeys(("dense", "mlp", "mamba", "attention", "0", "false"), False)
_MIXER_KEYS = ("layers_block_type", "layer_types", "block_configs")
"""These lists usually give each layer's kind of attention. They say where the experts are only if they name any."""
_LIST_KEYS = ("hybrid_override_pattern", "mlp_layer_types", "moe_layer_freq", *_MIXER_KEYS)
_RANGE_KEYS = ("moe_layer_start_index", "moe_layer_num_skipped", "moe_layer_end_index")


class LayerCounts(NamedTuple):
    """The numbers of layers, without those for multi-token prediction. A number is 0 if it cannot be read."""

    total: int
    moe: int
    why_unknown: str = ""
    """Why the number of MoE layers cannot be read, if it cannot."""
    key: str = ""
    """The key that gave the number of layers."""


def count_layers(config: Config) -> LayerCounts:
    lists = {key: entries for key in _LIST_KEYS if (entries := _layer_list(config, key))}
    total_key = next((key for key in (*_LAYERS_KEYS, *lists) if config.get(key)), None)
    if not total_key:
        return LayerCounts(0, 0, f"the config has none of {', '.join(_LAYERS_KEYS)}, and no list of layers")
    total = len(lists[total_key]) if total_key in lists else get_count(config, _LAYERS_KEYS)
    counts = {}
    for key, entries in lists.items():
        if key in _MIXER_KEYS and "moe" not in entries and not _has_one_block_per_layer(config):
            if other := next((entry for entry in entries if "moe" in entry or "expert" in entry), None):
                return LayerCounts(total, 0, f"{key} has {other!r:.40}, which epsim does not know")
            continue
        meanings = _IS_MOE_BY_LETTER if key == "hybrid_override_pattern" else _IS_MOE_BY_NAME
        if other := next((entry for entry in entries if entry not in meanings and "attention" not in entry), None):
            return LayerCounts(total, 0, f"{key} has {other!r:.40}, which epsim does not know")
        if len(entries) < total:
            return LayerCounts(total, 0, f"{key} lists only {len(entries)} of the {total} layers")
        # Any further entries are the layers for multi-token prediction.
        counts[key] = sum(meanings.get(entry, False) for entry in entries[:total])
    if len(set(counts.values())) > 1:
        return LayerCounts(total, 0, " but ".join(f"{key} gives {count}" for key, count in counts.items()))
    if not counts and _has_one_block_per_layer(config):
        return LayerCounts(total, 0, "only some layers of this family have experts, and the config does not list them")
    moe = next(iter(counts.values())) if counts else sum(map(_moe_layer_rule(config, total), range(total)))
    return LayerCounts(total, moe, key=total_key)


def _has_one_block_per_layer(config: Config) -> bool:
    """In Nemotron-H, a layer is Mamba, attention or experts. In other families, each has a feed-forward part."""
    return str(config.get("model_type")).startswith("nemotron_h")


def _layer_list(config: Config, key: str) -> Sequence[str]:
    """Returns the name of each layer's kind under `key`, or nothing if the key holds no such list."""
    value = config.get(key)
    if key == "hybrid_override_pattern" and isinstance(value, str):
        return value
    entries = value if isinstance(value, list) else []
    return [str(each.get("block_type", each) if isinstance(each, dict) else each).strip().lower() for each in entries]


def _moe_layer_rule(config: Config, num_layers: int) -> Callable[[int], bool]:
    """Returns a function that says whether the layer of an index has routed experts."""
    for key in ("moe_layers", "moe_layers_enum"):  # Llama 4 and Step 3
        if config.get(key) and isinstance(config[key], list | str):
            listed = _indices(config[key])
            return lambda layer: str(layer) in listed
    # ERNIE's multimodal models give one index for text and one for images.
    config = config | {key: value[0] for key in _RANGE_KEYS if isinstance(value := config.get(key), list) and value}
    first = get_count(config, ("first_k_dense_replace", "num_dense_layers", *_RANGE_KEYS[:2]), default=0)
    last = num_layers if config.get(_RANGE_KEYS[2]) == -1 else get_count(config, _RANGE_KEYS[2:], default=num_layers)
    period = get_count(config, ("moe_layer_freq", "expert_layer_period"), default=1)
    offset = get_count(config, ("expert_layer_offset",), default=0)
    step = get_count(config, ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"), default=1)
    dense = _indices(config.get("mlp_only_layers"))
    return lambda i: first <= i <= last and i % period == offset and (i + 1) % step == 0 and str(i) not in dense


def _indices(value: Any) -> set[str]:
    """Returns the layer numbers in a list, or in a string such as "4,5,6"."""
    entries = value.split(",") if isinstance(value, str) else value if isinstance(value, list) else ()
    return {str(entry).strip() for entry in entries}
