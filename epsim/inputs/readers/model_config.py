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
from epsim.inputs.readers.model_layers import LayerCounts, count_layers
from epsim.job.workload.model_presets import MoeModel

# Model families use different keys for the same size. The first key that is set wins.
_EXPERTS_KEYS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_TOPK_KEYS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "moe_top_k",
    "top_k_experts",
    "moe_k",
)
_HIDDEN_KEYS = ("hidden_size", "d_model")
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
        layers = count_layers(config)
        model = _build_model(config, layers)
        for key, problem in _find_contradictions(config, model, layers):
            key_in_text = re.search(rf'"{key}"\s*:', text)
            line_number = text.count("\n", 0, key_in_text.start() if key_in_text else 0) + 1
            raise InputError(f"line {line_number}: {key} = {config[key]!s:.80}: {problem}")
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
    return {"n_group": config.get("num_expert_group")} | config


def _build_model(config: Config, layers: LayerCounts) -> MoeModel:
    hidden = get_count(
        config, ("moe_latent_size", "routed_expert_hidden_size"), default=get_count(config, _HIDDEN_KEYS)
    )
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
        moe_layers=layers.moe,
        why_no_moe_layers=layers.why_unknown,
        groups=groups,
        topk_groups=get_count(config, ("topk_group",), default=groups) if groups > 1 else 1,
        num_layers=layers.total,
        moe_intermediate_size=get_count(config, _INTERMEDIATE_SIZE_KEYS, default=0),
        shared_experts=_count_shared_experts(config),
        has_gated_experts=config.get("mlp_hidden_act") != "relu2",
    )


def _find_contradictions(config: Config, model: MoeModel, layers: LayerCounts) -> Iterator[tuple[str, str]]:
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
    if not (layers.moe or layers.why_unknown):
        yield layers.key, "the config makes every layer dense"


def _count_shared_experts(config: Config) -> int:
    # Llama 4 always has one shared expert, and Qwen's config states only its intermediate size.
    has_one = str(config.get("model_type")).startswith("llama4") or config.get("shared_expert_intermediate_size")
    return get_count(
        config, ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"), default=1 if has_one else 0
    )
