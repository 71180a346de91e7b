"""What comes with epsim."""

from dataclasses import asdict
from typing import Any

from epsim import libraries
from epsim._util.files import read_table
from epsim.formats.scenario import shipped_scenarios
from epsim.inputs.cluster_graph import presets
from epsim.job.workload.model_presets import PRESETS
from epsim.report.console import show, table
from epsim.report.support_matrix import MODEL, RUNS, WIDTHS, summary, support

_RULE_KEYS = ("id", "stage", "must_hold", "versions", "severity", "fix", "source", "inferred")


def catalogue() -> dict[str, Any]:
    return {
        "topologies": presets(),
        "models": {name: asdict(model) for name, model in PRESETS.items()},
        "libraries": {
            library.name: {
                "title": library.title,
                "versions": library.versions,
                "modes": list(library.protocols),
                "options": list(library.options.model_fields),
                "features": list(library.features.model_fields),
                "support": support(library),
                "rules": [{key: getattr(rule, key) for key in _RULE_KEYS} for rule in library.rules],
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
    _print_support(known["libraries"])


def _print_support(entries: dict[str, Any]) -> None:
    grid = table("library", "mode", f"{MODEL} at ep {' and '.join(map(str, WIDTHS))}", "on")
    for name, entry in entries.items():
        modes_alike: dict[tuple[tuple[str, str], ...], list[str]] = {}
        for mode, by_topology in entry["support"].items():
            answers = tuple((topology, summary(answer)) for topology, answer in by_topology.items())
            modes_alike.setdefault(answers, []).append(mode)
        for answers, modes in modes_alike.items():
            labels = [name, ", ".join(modes)]
            for answer in sorted({answer for _, answer in answers}, key=lambda answer: (answer != RUNS, answer)):
                grid.add_row(*labels, answer, ", ".join(topology for topology, its in answers if its == answer))
                labels = ["", ""]
    show(grid, "", "`epsim list --markdown` prints each library's options, and each rule with its source.")
