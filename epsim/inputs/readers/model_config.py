"""A Hugging Face `config.json`, or the output of `print(config)`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epsim._util.errors import InputError
from epsim._util.files import expanded, read_pasted
from epsim.formats.scenario import MAX_EXPERTS
from epsim.formats.validation import error_context
from epsim.inputs.readers.embedded_json import json_values
from epsim.job.workload.model_presets import Model

Config = dict[str, Any]

_EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_TOPK = ("num_experts_per_tok", "experts_per_token", "moe_top_k")
_HIDDEN = ("hidden_size", "d_model")
_LAYERS = ("num_hidden_layers", "n_layers")
_WIDTH = ("moe_intermediate_size", "intermediate_size", "ffn_hidden_size")
_MAX_COUNT = 2**20


@dataclass(frozen=True)
class ModelConfig:
    model: Model
    hidden_size: int
    """Above the model's `hidden` where the routed experts work on a narrower vector."""


def read_model_config(path: Path) -> Model:
    return read_config(path).model


def read_config(path: Path) -> ModelConfig:
    """Reads the file, or the `config.json` in a model's folder. Raises `InputError`, also for a dense model."""
    path = path / "config.json" if expanded(path).is_dir() else path
    text = read_pasted(path)
    with error_context(path):
        _, config = next(json_values(text))
        if not isinstance(config, dict):
            raise InputError("not a model's config.json: it holds no JSON object")
        config = _flatten(config)
        model = _model(config)
        for key, problem in _contradictions(config, model):
            stated = re.search(rf'"{key}"\s*:', text)
            line = text.count("\n", 0, stated.start() if stated else 0) + 1
            raise InputError(f"line {line}: {key} = {config[key]}: {problem}")
        return ModelConfig(model, _count(config, _HIDDEN))


def _flatten(config: Config) -> Config:
    """Multimodal models nest the language model, and DBRX its experts."""
    for key in ("thinker_config", "llm_config", "language_config", "text_config", "ffn_config"):
        if isinstance(config.get(key), dict):
            config = config | config[key]
    return config


def _model(config: Config) -> Model:
    hidden = _count(config, ("moe_latent_size",), default=_count(config, _HIDDEN))
    if _count(config, _EXPERTS, default=0) < 2:
        if _count(config, _TOPK, default=0) > 1:
            raise InputError(f"it states a top-k, but no number of experts under any of {', '.join(_EXPERTS)}")
        raise InputError(f"this is a dense model, not a mixture of experts: none of {', '.join(_EXPERTS)} is above 1")
    groups = _count(config, ("n_group",), default=1)
    return Model(
        hidden=hidden,
        experts=_count(config, _EXPERTS),
        topk=_count(config, _TOPK),
        moe_layers=_moe_layers(config),
        groups=groups,
        topk_groups=_count(config, ("topk_group",), default=groups) if groups > 1 else 1,
        num_layers=_count(config, _LAYERS, default=0),
        moe_intermediate_size=_count(config, _WIDTH, default=0),
        shared_experts=_shared_experts(config),
    )


def _contradictions(config: Config, model: Model) -> Iterator[tuple[str, str]]:
    """Each with the key to blame."""
    experts, topk = ([key for key in keys if config.get(key)] for keys in (_EXPERTS, _TOPK))
    for first, *others in (experts, topk):
        for key in others:
            if _count(config, (key,)) != _count(config, (first,)):
                yield key, f"{first} is {config[first]}; keep one"
    if model.experts > MAX_EXPERTS:
        yield experts[0], f"the limit is {MAX_EXPERTS}"
    if model.experts % model.groups:
        yield "n_group", f"it must divide the {model.experts} experts"
    if model.topk_groups > model.groups:
        yield "topk_group", f"there are only {model.groups} groups"
    if model.topk > (within_reach := model.experts // model.groups * model.topk_groups):
        yield topk[0], f"a token has only {within_reach} experts to choose from"
    if model.num_layers and not model.moe_layers:
        yield next(key for key in _LAYERS if config.get(key)), "the other keys make every one of them dense"


def _count(config: Config, keys: tuple[str, ...], default: int | None = None) -> int:
    for key in keys:
        if value := config.get(key):
            digits = str(value).strip().removesuffix(".0")
            if not (digits.isdecimal() and len(digits) < 9 and 0 < int(digits) <= _MAX_COUNT):
                raise InputError(f"{key} = {value!r:.80}: expected a whole number from 1 to {_MAX_COUNT}")
            return int(digits)
    if default is None:
        raise InputError(f"not a complete model config: it has none of {', '.join(keys)}")
    return default


def _shared_experts(config: Config) -> int:
    # Llama 4 has one by its architecture, and Qwen states only its width.
    has_one = str(config.get("model_type")).startswith("llama4") or config.get("shared_expert_intermediate_size")
    return _count(config, ("n_shared_experts", "num_shared_experts"), default=int(bool(has_one)))


def _moe_layers(config: Config) -> int:
    if isinstance(pattern := config.get("hybrid_override_pattern"), str):
        return pattern.count("E")
    if isinstance(is_moe := config.get("moe_layer_freq"), list):
        return sum(map(bool, is_moe))
    first = _count(config, ("first_k_dense_replace", "num_dense_layers"), default=0)
    every = _count(config, ("moe_layer_freq", "expert_layer_period"), default=1)
    offset = _count(config, ("expert_layer_offset",), default=0)
    step = _count(config, ("decoder_sparse_step", "interleave_moe_layer_step"), default=1)
    dense = config["mlp_only_layers"] if isinstance(config.get("mlp_only_layers"), list) else []
    layers = range(first, _count(config, _LAYERS, default=0))
    return sum(layer % every == offset and (layer + 1) % step == 0 and layer not in dense for layer in layers)
