"""Reads the settings that a published row gives in its `source`, `assumed` and `notes`."""

import re
from collections.abc import Collection, Mapping
from typing import Any

_COLLECTIVEX_MAX_TOKENS = {"normal": (512, 8192), "low_latency": (256,)}
"""CollectiveX sizes a library's buffers for the largest batch of each sweep (InferenceX @843c625, `sweep.json`)."""


def values_from_notes(row: Mapping[str, Any], stated: Collection[str]) -> dict[str, object]:
    """Returns new values for a parsed row: for the columns that are not `stated`, and for a wrong assumption."""
    implied = {column: value for column, value in _implied_values(row).items() if column not in stated}
    return implied | _corrected_values(row)


def _corrected_values(row: Mapping[str, Any]) -> dict[str, object]:
    """Replaces assumed NICs that do not exist with p5en's. No Hopper instance of AWS has a 400 Gb/s NIC."""
    hardware = row["gpu"][:1], row["network"], row["nic_gbit"], row["nics_per_node"]
    is_wrong = hardware == ("H", "efa", 400, 8) and "nic_gbit" in row["assumed"].lower()
    return {"nic_gbit": 200.0, "nics_per_node": 16} if is_wrong else {}


def _implied_values(row: Mapping[str, Any]) -> dict[str, object]:
    text, implied = f"{row['source']} {row['notes']}".lower(), dict[str, object]()
    if bond := re.search(r"\bas ([2-8]) x \d+ ?gbe\b", text):
        implied["ports_per_nic"] = int(bond[1])
    is_collectivex = "collectivex" in text
    if row["timer"] == "api" and (is_collectivex or "from an idle gpu" in text):
        implied |= {"from_idle_gpu": True, "cached_handle": False}
    if is_collectivex:
        sizes = _COLLECTIVEX_MAX_TOKENS.get(row["mode"], ())
        implied["max_tokens"] = next((size for size in sizes if size >= row["tokens"]), None)
    return implied
