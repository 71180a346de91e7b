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
    presets = list_topology_presets()
    return {
        "topologies": presets,
        "models": {name: model.routing_sizes for name, model in MODEL_PRESETS.items()},
        "libraries": {
            library.name: {
                "title": library.title,
                "versions": library.versions,
                "modes": list(library.protocols),
                "options": list(library.options.model_fields),
                "features": list(library.features.model_fields),
                "support": build_support_matrix(library, presets),
                "rules": [{key: getattr(rule, key) for key in _RULE_KEYS} for rule in library.rules],
            }
            for library in libraries.find_all()
        },
        "scenarios": _scenario_titles(),
    }


def _scenario_titles() -> dict[str, str]:
    return {name: read_table(path).get("title", "") for name, path in shipped_scenarios().items()}


def print_catalogue() -> None:
    sections = {
        "topology": list_topology_presets(),
        "model": {
            name: f"hidden {model.hidden}, top-{model.topk} of {model.experts} experts"
            for name, model in MODEL_PRESETS.items()
        },
        "library": {
            library.name: f"{library.title}: {', '.join(library.versions)}; {', '.join(library.protocols)}"
            for library in libraries.find_all()
        },
        "scenario": _scenario_titles(),
    }
    for heading, rows in sections.items():
        grid = table(heading, "description")
        for name, text in rows.items():
            grid.add_row(name, text)
        show(grid, "")


def print_support_matrix() -> None:
    """Prints one row per library and outcome. Modes with the same outcomes on every topology share their rows."""
    ep_sizes, presets = " and ".join(f"EP{ep}" for ep in EP_SIZES), list_topology_presets()
    grid = table("library", "mode", f"{MODEL} at {ep_sizes}", "topologies")
    for library in libraries.find_all():
        previous_modes = None
        for modes, answer, topologies in group_support(build_support_matrix(library, presets)):
            labels = ("", "") if modes == previous_modes else (library.name, modes)
            grid.add_row(*labels, answer, ", ".join(topologies))
            previous_modes = modes
    show(grid, "", "`epsim list --markdown` prints each library's options, and each rule with its source.")
