"""What comes with epsim."""

from dataclasses import asdict
from typing import Any

from epsim import libraries
from epsim.files import read_table
from epsim.report.console import show, table
from epsim.scenario import shipped_scenarios
from epsim.topology.graphs import presets
from epsim.workload.model import PRESETS


def catalogue() -> dict[str, Any]:
    return {
        "topologies": presets(),
        "models": {name: asdict(model) for name, model in PRESETS.items()},
        "libraries": {
            library.name: {
                "title": library.title,
                "versions": library.versions,
                "modes": list(library.protocols),
            }
            for library in map(libraries.find, libraries.names())
        },
        "scenarios": {name: read_table(path).get("title", "") for name, path in shipped_scenarios().items()},
    }


def print_catalogue() -> None:
    known = catalogue()
    sections = {
        "topology": known["topologies"],
        "model": {
            name: "hidden {hidden}, top-{topk} of {experts} experts".format(**model)
            for name, model in known["models"].items()
        },
        "library": {
            name: f"{entry['title']}: {', '.join(entry['versions'])}; {', '.join(entry['modes'])}"
            for name, entry in known["libraries"].items()
        },
        "scenario": known["scenarios"],
    }
    for heading, rows in sections.items():
        grid = table(heading, "")
        for name, text in rows.items():
            grid.add_row(name, text)
        show(grid, "")
