"""What a reader understood of a file, as keys for scripts and as a table for people."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from rich.table import Table

from epsim.readers.survey import Survey
from epsim.report.console import printable, table

_MAX_SHOWN = 24


def survey_facts(survey: Survey) -> dict[str, Any]:
    """A key is `None` where the listings do not say."""
    facts: dict[str, Any] = dict.fromkeys(("gpus", "nics", "nvlink_islands", "nearest_nics"))
    if survey.ports is not None:
        facts["nics"] = len({port.device for port in survey.ports})
        facts["active_ports"] = sum(bool(port.active) for port in survey.ports)
        facts["ports"] = [
            {key: value for key, value in asdict(port).items() if key != "is_rdma"} for port in survey.ports
        ]
    if host := survey.host:
        facts |= {
            "gpus": len(host.gpus),
            "gpu_name": host.gpu_name,
            "nics": len(host.nics),
            "nic_names": [" ".join(port.device for port in nic.ports) or nic.label for nic in host.nics],
            "nvlinks": host.nvlinks,
            "nvlink_islands": host.nvlink_islands and [list(island) for island in host.nvlink_islands],
            "nearest_nics": [gpu.nearest_nics for gpu in host.gpus],
            "nearest_nic_level": [min(gpu.nics).level if gpu.nics else None for gpu in host.gpus],
            "gpu_numa": [gpu.numa for gpu in host.gpus],
        }
    if fabric := survey.fabric:
        facts |= {key: value for key, value in asdict(fabric).items() if value and key != "details"} | fabric.details
    return facts


def labelled(facts: Mapping[str, Any]) -> Table:
    grid = table()
    for key, value in facts.items():
        if value not in (None, [], {}, (), ""):
            is_long = isinstance(value, list | tuple) and all(_needs_a_line(item) for item in value)
            lines = [_brief(item) for item in value] if is_long else [_brief(value)]
            grid.add_row(key.replace("_", " "), "\n".join(map(printable, lines)))
    return grid


def _needs_a_line(item: object) -> bool:
    return isinstance(item, dict) or (isinstance(item, str) and len(item) > 24)


def _brief(value: object) -> str:
    match value:
        case None:
            return "?"
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.6g}"
        case dict():
            parts = [f"{key} {_brief(item)}" for key, item in value.items() if item is not None]
        case list() | tuple():
            parts = [f"[{_brief(item)}]" if isinstance(item, list | tuple) else _brief(item) for item in value]
        case _:
            return str(value)
    more = len(parts) - _MAX_SHOWN
    return ", ".join(parts[:_MAX_SHOWN]) + (f", and {more} more" if more > 0 else "")
