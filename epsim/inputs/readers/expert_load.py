"""Expert counts as SGLang records them, per-token routes as JSON lines, and maps of expert placement."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from epsim._util.arrays import Floats, Ints
from epsim._util.errors import InputError
from epsim._util.files import read_pasted
from epsim.formats.scenario import MAX_EXPERTS
from epsim.formats.validation import error_context
from epsim.inputs.readers.embedded_json import json_values
from epsim.inputs.readers.torch_file import is_torch_file, read_tensors
from epsim.job.workload.expert_load import ExpertLoad, ExpertMap

MIN_WARM_UP_TOKENS = 64
"""A run of identical routes this long is an engine's profiling pass, and no real text."""

_ROUTE_KEYS = ("topk_ids", "topk_idx")


def read_experts(path: Path) -> ExpertLoad | ExpertMap:
    """Whichever the file holds. Raises `InputError`."""
    if is_torch_file(path):
        with error_context(path):
            return _from_value(read_tensors(path))
    text = read_pasted(path)
    with error_context(path):
        values = list(json_values(text))
        if any(_route_of(value) is not None for _, value in values[:2]):
            return _from_routes(values)
        if len(values) > 1:
            raise InputError(f"line {values[1][0]}: a second JSON value, and it has no {_ROUTE_KEYS[0]}")
        line, value = values[0]
        if isinstance(value, list) and any(_route_of(record) is not None for record in value[:2]):
            return _from_routes([(line, record) for record in value])
        return _from_value(value)


def read_expert_load(path: Path) -> ExpertLoad:
    if isinstance(load := read_experts(path), ExpertMap):
        raise InputError(f"{path}: this is a placement and holds no counts; give it as workload.placement")
    return load


def read_expert_map(path: Path) -> ExpertMap:
    if isinstance(placement := read_experts(path), ExpertLoad):
        raise InputError(f"{path}: this is a load and holds no placement; give it as workload.expert_load")
    return placement


def _from_value(value: Any) -> ExpertLoad | ExpertMap:
    if isinstance(value, list):
        return _from_counts(value)
    if "logical_count" in value:
        return _from_counts(value["logical_count"])
    if "physical_to_logical_map" in value:
        return _checked_map(dict(enumerate(np.atleast_2d(_numbers(value["physical_to_logical_map"], "the map")))))
    if "layer_list" in value:
        return _from_device_lists(value)
    raise InputError("it has none of logical_count, physical_to_logical_map, layer_list or topk_ids")


def _numbers(value: object, what: str) -> Floats:
    try:
        numbers = np.array(value)
    except ValueError:
        raise InputError(f"{what} has rows of unequal length") from None
    if numbers.dtype.kind == "U":
        with suppress(ValueError):
            numbers = numbers.astype(float)
    if numbers.dtype.kind not in "iuf" or not numbers.size or not (np.isfinite(numbers) & (numbers >= 0)).all():
        raise InputError(f"{what} should be lists of numbers, none of them negative{_first_bad(value)}")
    if numbers.ndim and numbers.shape[-1] > MAX_EXPERTS:
        raise InputError(f"{what} has rows of {numbers.shape[-1]}, and the limit is {MAX_EXPERTS} experts")
    return numbers.astype(float)


def _first_bad(value: object) -> str:
    """Such a table is often one long line, so an index places it and a line number would not."""
    for index, cell in np.ndenumerate(np.array(value, dtype=object)):
        if index and not (type(cell) in (int, float) and 0 <= cell < np.inf):
            return f", and {''.join(f'[{at}]' for at in index)} is {cell!r:.40}"
    return ""


def _expert_ids(numbers: Floats, what: str) -> Ints:
    if (numbers % 1).any() or numbers.max() >= MAX_EXPERTS:
        raise InputError(f"{what} should hold whole numbers below {MAX_EXPERTS}")
    return numbers.astype(np.int64)


def _from_counts(value: object) -> ExpertLoad:
    counts = _numbers(value, "the table of counts")
    if not 1 <= counts.ndim <= 3 or counts.shape[-1] < 2:
        raise InputError("the counts should be [layer][expert], or [step][layer][expert]")
    if not counts.any():
        raise InputError("every count is zero: nothing was recorded")
    return ExpertLoad(dict(enumerate(counts.sum(axis=0) if counts.ndim == 3 else np.atleast_2d(counts))))


