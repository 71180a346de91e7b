"""Reads this host without changing it, and says what will run on it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from epsim import libraries
from epsim._util.errors import InputError
from epsim.formats.result import Finding
from epsim.inputs.topology_from_listings import topology_table
from epsim.studies.probe.compatibility import Answer, answer, cautions, scenario_tables
from epsim.studies.probe.host_facts import Facts, gather


@dataclass(frozen=True)
class Probe:
    facts: Facts
    scenario: dict[str, Any]
    """The `cluster` and `stack` tables of a scenario."""
    findings: list[Finding]

    @cached_property
    def answers(self) -> list[Answer]:
        """For each library and mode, on this host and on two like it."""
        return [
            answer(self.facts, self.scenario, library, mode, nodes)
            for library in (libraries.names() if self.facts.inventory.host else ())
            for mode in libraries.find(library).protocols
            for nodes in (1, 2)
        ]


def probe(root: Path = Path("/")) -> Probe:
    """`root` holds the proc, sys and dev folders to read."""
    if not root.is_dir():
        raise InputError(f"--root {root}: there is no such folder")
    facts = gather(root)
    tables = scenario_tables(facts, topology_table(facts.inventory) if facts.inventory.host else None)
    return Probe(facts, tables, cautions(facts))
