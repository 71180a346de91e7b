"""Will expert-parallel dispatch and combine run on this cluster, how fast, and why do they hang?"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from epsim import adapter, fabric, protocol
    from epsim._util.errors import InputError, UnavailableError
    from epsim.backends.run import run
    from epsim.formats.result import Result
    from epsim.formats.scenario import Scenario, load
    from epsim.inputs.load_topology import cluster_graph
    from epsim.studies.explore import explore

__all__ = [
    "InputError",
    "Result",
    "Scenario",
    "UnavailableError",
    "adapter",
    "cluster_graph",
    "explore",
    "fabric",
    "load",
    "protocol",
    "run",
]

_HOMES = {
    "InputError": "_util.errors",
    "Result": "formats.result",
    "Scenario": "formats.scenario",
    "UnavailableError": "_util.errors",
    "cluster_graph": "inputs.load_topology",
    "explore": "studies.explore",
    "load": "formats.scenario",
    "run": "backends.run",
}


def __getattr__(name: str) -> object:
    # Imported on first use: every pytest run loads the plugin, and must not pay for numpy and pydantic.
    if name in ("adapter", "fabric", "protocol"):
        return import_module(f"epsim.{name}")
    if name in _HOMES:
        return getattr(import_module(f"epsim.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'epsim' has no attribute {name!r}")
