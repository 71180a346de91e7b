"""Reads recorded expert loads and expert placements.

A load is either SGLang's counts per expert, or JSON lines with one token's route (its top-k expert ids) per line.
A placement is SGLang's `physical_to_logical_map` or vLLM Ascend's expert map.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from epsim._util.arrays import Floats, Ints
from epsim._util.errors import InputError
from epsim._util.pasted_output import read_pasted_output
from epsim.formats.scenario import MAX_EXPERTS
from epsim.formats.validation import error_context
from epsim.inputs.readers.embedded_json import read_json_values
from epsim.inputs.readers.torch_file import is_torch_file, read_tensors
from epsim.job.workload.expert_load import ExpertLoad, ExpertMap

MIN_WARM_UP_TOKENS = 64
"""This many identical routes at the start of a file come from the serving engine's profiling pass, not from text."""

_ROUTE_KEYS = ("topk_ids", "topk_idx")


def read_load_or_placement(path: Path) -> ExpertLoad | ExpertMap:
    """Returns the load or the placement, whichever the file holds. Raises `InputError`."""
    if is_torch_file(path):
        with error_context(path):
            return _parse_counts_or_placement(read_tensors(path))
    text = read_pasted_output(path)
    with error_context(path):
        values = list(read_json_values(text))
        # The first record may be a header, so the second is checked too.
        if any(_get_route(value) is not None for _, value in values[:2]):
            return _parse_routes(values)
        if len(values) > 1:
            raise InputError(f"line {values[1][0]}: there is a second JSON value, and it has no {_ROUTE_KEYS[0]}")
        line_number, value = values[0]
        if isinstance(value, list) and any(_get_route(record) is not None for record in value[:2]):
            return _parse_routes([(line_number, record) for record in value])
        return _parse_counts_or_placement(value)


def read_expert_load(path: Path) -> ExpertLoad:
    """Reads the file of `workload.expert_load`. Raises `InputError`, also if it holds a placement."""
    if isinstance(load := read_load_or_placement(path), ExpertMap):
        raise InputError(f"{path}: this is a placement and holds no counts; give it as workload.placement")
    return load


def read_expert_placement(path: Path) -> ExpertMap:
    """Reads the file of `workload.placement`. Raises `InputError`, also if it holds a load."""
    if isinstance(placement := read_load_or_placement(path), ExpertLoad):
        raise InputError(f"{path}: this is a load and holds no placement; give it as workload.expert_load")
    return placement


def _parse_counts_or_placement(value: Any) -> ExpertLoad | ExpertMap:
    if isinstance(value, list):
        return _parse_counts(value)
    if "logical_count" in value:
        return _parse_counts(value["logical_count"])
    if "physical_to_logical_map" in value:
        layers = np.atleast_2d(_parse_array(value["physical_to_logical_map"], "the map"))
        return _build_placement(dict(enumerate(layers)))
    if "layer_list" in value:
        return _parse_ascend_placement(value)
    raise InputError("the file has none of the keys logical_count, physical_to_logical_map, layer_list or topk_ids")


def _parse_array(value: object, name: str) -> Floats:
    """Converts nested lists of non-negative numbers to an array. Error messages call the value `name`."""
    try:
        numbers = np.array(value)
    except ValueError:
        raise InputError(f"{name} has rows of unequal length") from None
    if numbers.dtype.kind == "U":  # Some exporters put numbers in quotes.
        with suppress(ValueError):
            numbers = numbers.astype(float)
    if numbers.dtype.kind not in "iuf" or not numbers.size or not (np.isfinite(numbers) & (numbers >= 0)).all():
        raise InputError(f"{name} should be lists of numbers, none of them negative{_describe_first_bad_cell(value)}")
    if numbers.ndim and numbers.shape[-1] > MAX_EXPERTS:
        raise InputError(f"{name} has rows of {numbers.shape[-1]} numbers, and the limit is {MAX_EXPERTS} experts")
    return numbers.astype(float)


def _describe_first_bad_cell(value: object) -> str:
    """Names the cell by its index and not by its line, because such a table is often one long line."""
    for index, cell in np.ndenumerate(np.array(value, dtype=object)):
        if index and not (type(cell) in (int, float) and 0 <= cell < np.inf):
            return f", and {''.join(f'[{position}]' for position in index)} is {cell!r:.40}"
    return ""


def _parse_counts(value: object) -> ExpertLoad:
    counts = _parse_array(value, "the table of counts")
    if not 1 <= counts.ndim <= 3 or counts.shape[-1] < 2:
        raise InputError("the counts should have the shape [layer][expert] or [step][layer][expert]")
    if not counts.any():
        raise InputError("every count is zero, so nothing was recorded")
    return ExpertLoad(dict(enumerate(counts.sum(axis=0) if counts.ndim == 3 else np.atleast_2d(counts))))


