"""The scenario's recorded load, and the physical experts that serve it."""

from dataclasses import dataclass
from pathlib import Path

from epsim._util.errors import InputError
from epsim.formats.scenario import MAX_EXPERTS, Workload
from epsim.inputs.readers.expert_load import read_expert_load, read_expert_map
from epsim.job.workload.expert_load import ExpertLoad, ExpertMap, LayerLoad
from epsim.job.workload.model_presets import Model

_KEYS = ("expert_load", "placement", "layer", "redundant_experts", "rebalance", "padding_tokens")


@dataclass(frozen=True, kw_only=True)
class Experts:
    physical: int
    ep: int | None
    """The stated width, or else the placement's."""
    layer: int | None = None
    load: LayerLoad | None = None
    slots: tuple[int, ...] = ()


def choose_experts(workload: Workload, model: Model) -> Experts:
    if not model.experts and (stated := [key for key in _KEYS if getattr(workload, key)]):
        raise InputError(f'workload.{stated[0]} is not for mode = "engram", which has no experts')
    load = _load(workload.expert_load, model) if workload.expert_load else None
    placement = _placement(workload.placement, workload, model) if workload.placement else None
    layer = _layer(workload.layer, load, placement)
    slots = _slots(placement, layer, load) if placement and layer is not None else ()
    physical = len(slots) or model.experts + (workload.redundant_experts or 0)
    if physical > MAX_EXPERTS:
        raise InputError(f"there are {physical} experts with the redundant ones, and the limit is {MAX_EXPERTS}")
    return Experts(
        physical=physical,
        ep=workload.ep or (placement.devices if placement else None),
        layer=layer,
        load=load.of_layer(layer) if load and layer is not None else None,
        slots=slots,
    )


def _load(name: str, model: Model) -> ExpertLoad:
    load = read_expert_load(Path(name))
    # Routes that state no expert count may never have selected the last few.
    fewest = model.experts * 3 // 4 + 1 if load.routes else model.experts
    if not fewest <= load.experts <= model.experts:
        raise InputError(f"workload.expert_load: {name} has {load.experts} experts, and the model {model.experts}")
    if load.topk not in (None, model.topk):
        raise InputError(f"workload.expert_load: {name} has top-{load.topk} routes, and the model is top-{model.topk}")
    return load


def _placement(name: str, workload: Workload, model: Model) -> ExpertMap:
    placement = read_expert_map(Path(name))
    if workload.redundant_experts or workload.rebalance:
        raise InputError("workload.placement already places the experts; leave out redundant_experts and rebalance")
    if placement.experts != model.experts:
        raise InputError(f"workload.placement: {name} has {placement.experts} experts, and the model {model.experts}")
    if placement.devices and workload.ep not in (None, placement.devices):
        raise InputError(f"workload.placement: {name} is for {placement.devices} ranks, and ep is {workload.ep}")
    return placement


def _layer(stated: int | None, load: ExpertLoad | None, placement: ExpertMap | None) -> int | None:
    layers = list(load.max_over_mean if load else placement.slots if placement else ())
    if stated is None:
        return load.median_layer if load else min(layers, default=None)
    if not layers:
        raise InputError("workload.layer picks a layer of workload.expert_load or placement, and neither is given")
    if stated not in layers:
        raise InputError(
            f"workload.layer = {stated}: the file has nothing for it; its layers are {min(layers)} to {max(layers)}"
        )
    return stated


def _slots(placement: ExpertMap, layer: int, load: ExpertLoad | None) -> tuple[int, ...]:
    """A map of one layer serves all. A map may number only the MoE layers, where counts have the dense ones too."""
    tables = [placement.slots[number] for number in sorted(placement.slots)]
    if len(tables) == 1:
        return tables[0]
    if load and len(routed := list(load.max_over_mean)) == len(tables):
        return tables[routed.index(layer)]
    if layer not in placement.slots:
        raise InputError(f"workload.placement has no layer {layer}; set workload.layer to one that both files have")
    return placement.slots[layer]
