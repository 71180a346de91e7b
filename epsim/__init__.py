"""Will expert-parallel dispatch and combine run on this cluster, how fast, and why do they hang?"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from epsim import fabric, protocol
    from epsim.errors import InputError, UnavailableError
    from epsim.exploring import explore
    from epsim.result import Result
    from epsim.runner import run
    from epsim.scenario import Scenario, load
    from epsim.topology.graphs import cluster_graph

__all__ = [
    "InputError",
    "Result",
    "Scenario",
    "UnavailableError",
    "cluster_graph",
    "explore",
    "fabric",
    "load",
    "protocol",
    "run",
]

_HOMES = {
    "InputError": "errors",
    "Result": "result",
    "Scenario": "scenario",
    "UnavailableError": "errors",
    "cluster_graph": "topology.graphs",
    "explore": "exploring",
    "load": "scenario",
    "run": "runner",
}


def __getattr__(name: str) -> object:
    # Imported on first use: every pytest run loads the plugin, and must not pay for numpy and pydantic.
    if name in ("fabric", "protocol"):
        return import_module(f"epsim.{name}")
    if name in _HOMES:
        return getattr(import_module(f"epsim.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'epsim' has no attribute {name!r}")
