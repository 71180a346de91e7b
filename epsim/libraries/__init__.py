"""One folder for each communication library. Each is found by its name, and its `__init__` has a `LIBRARY`."""

import pkgutil
from importlib import import_module

from epsim._util.errors import InputError, suggestion
from epsim.libraries.library import AnyLibrary


def names() -> list[str]:
    folders = (module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)
    return sorted(folder.replace("_", "-") for folder in folders if folder != "shared")


def find(name: str) -> AnyLibrary:
    spelling = name.strip().lower().replace("_", "-")
    if spelling not in names():
        raise InputError(f"stack.library = {name!r}: not known. {suggestion(spelling, names())}")
    library: AnyLibrary = import_module(f"{__name__}.{spelling.replace('-', '_')}").LIBRARY
    return library