def _get_route(record: object) -> object:
    """Returns a record's top-k expert ids without checking them, or None if it has none."""
    return next((record[key] for key in _ROUTE_KEYS if key in record), None) if isinstance(record, dict) else None


def _parse_routes(records: list[tuple[int, Any]]) -> ExpertLoad:
    """Takes (line number, record) pairs. The first record may be a header that gives `num_experts` and `top_k`."""
    has_header = isinstance(records[0][1], dict) and _get_route(records[0][1]) is None
    header = records.pop(0)[1] if has_header else {}
    num_experts, topk = header.get("num_experts"), header.get("top_k")
    if num_experts is not None and not (type(num_experts) is int and 1 < num_experts <= MAX_EXPERTS):
        raise InputError(f"num_experts = {num_experts!r:.40}: expected a whole number from 2 to {MAX_EXPERTS}")
    routes_by_layer: dict[int, list[list[int]]] = {}
    for line_number, record in records:
        route, limit = _get_route(record), num_experts or MAX_EXPERTS
        if not (isinstance(route, list) and route and all(type(e) is int and 0 <= e < limit for e in route)):
            raise InputError(f"line {line_number}: {_ROUTE_KEYS[0]} should list expert numbers below {limit}")
        topk = topk or len(route)
        if not len(route) == len(set(route)) == topk:
            raise InputError(f"line {line_number}: the route {route!s:.80} should have {topk!r:.20} different experts")
        if type(layer := record.get("layer", 0)) is not int:
            raise InputError(f"line {line_number}: layer = {layer!r:.40}: expected a whole number")
        routes_by_layer.setdefault(layer, []).append(route)
    recorded = {layer: np.array(routes_by_layer[layer]) for layer in sorted(routes_by_layer)}
    routes = {layer: topk_idx[_count_warm_up_tokens(topk_idx) :] for layer, topk_idx in recorded.items()}
    num_experts = num_experts or 1 + max(int(topk_idx.max()) for topk_idx in recorded.values())
    counts = {
        layer: np.bincount(topk_idx.ravel(), minlength=num_experts).astype(float) for layer, topk_idx in routes.items()
    }
    return ExpertLoad(counts, routes, warm_up_tokens=max(map(_count_warm_up_tokens, recorded.values())))


def _count_warm_up_tokens(topk_idx: Ints) -> int:
    """Takes routes of shape [token, top-k]. Returns 0 if all are identical, so that some always remain."""
    num_identical = int(np.argmax((topk_idx != topk_idx[0]).any(axis=1)))
    return num_identical if num_identical >= MIN_WARM_UP_TOKENS else 0


def _parse_ascend_placement(value: dict[str, Any]) -> ExpertMap:
    """Parses vLLM Ascend's expert map, which lists the experts of each device in each layer."""
    tables: dict[int, Floats] = {}  # Each layer's table has the shape [device, slot].
    try:
        for position, entry in enumerate(value["layer_list"]):
            layer, devices = int(entry.get("layer_id", position)), entry["device_list"]
            if int(entry.get("device_count", len(devices))) != len(devices) or layer in tables:
                raise InputError(f"layer {layer} is listed twice, or its device_count does not match its device_list")
            in_order = sorted(devices, key=lambda device: int(device.get("device_id", 0)))
            tables[layer] = _parse_array([device["device_expert"] for device in in_order], f"layer {layer}")
    except InputError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError):
        raise InputError(
            "each entry of layer_list needs a device_list, and each entry of that needs a device_expert"
        ) from None
    stated_layers = value.get("moe_layer_count", len(tables) or 1)
    if stated_layers not in (len(tables), str(len(tables))) or not tables:
        raise InputError(f"layer_list has {len(tables)} layers, but moe_layer_count is {stated_layers!r:.40}")
    if len({table.shape for table in tables.values()}) > 1:
        raise InputError("the layers differ in their number of devices or of slots per device")
    return _build_placement({layer: table.ravel() for layer, table in tables.items()}, len(tables[min(tables)]))


def _build_placement(tables: dict[int, Floats], num_devices: int | None = None) -> ExpertMap:
    """Takes the expert id in each slot, by layer, and checks that every layer has a slot for every expert."""
    if any(table.ndim != 1 for table in tables.values()):
        raise InputError("the map should have the shape [layer][slot]")
    slots = {layer: _to_expert_ids(table, layer) for layer, table in tables.items()}
    num_experts = 1 + max(map(max, slots.values()))
    for layer, placed in slots.items():
        if missing := set(range(num_experts)) - set(placed):
            raise InputError(f"layer {layer} has no slot for expert {min(missing)}")
    return ExpertMap(slots, num_devices)


def _to_expert_ids(numbers: Floats, layer: int) -> tuple[int, ...]:
    if (numbers % 1).any() or numbers.max() >= MAX_EXPERTS:
        raise InputError(f"layer {layer} should hold whole numbers below {MAX_EXPERTS}")
    return tuple(numbers.astype(np.int64).tolist())
