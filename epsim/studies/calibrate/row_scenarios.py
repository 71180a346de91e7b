"""Turns a row of a measurement table into a scenario, and finds the row's time in that scenario's result."""

from collections.abc import Iterable
from typing import Any

from epsim import libraries
from epsim._util.errors import InputError
from epsim._util.units_and_rounding import ceil_div
from epsim.formats.result import Phase
from epsim.formats.scenario import Scenario
from epsim.inputs.readers.measurement_table import Measurement

_PER_PHASE_COLUMNS = ("nvl_chunk_tokens", "nvl_ring_tokens")
"""These describe only the row's own phase. A ring that suits dispatch may be too small for combine."""
_PER_ROW_COLUMNS = {
    *("phase", "timer", "dtype", "measured_us", "roofline_us"),
    *("id", "assumed", "grade", "source", "licence", "notes"),
}
"""The rows of one simulation may differ in these."""


def row_to_scenario(row: Measurement) -> Scenario:
    """Returns the scenario that the row measured. Raises `InputError` for a row that epsim does not model."""
    stack = _stack(row)
    if row.mode == "engram":
        raise InputError("mode = 'engram': a table holds dispatch and combine times, and an Engram fetch has neither")
    domain_size = row.nvlink_domain or row.gpus_per_node
    cluster = {
        "topology": "nvl72" if domain_size > row.gpus_per_node or row.gpu.startswith("GB") else "h100-ib",
        "gpu": row.gpu,
        "gpus_per_node": row.gpus_per_node,
        "ranks_per_gpu": row.ranks_per_gpu,
        "nodes_per_nvlink_domain": ceil_div(domain_size, row.gpus_per_node),
        "network": row.network or None,
        "nic_gbit": row.nic_gbit,
        "ports_per_nic": row.ports_per_nic,
        "nics_per_node": row.gpus_per_node if row.nics_per_node is None else row.nics_per_node,
    }
    workload = row.model_dump(include={"mode", "ep", "tokens", "hidden", "experts", "topk", "routing"})
    workload |= row.model_dump(
        include={"cached_handle", "from_idle_gpu", "max_tokens", "skew", "seed"}, exclude_none=True
    )
    if row.phase != "combine" and row.dtype:
        workload["dispatch_dtype"] = row.dtype.partition("+")[0]
    if row.groups:
        workload |= row.model_dump(include={"groups", "topk_groups"}, exclude_none=True)
    elif row.topk_groups and row.topk_groups < (num_nodes := ceil_div(row.ep, row.gpus_per_node * row.ranks_per_gpu)):
        workload |= {"groups": num_nodes, "topk_groups": row.topk_groups}
    return Scenario.parse({"cluster": cluster, "stack": stack, "workload": workload})


def _stack(row: Measurement) -> dict[str, Any]:
    """Returns the `[stack]` table that the row's variant and its other columns stand for."""
    library = libraries.find(row.library)
    # Released tables give some libraries a variant that only another declares, and that changes nothing.
    plain = {name: stack for other in libraries.find_all() for name, stack in other.variants.items() if not stack}
    variants: dict[str, Any] = plain | dict(library.variants)
    is_dated = row.variant[:4].isdecimal()  # Such a variant only says when the library was measured.
    if row.variant and row.variant not in variants and not is_dated:
        raise InputError(f"the variant {row.variant!r} is not modelled")
    stack = variants.get(row.variant, {})
    options: dict[str, Any] = dict(stack.get("options", {}))
    option_columns = {"num_sms": "num_sms", **(library.benchmarks.option_columns if library.benchmarks else {})}
    for column, option in option_columns.items():
        value = getattr(row, column)
        if value != Measurement.model_fields[column].default and library.has_option(option, row.mode):
            if column in _PER_PHASE_COLUMNS and library.has_option(row.phase, row.mode):
                options.setdefault(row.phase, {})[option] = value
            else:
                options[option] = value
    if not states_chunks(row) and library.benchmarks and (tuned_options := library.benchmarks.tuned_options):
        options |= tuned_options(row.mode, row.ep, row.tokens, row.num_sms or library.options().num_sms)
    return {**stack, "library": row.library, "options": options}


def states_chunks(row: Measurement) -> bool:
    """Returns whether the row gives its own chunk sizes. Its scenario then holds for its own phase only."""
    return any(getattr(row, column) for column in _PER_PHASE_COLUMNS)


def timer_reading_us(row: Measurement, phases: dict[str, Phase]) -> float:
    """Returns the time that the row's timer would read, given the simulated phases."""
    timed_phases = phases.values() if row.phase == "round_trip" else [phases[row.phase]]
    return sum((phase.kernel_us if row.timer == "kernel" else phase.time_us) or 0.0 for phase in timed_phases)


def timer_range_us(row: Measurement, phases: dict[str, Phase]) -> tuple[float, float]:
    """Returns the range of that reading. A kernel's range is in proportion to its call's."""
    low_us = high_us = 0.0
    for name, phase in phases.items():
        if row.phase in (name, "round_trip") and phase.range_us and phase.time_us:
            share = (phase.kernel_us or 0.0) / phase.time_us if row.timer == "kernel" else 1.0
            low_us, high_us = low_us + share * phase.range_us[0], high_us + share * phase.range_us[1]
    return low_us, high_us


def group_by_simulation(rows: Iterable[Measurement]) -> list[list[int]]:
    """Groups the indices of the rows that one simulation predicts. A group's first row gives its scenario."""
    groups: dict[tuple[object, ...], list[int]] = {}
    last_dtype: dict[tuple[object, ...], str] = {}
    # Combine does not depend on what was dispatched, so it can share the simulation of a dispatch of any dtype.
    for index, row in sorted(enumerate(rows), key=lambda entry: entry[1].phase == "combine"):
        setting = (*row.model_dump(exclude=_PER_ROW_COLUMNS).values(), states_chunks(row) and row.phase)
        if row.phase != "combine":
            last_dtype[setting] = row.dtype
        groups.setdefault((*setting, last_dtype.get(setting)), []).append(index)
    return list(groups.values())
