"""The scenario's model and batch."""

from dataclasses import replace
from pathlib import Path

from epsim._util.errors import InputError, suggestion
from epsim._util.files import exists
from epsim.formats.scenario import MAX_EXPERTS, MAX_SELECTIONS, Workload
from epsim.inputs.readers.model_config import read_model_config
from epsim.inputs.resolve.experts import Experts
from epsim.job.topology.rank_placement import Topology
from epsim.job.workload.model_presets import ALIASES, PRESETS, Model
from epsim.job.workload.shape import WorkloadShape
from epsim.libraries.library import AnyLibrary

DEFAULT_TOKENS = {"low_latency": 128, "normal": 4096, "engram": 512}
LARGEST_DECODE_BATCH = 512


def modes_to_try(workload: Workload, library: AnyLibrary) -> list[str]:
    """The stated one, or else the one that suits the batch and then normal, which takes any batch."""
    modes = list(library.protocols)
    if workload.mode is None:
        fitting = ("low_latency", "normal") if (workload.tokens or 0) <= LARGEST_DECODE_BATCH else ("normal",)
        return [mode for mode in fitting if mode in modes] or modes[:1]
    if workload.mode not in modes:
        raise InputError(f"workload.mode = {workload.mode!r}: {library.name} has only {', '.join(modes)}")
    return [workload.mode]


def choose_model(workload: Workload, mode: str) -> Model:
    """The named model with the scenario's overrides. An Engram fetch has no experts."""
    needed = ("hidden",) if mode == "engram" else ("hidden", "experts", "topk")
    stated = {key: value for key in needed if (value := getattr(workload, key))}
    if workload.model is None and (missing := [key for key in needed if key not in stated]):
        raise InputError(
            f"workload.model is missing. Give {', '.join(missing)}, a config.json, or one of: {', '.join(PRESETS)}."
        )
    model = Model(hidden=0, experts=0, topk=0, moe_layers=0) if workload.model is None else _find_model(workload.model)
    model = replace(model, **stated)
    if mode == "engram":
        return Model(hidden=model.hidden, experts=0, topk=0, moe_layers=0)
    if model.experts > MAX_EXPERTS:
        raise InputError(f"workload.experts = {model.experts}: the limit is {MAX_EXPERTS}")
    if model.topk > model.experts:
        raise InputError(f"workload.topk = {model.topk}: there are only {model.experts} experts")
    return _with_groups(model, workload)


def _find_model(name: str) -> Model:
    spelling = name.lower().replace("_", "-")
    if preset := PRESETS.get(ALIASES.get(spelling, spelling)):
        return preset
    if name and exists(Path(name)):
        return read_model_config(Path(name).expanduser())
    raise InputError(f"workload.model {name!r} is neither a known name nor a file. {suggestion(spelling, PRESETS)}")


def _with_groups(model: Model, workload: Workload) -> Model:
    """A stated group limit always holds. The model's own holds unless the routing or the sizes rule it out."""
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


def _choose_routing(workload: Workload, model: Model) -> str:
    natural = "skewed" if workload.skew else "group_limited" if model.topk_groups < model.groups else "uniform"
    routing = workload.routing or ("recorded" if workload.expert_load else natural)
    if workload.skew and routing != "skewed":
        raise InputError(f'workload.skew = {workload.skew} needs routing = "skewed", not "{routing}"')
    if (routing == "recorded") != bool(workload.expert_load):
        raise InputError(f'workload.routing = "{routing}": workload.expert_load and "recorded" need each other')
    if routing == "balanced" and (workload.placement or workload.redundant_experts or workload.rebalance):
        raise InputError('workload.routing = "balanced" is even already; leave out the placement and rebalancing')
    return routing


def choose_shape(workload: Workload, model: Model, experts: Experts, mode: str, topology: Topology) -> WorkloadShape:
    tokens = workload.tokens or min(DEFAULT_TOKENS[mode], workload.max_tokens or DEFAULT_TOKENS[mode])
    routing, ep = _choose_routing(workload, model), topology.num_ranks
    rebalanced = workload.rebalance or workload.redundant_experts
    if (workload.padding_tokens or 0) > tokens:
        raise InputError(f"workload.padding_tokens = {workload.padding_tokens}: a rank has only {tokens} tokens")
    if workload.entries_per_token and mode != "engram":
        raise InputError(f'workload.entries_per_token is for mode = "engram", not "{mode}"')
    entries_per_token = (workload.entries_per_token or 1) if mode == "engram" else 0
    if (size := ep * max(tokens * (model.topk or entries_per_token), experts.physical)) > MAX_SELECTIONS:
        raise InputError(
            f"ep x tokens x topk is {size}, and the limit is {MAX_SELECTIONS}; lower workload.tokens or ep"
        )
    return WorkloadShape(
        mode=mode,
        ep=ep,
        tokens=tokens,
        max_tokens=workload.max_tokens or tokens,
        hidden=model.hidden,
        experts=experts.physical,
        topk=model.topk,
        groups=model.groups,
        topk_groups=model.topk_groups,
        routing=routing,
        skew=float(routing == "skewed") if workload.skew is None else workload.skew,
        seed=workload.seed or 0,
        entries_per_token=entries_per_token,
        cached_handle=bool(workload.cached_handle),
        padding_tokens=workload.padding_tokens or 0,
        redundant_experts=experts.physical - model.experts,
        layer=experts.layer,
        load=experts.load,
        slots=experts.slots,
        balanced_over_nodes=-(-ep // topology.nvlink_domain_size) if rebalanced else 0,
    )
