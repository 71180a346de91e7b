"""Imports networkx's graph classes and breadth-first searches, and puts off the rest until something uses it.

networkx imports nearly 300 modules, which takes as long as a small simulation. Here its `__init__.py` runs as usual,
but finds its large subpackages empty. The first use of a missing name runs it again, with the real ones. That serves
code that writes `nx.name`, as epsim does, so this is not used in a process that runs a user's code.
"""

import sys
from importlib import import_module, reload
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

_POSTPONED = ("algorithms", "algorithms.shortest_paths", "drawing", "generators", "linalg", "readwrite")
_SEARCHES = "networkx.algorithms.shortest_paths.unweighted"


def import_networkx_core() -> None:
    """Does nothing if networkx is already imported, or if this version of it cannot be imported in parts."""
    if "networkx" in sys.modules:
        return
    try:
        _import_with_empty_subpackages()
    except Exception:
        for name in [name for name in sys.modules if name.partition(".")[0] == "networkx"]:
            del sys.modules[name]


def _import_with_empty_subpackages() -> None:
    spec = find_spec("networkx")
    assert spec
    for name in _POSTPONED:
        empty = sys.modules[f"networkx.{name}"] = ModuleType(f"networkx.{name}")
        empty.__path__ = [str(Path(str(spec.origin)).parent.joinpath(*name.split(".")))]
    names, searches = vars(import_module("networkx")), import_module(_SEARCHES)
    for name in _POSTPONED:
        del sys.modules[f"networkx.{name}"]
        names.pop(name, None)
    names |= {name: getattr(searches, name) for name in searches.__all__} | {"__getattr__": _import_the_rest}


def _import_the_rest(missing_name: str) -> object:
    if missing_name.startswith("__"):  # Tools such as `inspect` try these on every module.
        raise AttributeError(f"module 'networkx' has no attribute {missing_name!r}")
    networkx = sys.modules["networkx"]
    del networkx.__getattr__
    reload(networkx)
    # Python binds a submodule to its package only when it first imports it.
    for package in (networkx, networkx.algorithms, networkx.algorithms.shortest_paths):
        vars(package)["unweighted"] = sys.modules[_SEARCHES]
    return getattr(networkx, missing_name)
