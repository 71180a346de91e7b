"""Imports networkx's graph classes and basic searches, and puts off the rest until something uses it.

networkx imports nearly 300 modules, which takes as long as a small simulation. Here its `__init__.py` runs as usual,
but finds its large subpackages empty. The first use of a missing name runs it again, with the real ones. That serves
only code that writes `nx.name`, as epsim does, so this is not used in a process that runs a user's code.
"""

import sys
from importlib import import_module, reload
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

_SEARCHES = (("shortest_paths", "generic"), ("shortest_paths", "unweighted"), ("components", "connected"))
"""The modules of `networkx.algorithms` that are imported at once, each with its package."""
_POSTPONED = (
    *("algorithms", "algorithms.components", "algorithms.shortest_paths"),
    *("drawing", "generators", "linalg", "readwrite"),
)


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
    names = vars(import_module("networkx"))
    for package, module in _SEARCHES:
        searches = import_module(f"networkx.algorithms.{package}.{module}")
        names |= {name: getattr(searches, name) for name in searches.__all__}
    for name in _POSTPONED:
        del sys.modules[f"networkx.{name}"]
        names.pop(name, None)
    names["__getattr__"] = _import_the_rest


def _import_the_rest(missing_name: str) -> object:
    if missing_name.startswith("__"):  # Tools such as `inspect` try these on every module.
        raise AttributeError(f"module 'networkx' has no attribute {missing_name!r}")
    networkx = sys.modules["networkx"]
    del networkx.__getattr__
    reload(networkx)
    # Python binds a module to its package only when it first imports it, and that package was an empty one.
    for package, module in _SEARCHES:
        for parent in (networkx, networkx.algorithms, getattr(networkx.algorithms, package)):
            setattr(parent, module, sys.modules[f"networkx.algorithms.{package}.{module}"])
    return getattr(networkx, missing_name)
