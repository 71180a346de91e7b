"""Prints what `epsim inspect` read from a file."""

from collections.abc import Mapping
from typing import Any

from epsim.report.console import show
from epsim.report.key_value_table import build_label_table, format_value


def print_inspection(facts: Mapping[str, Any]) -> None:
    """Prints what `epsim inspect` found. It omits the topology's keys, and shows only the mean of each figure."""
    shown = {key: value for key, value in facts.items() if key != "topology"}
    if "results" in shown:
        shown["results"] = [
            f"{result['name']}: " + format_value({key: stats["mean"] for key, stats in result.items() if key != "name"})
            for result in shown["results"]
        ]
    if "runs" in shown:
        shown["runs"] = [run | {"rows": len(run["rows"])} for run in shown["runs"]]
    show(build_label_table(shown))
