"""Inspects this host without changing it, and predicts which libraries and modes will work on it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from epsim import libraries
from epsim._util.errors import InputError
from epsim.formats.result import Finding
from epsim.inputs.topology_from_listings import build_topology_table
from epsim.studies.probe.compatibility import Compatibility, check_compatibility, host_findings, scenario_tables
from epsim.studies.probe.host_facts import HostFacts, read_host_facts


@dataclass(frozen=True)
class ProbeResult:
    """What `epsim probe` found out about this host."""

    facts: HostFacts
    scenario: dict[str, Any]
    """The `cluster` and `stack` tables of a scenario that describes this host."""
    findings: list[Finding]

    @cached_property
    def compatibility(self) -> list[Compatibility]:
        """Whether each library and mode works, first on this host and then on two such hosts."""
        return [
            check_compatibility(self.facts, self.scenario, library, mode, nodes)
            for library in (libraries.names() if self.facts.inventory.host else ())
            for mode in libraries.find(library).protocols
            for nodes in (1, 2)
        ]


def probe(root: Path = Path("/")) -> ProbeResult:
    """Inspects the host whose proc, sys and dev folders are in `root`."""
    if not root.is_dir():
        raise InputError(f"--root {root}: there is no such folder")
    facts = read_host_facts(root)
    tables = scenario_tables(facts, build_topology_table(facts.inventory) if facts.inventory.host else None)
    return ProbeResult(facts, tables, host_findings(facts))
