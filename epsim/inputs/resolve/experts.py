"""Resolves a scenario's experts: reads the recorded load and the placement, and picks the layer to simulate."""

from dataclasses import dataclass
from pathlib import Path

from epsim._util.errors import InputError
from epsim.formats.scenario import MAX_EXPERTS, Workload
from epsim.job.workload.expert_load import ExpertLoad, ExpertMap, LayerLoad
from epsim.job.workload.model_presets import MoeModel

_EXPERT_KEYS = ("expert_load", "placement", "layer", "redundant_experts", "rebalance", "padding_tokens")


@dataclass(frozen=True, kw_only=True)
class ResolvedExperts:
    """The experts of the one layer that is simulated."""

    num_physical: int
    """The number of experts, including the redundant replicas."""
    ep: int | None
    """The EP size that the scenario states, or else the placement's number of devices."""
    layer: int | None = None
    load: LayerLoad | None = None
    slots: tuple[int, ...] = ()
    """The logical expert in each physical slot. It is empty if the scenario gives no placement."""


def resolve_experts(workload: Workload, model: MoeModel) -> ResolvedExperts:
    """Reads the workload's load and placement files. Raises `InputError` if they do not fit `model`."""
    if not model.experts and (stated := [key for key in _EXPERT_KEYS if getattr(workload, key)]):
        raise InputError(f'workload.{stated[0]} does not apply to mode = "engram", which has no experts')
    load = _read_load(workload.expert_load, model) if workload.expert_load else None
    placement = _read_placement(workload.placement, workload, model) if workload.placement else None
    layer = _choose_layer(workload.layer, load, placement)
    slots = _find_layer_slots(placement, layer, load) if placement and layer is not None else ()
    num_physical = len(slots) or model.experts + (workload.redundant_experts or 0)
    if num_physical > MAX_EXPERTS:
        raise InputError(
            f"there are {num_physical} experts including the redundant ones, and the limit is {MAX_EXPERTS}"
        )
    return ResolvedExperts(
        num_physical=num_physical,
        ep=workload.ep or (placement.devices if placement else None),
        layer=layer,
        load=load.select_layer(layer) if load and layer is not None else None,
        slots=slots,
    )


def _read_load(path: str, model: MoeModel) -> ExpertLoad:
    from epsim.inputs.readers.expert_load_and_placement import read_expert_load

    load = read_expert_load(Path(path))
    # Routes without a stated number of experts may never select the last few, so the count read can be too low.
    min_experts = model.experts * 3 // 4 + 1 if load.routes else model.experts
    if not min_experts <= load.experts <= model.experts:
        raise InputError(f"workload.expert_load: {path} has {load.experts} experts, but the model has {model.experts}")
    if load.topk not in (None, model.topk):
        raise InputError(f"workload.expert_load: {path} has top-{load.topk} routes, but the model is top-{model.topk}")
    return load


def _read_placement(path: str, workload: Workload, model: MoeModel) -> ExpertMap:
    from epsim.inputs.readers.expert_load_and_placement import read_expert_placement

    placement = read_expert_placement(Path(path))
    if workload.redundant_experts or workload.rebalance:
        raise InputError("workload.placement already places the experts; leave out redundant_experts and rebalance")
    if placement.experts != model.experts:
        raise InputError(
            f"workload.placement: {path} has {placement.experts} experts, but the model has {model.experts}"
        )
    if placement.devices and workload.ep not in (None, placement.devices):
        raise InputError(f"workload.placement: {path} is for {placement.devices} ranks, but ep is {workload.ep}")
    return placement


def _choose_layer(stated: int | None, load: ExpertLoad | None, placement: ExpertMap | None) -> int | None:
    """Returns the stated layer, or else the load's layer of median skew, or else the placement's first layer."""
    layers = list(load.max_over_mean if load else placement.slots if placement else ())
    if stated is None:
        return load.median_layer if load else min(layers, default=None)
    if not layers:
        raise InputError("workload.layer picks a layer of workload.expert_load or placement, but neither is given")
    if stated not in layers:
        raise InputError(
            f"workload.layer = {stated}: the file has nothing for it; its layers are {min(layers)} to {max(layers)}"
        )
    return stated


def _find_layer_slots(placement: ExpertMap, layer: int, load: ExpertLoad | None) -> tuple[int, ...]:
    """Returns the placement's slots for `layer`. A placement with only one layer applies to every layer."""
    tables = [placement.slots[number] for number in sorted(placement.slots)]
    if len(tables) == 1:
        return tables[0]
    # A placement may number only the MoE layers, while a load also numbers the dense ones.
    if load and len(moe_layers := list(load.max_over_mean)) == len(tables):
        return tables[moe_layers.index(layer)]
    if layer not in placement.slots:
        raise InputError(f"workload.placement has no layer {layer}; set workload.layer to one that both files have")
    return placement.slots[layer]
