"""Reads the settings that a published row gives in its `source` and `notes`, and not in a column."""

import re

_COLLECTIVEX_MAX_TOKENS = {"normal": (512, 8192), "low_latency": (256,)}
"""CollectiveX sizes a library's buffers for the largest batch of each sweep (InferenceX @843c625, `sweep.json`)."""


def implied_cells(cells: dict[str, str]) -> dict[str, object]:
    """Returns values for a row's empty columns. `cells` are those that it fills."""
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
