"""Reads the settings that a published row gives in its `source`, `assumed` and `notes`."""

import re

_COLLECTIVEX_MAX_TOKENS = {"normal": (512, 8192), "low_latency": (256,)}
"""CollectiveX sizes a library's buffers for the largest batch of each sweep (InferenceX @843c625, `sweep.json`)."""


def complete_row(cells: dict[str, str]) -> dict[str, object]:
    """Returns a row's cells, with values for the empty columns that its text implies."""
    return _implied_cells(cells) | cells | _corrected_cells(cells)


def _corrected_cells(cells: dict[str, str]) -> dict[str, str]:
    """Replaces assumed NICs that do not exist with p5en's. No Hopper instance of AWS has a 400 Gb/s NIC."""
    hardware = cells.get("gpu", "")[:1], cells.get("network"), cells.get("nic_gbit"), cells.get("nics_per_node")
    is_wrong = hardware == ("H", "efa", "400", "8") and "nic_gbit" in cells.get("assumed", "")
    return {"nic_gbit": "200", "nics_per_node": "16"} if is_wrong else {}


def _implied_cells(cells: dict[str, str]) -> dict[str, object]:
    text, implied = f"{cells.get('source', '')} {cells.get('notes', '')}".lower(), dict[str, object]()
    if bond := re.search(r"\bas ([2-8]) x \d+ ?gbe\b", text):
        implied["ports_per_nic"] = bond[1]
    is_collectivex = "collectivex" in text
    if cells.get("timer") == "api" and (is_collectivex or "from an idle gpu" in text):
        implied |= {"from_idle_gpu": True, "cached_handle": False}
    if is_collectivex and (tokens := cells.get("tokens", "")).isdecimal() and len(tokens) < 9:
        sizes = _COLLECTIVEX_MAX_TOKENS.get(cells.get("mode", ""), ())
        implied["max_tokens"] = next((size for size in sizes if size >= int(tokens)), None)
    return implied
