"""The output of `epsim probe`: facts about this host, and which libraries and modes will work on it."""

from dataclasses import asdict
from typing import Any

from epsim.report.console import printable, show, table
from epsim.report.key_value_table import build_label_table
from epsim.studies.inspect_files import inventory_facts
from epsim.studies.probe import ProbeResult
from epsim.studies.probe.compatibility import Compatibility

_HARDWARE_KEYS = ("gpus", "gpu_name", "nvlink_islands", "nics", "nearest_nics", "ports")


def probe_json(probe: ProbeResult) -> dict[str, Any]:
    """Returns the object that `epsim probe --json` prints. It includes a scenario's `cluster` and `stack` tables."""
    libraries = [asdict(each) | {"finding": each.finding and each.finding.model_dump()} for each in probe.compatibility]
    findings = [finding.model_dump() for finding in probe.findings]
    return probe.scenario | {"host": _describe_host(probe), "libraries": libraries, "findings": findings}


def print_probe(probe: ProbeResult) -> None:
    assumed = probe.scenario["cluster"].get("topology", {}).get("assumed")
    show(build_label_table(_describe_host(probe) | {"assumed": assumed}))
    if probe.compatibility:
        grid = table("library", "mode", "works on this host", "works on two such hosts")
        for one_host, two_hosts in zip(probe.compatibility[::2], probe.compatibility[1::2], strict=True):
            grid.add_row(one_host.library, one_host.mode, _format_cell(one_host), _format_cell(two_hosts))
        show("", grid)
    findings = [*(each.finding for each in probe.compatibility if each.finding), *probe.findings]
    # Several libraries can report the same problem. Notes share an id, so their messages tell them apart.
    distinct = {(finding.id, finding.message if finding.severity == "info" else ""): finding for finding in findings}
    reasons = table()
    for finding in distinct.values():
        reasons.add_row(finding.id, printable(finding.message) + (f"\n{finding.fix}" if finding.fix else ""))
    if findings:
        show("", reasons)


def _describe_host(probe: ProbeResult) -> dict[str, Any]:
    facts = {key: value for key, value in vars(probe.facts).items() if key != "inventory"}
    inventory = inventory_facts(probe.facts.inventory)
    hardware = {key: inventory.get(key) for key in _HARDWARE_KEYS}
    facts["bonds"] = {name: bond._asdict() for name, bond in probe.facts.bonds.items()}
    return _mark_unknown(hardware | facts | {"versions": _mark_unknown(facts["versions"])})


def _mark_unknown(values: dict[str, Any]) -> dict[str, Any]:
    return {key: "unknown" if value is None else value for key, value in values.items()}


def _format_cell(compatibility: Compatibility) -> str:
    return f"{compatibility.works}: {compatibility.finding.id}" if compatibility.finding else compatibility.works
