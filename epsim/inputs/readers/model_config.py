"""Reads a mixture-of-experts model's sizes from a Hugging Face `config.json` or the output of `print(config)`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from epsim._util.errors import InputError
from epsim._util.pasted_output import read_pasted_output
from epsim._util.user_paths import expand_user
from epsim.formats.scenario import MAX_EXPERTS
from epsim.formats.validation import error_context
from epsim.inputs.readers.config_values import Config, get_count
from epsim.inputs.readers.embedded_json import read_json_values
from epsim.inputs.readers.model_architecture import read_architecture
from epsim.job.workload.model_presets import MoeModel

# Model families use different keys for the same size. The first key that is set wins.
_EXPERTS_KEYS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_TOPK_KEYS = ("num_experts_per_tok", "experts_per_token", "moe_top_k")
_HIDDEN_KEYS = ("hidden_size", "d_model")
_LAYERS_KEYS = ("num_hidden_layers", "n_layers")
_INTERMEDIATE_SIZE_KEYS = ("moe_intermediate_size", "intermediate_size", "ffn_hidden_size")


@dataclass(frozen=True)
class ModelConfig:
    """The sizes that a `config.json` gives."""

    model: MoeModel
    hidden_size: int
    """The config's own hidden size. It exceeds `model.hidden` if the routed experts work on a latent vector."""


def read_model(path: Path) -> MoeModel:
    """Returns only the sizes that a run needs from `read_model_config`."""
    return read_model_config(path).model


def read_model_config(path: Path) -> ModelConfig:
    """Reads the file, or the `config.json` in a model's folder.

    Raises `InputError` if the config is incomplete, contradicts itself or describes a dense model.
    """
    path = path / "config.json" if expand_user(path).is_dir() else path
    text = read_pasted_output(path)
    with error_context(path):
        _, config = next(read_json_values(text))
        if not isinstance(config, dict):
            raise InputError("not a model's config.json: it holds no JSON object")
        config = _flatten_config(config)
        model = _build_model(config)
        for key, problem in _find_contradictions(config, model):
            key_in_text = re.search(rf'"{key}"\s*:', text)
            line_number = text.count("\n", 0, key_in_text.start() if key_in_text else 0) + 1
            raise InputError(f"line {line_number}: {key} = {config[key]}: {problem}")
        return ModelConfig(_with_architecture(config, model), get_count(config, _HIDDEN_KEYS))


def _with_architecture(config: Config, model: MoeModel) -> MoeModel:
    """A config whose compute cannot be priced is still valid, since dispatch and combine do not depend on that."""
    try:
        return replace(model, architecture=read_architecture(config, model))
    except InputError as error:
        return replace(model, why_no_architecture=str(error))


def _flatten_config(config: Config) -> Config:
    """Moves nested keys to the top level. Multimodal models nest their language model, and DBRX its layers."""
    for key in ("thinker_config", "llm_config", "language_config", "text_config", "ffn_config", "attn_config"):
        if isinstance(config.get(key), dict):
            config = config | config[key]
    return config


def _build_model(config: Config) -> MoeModel:
    hidden = get_count(config, ("moe_latent_size",), default=get_count(config, _HIDDEN_KEYS))
    if get_count(config, _EXPERTS_KEYS, default=0) < 2:
        keys = ", ".join(_EXPERTS_KEYS)
        if get_count(config, _TOPK_KEYS, default=0) > 1:
            raise InputError(f"the config states a top-k, but no number of experts under any of {keys}")
        raise InputError(f"this is a dense model, not a mixture of experts: none of {keys} is above 1")
    groups = get_count(config, ("n_group",), default=1)
    return MoeModel(
        hidden=hidden,
        experts=get_count(config, _EXPERTS_KEYS),
        topk=get_count(config, _TOPK_KEYS),
        moe_layers=_count_moe_layers(config),
        groups=groups,
        topk_groups=get_count(config, ("topk_group",), default=groups) if groups > 1 else 1,
        num_layers=get_count(config, _LAYERS_KEYS, default=0),
        moe_intermediate_size=get_count(config, _INTERMEDIATE_SIZE_KEYS, default=0),
        shared_experts=_count_shared_experts(config),
        has_gated_experts=config.get("mlp_hidden_act") != "relu2",
    )


def _find_contradictions(config: Config, model: MoeModel) -> Iterator[tuple[str, str]]:
    """Yields (key, problem) for each value that conflicts with another value or with a limit."""
    experts_keys, topk_keys = ([key for key in keys if config.get(key)] for keys in (_EXPERTS_KEYS, _TOPK_KEYS))
    for first, *synonyms in (experts_keys, topk_keys):
        for key in synonyms:
            if get_count(config, (key,)) != get_count(config, (first,)):
                yield key, f"{first} is {config[first]}; keep only one of the two"
    if model.experts > MAX_EXPERTS:
        yield experts_keys[0], f"the limit is {MAX_EXPERTS}"
    if model.experts % model.groups:
        yield "n_group", f"it must divide the {model.experts} experts"
    if model.topk_groups > model.groups:
        yield "topk_group", f"there are only {model.groups} groups"
    if model.topk > (num_eligible := model.experts // model.groups * model.topk_groups):
        yield topk_keys[0], f"a token has only {num_eligible} experts to choose from"
    if model.num_layers and not model.moe_layers:
        yield next(key for key in _LAYERS_KEYS if config.get(key)), "the other keys make every layer dense"


def _count_shared_experts(config: Config) -> int:
    # Llama 4 always has one shared expert, and Qwen's config states only its intermediate size.
    has_one = str(config.get("model_type")).startswith("llama4") or config.get("shared_expert_intermediate_size")
    return get_count(config, ("n_shared_experts", "num_shared_experts"), default=1 if has_one else 0)


def _count_moe_layers(config: Config) -> int:
    # Nemotron's pattern has one letter per layer, and E marks an MoE layer.
    if isinstance(pattern := config.get("hybrid_override_pattern"), str):
        return pattern.count("E")
    if isinstance(is_moe_layer := config.get("moe_layer_freq"), list):
        return sum(map(bool, is_moe_layer))
    first_moe_layer = get_count(config, ("first_k_dense_replace", "num_dense_layers"), default=0)
    period = get_count(config, ("moe_layer_freq", "expert_layer_period"), default=1)
    offset = get_count(config, ("expert_layer_offset",), default=0)
    step = get_count(config, ("decoder_sparse_step", "interleave_moe_layer_step"), default=1)
    dense_layers = config["mlp_only_layers"] if isinstance(config.get("mlp_only_layers"), list) else []
    layers = range(first_moe_layer, get_count(config, _LAYERS_KEYS, default=0))
    return sum(layer % period == offset and (layer + 1) % step == 0 and layer not in dense_layers for layer in layers)
