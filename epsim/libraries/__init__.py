"""The communication libraries that epsim models.

Each folder except `shared` and `frameworks` is one library, and its `__init__.py` defines `LIBRARY`.
"""

import pkgutil
from functools import cache
from importlib import import_module, resources

from epsim._util.errors import InputError, did_you_mean
from epsim.libraries.library import AnyLibrary

BASELINE = "nccl"
"""The library that a plan compares the others with, since it is what a user has without an EP library."""
TENSOR_PARALLEL = "nccl-agrs"
"""The library whose all-gather and reduce-scatter also join the GPUs that split a layer's attention."""


def names() -> list[str]:
    """Returns the names of all libraries, in alphabetical order."""
    return list(_list_libraries(tuple(__path__)))


def find(name: str) -> AnyLibrary:
    """Imports and returns a library, ignoring case and underscores in `name`. Raises `InputError` if it is unknown."""
    spelling = name.strip().lower().replace("_", "-")
    if spelling not in names():
        raise InputError(f"stack.library = {name!r}: not known. {did_you_mean(spelling, names())}")
    library: AnyLibrary = import_module(_package_name(spelling)).LIBRARY
    return library


def find_all() -> list[AnyLibrary]:
    return [find(name) for name in names()]


def default_name(mode: str | None, vendor: str = "nvidia") -> str:
    """Returns the library of a scenario that names none, on a GPU of `vendor`.

    If the usual library does not run there, one that was made for that vendor alone is preferred. If none runs, the
    usual one is returned, and its run says why it cannot.
    """
    usual = "deepep-v2" if mode == "engram" else "deepep-v1"
    if vendor in find(usual).vendors:
        return usual
    able = [each for each in find_all() if vendor in each.vendors and (mode is None or mode in each.protocols)]
    return min(able, key=lambda library: len(library.vendors)).name if able else usual


def read_not_modelled(name: str | None = None) -> str:
    """Returns the Markdown that lists what epsim leaves out of a library, or "" if its folder has no such list.

    Without a `name`, returns the list that belongs to no single library.
    """
    path = resources.files(_package_name(name) if name else __name__) / "not_modelled.md"
    return path.read_text(encoding="utf-8") if path.is_file() else ""


@cache
def _list_libraries(search_path: tuple[str, ...]) -> tuple[str, ...]:
    """Reads the folders once, because a library is looked up per measured row and per environment variable."""
    folders = (module.name for module in pkgutil.iter_modules(search_path) if module.ispkg)
    return tuple(sorted(folder.replace("_", "-") for folder in folders if folder not in ("shared", "frameworks")))


def _package_name(name: str) -> str:
    return f"{__name__}.{name.replace('-', '_')}"
