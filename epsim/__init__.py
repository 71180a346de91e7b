"""Will expert-parallel dispatch and combine run on this cluster, how fast, and why do they hang?"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from epsim import fabric
    from epsim.errors import InputError, UnavailableError
    from epsim.result import Result
    from epsim.runner import run
    from epsim.scenario import Scenario, load
    from epsim.topology.graphs import cluster_graph

__all__ = ["InputError", "Result", "Scenario", "UnavailableError", "cluster_graph", "fabric", "load", "run"]

_HOMES = {
    "InputError": "errors",
    "Result": "result",
    "Scenario": "scenario",
    "UnavailableError": "errors",
    "cluster_graph": "topology.graphs",
    "load": "scenario",
    "run": "runner",
}


def __getattr__(name: str) -> object:
    # Imported on first use: every pytest run loads the plugin, and must not pay for numpy and pydantic.
    if name == "fabric":
        return import_module("epsim.fabric")
    if name in _HOMES:
        return getattr(import_module(f"epsim.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'epsim' has no attribute {name!r}")