def _route_of(record: object) -> object:
    return next((record[key] for key in _ROUTE_KEYS if key in record), None) if isinstance(record, dict) else None


def _from_routes(records: list[tuple[int, Any]]) -> ExpertLoad:
    stated = records.pop(0)[1] if _route_of(records[0][1]) is None and isinstance(records[0][1], dict) else {}
    experts, topk = stated.get("num_experts"), stated.get("top_k")
    if experts is not None and not (type(experts) is int and 1 < experts <= MAX_EXPERTS):
        raise InputError(f"num_experts = {experts!r:.40}: expected a whole number from 2 to {MAX_EXPERTS}")
    by_layer: dict[int, list[list[int]]] = {}
    for line, record in records:
        route, limit = _route_of(record), experts or MAX_EXPERTS
        if not (isinstance(route, list) and route and all(type(e) is int and 0 <= e < limit for e in route)):
            raise InputError(f"line {line}: {_ROUTE_KEYS[0]} should list expert numbers below {limit}")
        topk = topk or len(route)
        if not len(route) == len(set(route)) == topk:
            raise InputError(f"line {line}: the route {route!s:.80} should have {topk!r:.20} different experts")
        if type(layer := record.get("layer", 0)) is not int:
            raise InputError(f"line {line}: layer = {layer!r:.40}: expected a whole number")
        by_layer.setdefault(layer, []).append(route)
    whole = {layer: np.array(by_layer[layer]) for layer in sorted(by_layer)}
    routes = {layer: tokens[_warm_up(tokens) :] for layer, tokens in whole.items()}
    width = experts or 1 + max(int(tokens.max()) for tokens in whole.values())
    counts = {layer: np.bincount(tokens.ravel(), minlength=width).astype(float) for layer, tokens in routes.items()}
    return ExpertLoad(counts, routes, warm_up_tokens=max(map(_warm_up, whole.values())))


def _warm_up(tokens: Ints) -> int:
    identical = int(np.argmax((tokens != tokens[0]).any(axis=1)))
    return identical if identical >= MIN_WARM_UP_TOKENS else 0


def _from_device_lists(value: dict[str, Any]) -> ExpertMap:
    """The layout of vLLM Ascend."""
    tables: dict[int, Floats] = {}
    try:
        for position, layer in enumerate(value["layer_list"]):
            number, devices = int(layer.get("layer_id", position)), layer["device_list"]
            if int(layer.get("device_count", len(devices))) != len(devices) or number in tables:
                raise InputError(f"layer {number} is there twice, or its device_count is not that of its device_list")
            in_order = sorted(devices, key=lambda device: int(device.get("device_id", 0)))
            tables[number] = _numbers([device["device_expert"] for device in in_order], f"layer {number}")
    except InputError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError):
        raise InputError("each of layer_list needs a device_list, and each of those a device_expert") from None
    if (stated := value.get("moe_layer_count", len(tables) or 1)) not in (len(tables), str(len(tables))) or not tables:
        raise InputError(f"layer_list has {len(tables)} layers, and moe_layer_count is {stated!r:.40}")
    if len({table.shape for table in tables.values()}) > 1:
        raise InputError("the layers differ in their devices or slots")
    return _checked_map({layer: table.ravel() for layer, table in tables.items()}, len(tables[min(tables)]))


def _checked_map(tables: dict[int, Floats], devices: int | None = None) -> ExpertMap:
    if any(table.ndim != 1 for table in tables.values()):
        raise InputError("the map should be [layer][slot]")
    slots = {layer: tuple(_expert_ids(table, f"layer {layer}").tolist()) for layer, table in tables.items()}
    experts = 1 + max(map(max, slots.values()))
    for layer, placed in slots.items():
        if missing := set(range(experts)) - set(placed):
            raise InputError(f"layer {layer} places expert {min(missing)} nowhere")
    return ExpertMap(slots, devices)
