"""Resolves a scenario's `[workload]` table: chooses the mode, the model's sizes, the routing and the batch."""

import math
from dataclasses import replace
from pathlib import Path

from epsim._util.errors import InputError, did_you_mean
from epsim._util.user_paths import path_exists
from epsim.formats.scenario import MAX_EXPERTS, MAX_SELECTIONS, Workload
from epsim.inputs.resolve.experts import ResolvedExperts
from epsim.job.topology.rank_placement import Topology
from epsim.job.workload.model_presets import MODEL_ALIASES, MODEL_PRESETS, MoeModel
from epsim.job.workload.shape import WorkloadShape
from epsim.libraries.library import AnyLibrary

DEFAULT_TOKENS_PER_RANK = {"low_latency": 128, "normal": 4096, "engram": 512}
MAX_DECODE_TOKENS = 512
"""The most tokens per rank for which low-latency mode is the default."""


def candidate_modes(workload: Workload, library: AnyLibrary) -> list[str]:
    """Returns the stated mode, or else the mode that suits the batch and then normal mode, which takes any batch."""
    modes = list(library.protocols)
    if workload.mode is None:
        suitable = ("low_latency", "normal") if (workload.tokens or 0) <= MAX_DECODE_TOKENS else ("normal",)
        return [mode for mode in suitable if mode in modes] or modes[:1]
    if workload.mode not in modes:
        raise InputError(f"workload.mode = {workload.mode!r}: {library.name} has only {', '.join(modes)}")
    return [workload.mode]


def resolve_model(workload: Workload, mode: str) -> MoeModel:
    """Returns the named model with the scenario's overrides. In Engram mode it has no experts. Raises `InputError`."""
    required_keys = ("hidden",) if mode == "engram" else ("hidden", "experts", "topk")
    stated = {key: value for key in required_keys if (value := getattr(workload, key))}
    if workload.model is None and (missing := [key for key in required_keys if key not in stated]):
        raise InputError(
            f"workload.model is missing. Give {', '.join(missing)}, a config.json, "
            f"or one of: {', '.join(MODEL_PRESETS)}."
        )
    model = (
        MoeModel(hidden=0, experts=0, topk=0, moe_layers=0) if workload.model is None else _find_model(workload.model)
    )
    model = replace(model, **stated)
    if mode == "engram":
        return MoeModel(hidden=model.hidden, experts=0, topk=0, moe_layers=0)
    if model.experts > MAX_EXPERTS:
        raise InputError(f"workload.experts = {model.experts}: the limit is {MAX_EXPERTS}")
    if model.topk > model.experts:
        raise InputError(f"workload.topk = {model.topk}: there are only {model.experts} experts")
    return _apply_group_limit(model, workload)


def _find_model(name: str) -> MoeModel:
    """Returns the preset of that name, or else the model in the `config.json` at that path."""
    preset_name = name.lower().replace("_", "-")
    if preset := MODEL_PRESETS.get(MODEL_ALIASES.get(preset_name, preset_name)):
        return preset
    if name and path_exists(Path(name)):
        from epsim.inputs.readers.model_config import read_model

        return read_model(Path(name).expanduser())
    raise InputError(
        f"workload.model {name!r} is neither a known name nor a file. {did_you_mean(preset_name, MODEL_PRESETS)}"
    )


def _apply_group_limit(model: MoeModel, workload: Workload) -> MoeModel:
    """Returns `model` with the group limit to simulate, which is that a token selects from `topk_groups` groups.

    A limit that the scenario states must be valid. The model's own is dropped if the routing or the sizes rule it out.
    """
    groups = workload.groups or model.groups
    topk_groups = workload.topk_groups or (min(model.topk_groups, groups) if model.groups > 1 else groups)
    problem = None
    if topk_groups > groups:
        problem = f"workload.topk_groups = {topk_groups}: there are only {groups} groups; set workload.groups"
    elif model.experts % groups:
        problem = f"workload.groups = {groups}: it must divide the {model.experts} experts"
    elif topk_groups * model.experts // groups < model.topk:
        problem = f"workload.topk_groups = {topk_groups}: that many groups hold fewer than {model.topk} experts"
    elif workload.routing == "balanced" and topk_groups < groups:
        problem = 'workload.routing = "balanced" cannot keep a group limit; leave out topk_groups'
    if workload.groups or workload.topk_groups or workload.routing == "group_limited":
        if problem:
            raise InputError(problem)
        if workload.routing == "group_limited" and groups == 1:
            raise InputError('workload.routing = "group_limited" needs workload.groups and workload.topk_groups')
    elif problem or workload.routing == "uniform":
        groups = topk_groups = 1
    return replace(model, groups=groups, topk_groups=topk_groups)


def _choose_routing(workload: Workload, model: MoeModel) -> str:
    default = "skewed" if workload.skew else "group_limited" if model.topk_groups < model.groups else "uniform"
    routing = workload.routing or ("recorded" if workload.expert_load else default)
    if workload.skew and routing != "skewed":
        raise InputError(f'workload.skew = {workload.skew} needs routing = "skewed", not "{routing}"')
    if (routing == "recorded") != bool(workload.expert_load):
        raise InputError(f'workload.routing = "{routing}": workload.expert_load and "recorded" need each other')
    if routing == "balanced" and (workload.placement or workload.redundant_experts or workload.rebalance):
        raise InputError(
            'workload.routing = "balanced" already loads the experts evenly; leave out the placement and rebalancing'
        )
    return routing


def resolve_shape(
    workload: Workload, model: MoeModel, experts: ResolvedExperts, mode: str, topology: Topology
) -> WorkloadShape:
    """Returns the workload with every size and default filled in. Raises `InputError`."""
    tokens = workload.tokens or min(DEFAULT_TOKENS_PER_RANK[mode], workload.max_tokens or DEFAULT_TOKENS_PER_RANK[mode])
    routing, ep = _choose_routing(workload, model), topology.num_ranks
    is_rebalanced = workload.rebalance or workload.redundant_experts
    if (workload.padding_tokens or 0) > tokens:
        raise InputError(f"workload.padding_tokens = {workload.padding_tokens}: a rank has only {tokens} tokens")
    if workload.entries_per_token and mode != "engram":
        raise InputError(f'workload.entries_per_token is for mode = "engram", not "{mode}"')
    entries_per_token = (workload.entries_per_token or 1) if mode == "engram" else 0
    if (num_selections := ep * tokens * (model.topk or entries_per_token)) > MAX_SELECTIONS:
        key = "entries_per_token" if entries_per_token else "topk"
        raise InputError(
            f"workload.ep x tokens x {key} is {num_selections}, and the limit is {MAX_SELECTIONS}; lower one of them"
        )
    return WorkloadShape(
        mode=mode,
        ep=ep,
        tokens=tokens,
        max_tokens=workload.max_tokens or tokens,
        hidden=model.hidden,
        experts=experts.num_physical,
        topk=model.topk,
        groups=model.groups,
        topk_groups=model.topk_groups,
        routing=routing,
        skew=float(routing == "skewed") if workload.skew is None else workload.skew,
        seed=workload.seed or 0,
        entries_per_token=entries_per_token,
        cached_handle=bool(workload.cached_handle),
        padding_tokens=workload.padding_tokens or 0,
        redundant_experts=experts.num_physical - model.experts,
        layer=experts.layer,
        load=experts.load,
        slots=experts.slots,
        balanced_over_nodes=math.ceil(ep / topology.nvlink_domain_size) if is_rebalanced else 0,
    )
