"""What `epsim probe` saw, and what will run."""

from dataclasses import asdict
from typing import Any

from epsim.report.console import printable, show, table
from epsim.report.inspect_file import survey_facts
from epsim.report.label_table import labelled
from epsim.studies.probe import Probe

_UNKNOWN = "unknown"


def _known(values: dict[str, Any]) -> dict[str, Any]:
    return {key: _UNKNOWN if value is None else value for key, value in values.items()}


def _host(probe: Probe) -> dict[str, Any]:
    facts = {key: value for key, value in vars(probe.facts).items() if key != "inventory"}
    seen = survey_facts(probe.facts.inventory)
    hardware = {key: seen.get(key) for key in ("gpus", "gpu_name", "nvlink_islands", "nics", "nearest_nics", "ports")}
    return _known(hardware | facts | {"versions": _known(facts["versions"])})


def probe_json(probe: Probe) -> dict[str, Any]:
    answers = [asdict(answer) | {"finding": answer.finding and answer.finding.model_dump()} for answer in probe.answers]
    findings = [finding.model_dump() for finding in probe.findings]
    return probe.scenario | {"host": _host(probe), "libraries": answers, "findings": findings}


def print_probe(probe: Probe) -> None:
    assumed = probe.scenario["cluster"].get("topology", {}).get("assumed")
    show(labelled(_host(probe) | {"assumed": assumed}))
    if probe.answers:
        grid = table("library", "mode", "on this host", "on two like it")
        cells = [answer.works + (f": {answer.finding.id}" if answer.finding else "") for answer in probe.answers]
        for answer, here, across in zip(probe.answers[::2], cells[::2], cells[1::2], strict=True):
            grid.add_row(answer.library, answer.mode, here, across)
        show("", grid)
    findings = [*(answer.finding for answer in probe.answers if answer.finding), *probe.findings]
    reasons = table()
    for finding in {(f.id, f.message if f.severity == "info" else ""): f for f in findings}.values():
        reasons.add_row(finding.id, printable(finding.message) + (f"\n{finding.fix}" if finding.fix else ""))
    if findings:
        show("", reasons)
