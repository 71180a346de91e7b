"""The output of `epsim list`: the shipped topologies, models, libraries and scenarios, and what runs where."""

from typing import Any

from epsim import libraries
from epsim._util.toml_and_json import read_table
from epsim.formats.scenario_lookup_and_paths import shipped_scenarios
from epsim.inputs.load_topology import list_topology_presets
from epsim.job.workload.model_presets import MODEL_PRESETS
from epsim.report.console import show, table
from epsim.report.support_matrix import EP_SIZES, MODEL, build_support_matrix, group_support

_RULE_KEYS = ("id", "stage", "must_hold", "versions", "severity", "fix", "source", "inferred")


def catalogue_json() -> dict[str, Any]:
    """Returns the object that `epsim list --json` prints."""
    return {
        "topologies": list_topology_presets(),
        "models": {name: model.routing_sizes for name, model in MODEL_PRESETS.items()},
        "libraries": {
            library.name: {
                "title": library.title,
                "versions": library.versions,
                "modes": list(library.protocols),
                "options": list(library.options.model_fields),
                "features": list(library.features.model_fields),
                "support": build_support_matrix(library, list_topology_presets()),
                "rules": [{key: getattr(rule, key) for key in _RULE_KEYS} for rule in library.rules],
            }
            for library in libraries.find_all()
        },
        "scenarios": {name: read_table(path).get("title", "") for name, path in shipped_scenarios().items()},
    }


def print_catalogue() -> None:
    shipped = catalogue_json()
    sections = {
        "topology": shipped["topologies"],
        "model": {
            name: "hidden {hidden}, top-{topk} of {experts} experts".format(**model)
            for name, model in shipped["models"].items()
        },
        "library": {
            name: f"{entry['title']}: {', '.join(entry['versions'])}; {', '.join(entry['modes'])}"
            for name, entry in shipped["libraries"].items()
        },
        "scenario": shipped["scenarios"],
    }
    for heading, rows in sections.items():
        grid = table(heading, "description")
        for name, text in rows.items():
            grid.add_row(name, text)
        show(grid, "")
    _print_support_matrix(shipped["libraries"])


def _print_support_matrix(entries: dict[str, Any]) -> None:
    """Prints one row per library and outcome. Modes with the same outcomes on every topology share their rows."""
    ep_sizes = " and ".join(f"EP{ep}" for ep in EP_SIZES)
    grid = table("library", "mode", f"{MODEL} at {ep_sizes}", "topologies")
    for name, entry in entries.items():
        previous_modes = None
        for modes, answer, topologies in group_support(entry["support"]):
            grid.add_row(*(("", "") if modes == previous_modes else (name, modes)), answer, ", ".join(topologies))
            previous_modes = modes
    show(grid, "", "`epsim list --markdown` prints each library's options, and each rule with its source.")
