"""Reads this host without changing it, and says what will run on it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from epsim import libraries
from epsim.errors import InputError
from epsim.probe.facts import Facts, gather
from epsim.probe.outlook import Answer, answer, cautions, scenario_tables
from epsim.result import Finding
from epsim.topology.surveyed import topology_table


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
            for library in (libraries.names() if self.facts.survey.host else ())
            for mode in libraries.find(library).protocols
            for nodes in (1, 2)
        ]


def probe(root: Path = Path("/")) -> Probe:
    """`root` holds the proc, sys and dev folders to read."""
    if not root.is_dir():
        raise InputError(f"--root {root}: there is no such folder")
    facts = gather(root)
    tables = scenario_tables(facts, topology_table(facts.survey) if facts.survey.host else None)
    return Probe(facts, tables, cautions(facts))
