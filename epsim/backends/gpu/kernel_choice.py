"""Reads `--kernels`, which chooses whose dispatch and combine run on the GPU."""

import inspect
import os
import re
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from epsim._util.errors import InputError, did_you_mean
from epsim.backends.gpu.rank.load_adapter import check_adapter
from epsim.backends.gpu.rank_messages import AdapterClass

Kernels = Literal["epsim", "installed"] | AdapterClass

_DOTTED_NAME = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"


def parse_kernels(choice: str | type) -> Kernels:
    """Takes "epsim", "installed", "package.module:Name" or an adapter's class. Raises `InputError` for anything else.

    A module is looked for on this process's import path and in the working directory, and is not imported here.
    """
    import_path = (*filter(None, sys.path), str(Path.cwd()))
    if isinstance(choice, type):
        source = _locate_class(choice, import_path)
        check_adapter(choice, source)
        return source
    if not isinstance(choice, str):
        raise InputError(f"kernels = {choice!r}: expected a string, or an adapter's class and not an instance of it")
    match choice.strip().lower():
        case "epsim":
            return "epsim"
        case "installed":
            return "installed"
    if not (parts := re.fullmatch(f"({_DOTTED_NAME}):({_DOTTED_NAME})", choice.strip())):
        hint = "" if ":" in choice or os.sep in choice else f" {did_you_mean(choice, ('epsim', 'installed'))}"
        raise InputError(
            f"kernels = {choice!r}: expected epsim, installed, or an adapter as package.module:Name.{hint}"
        )
    module, package = parts[1], parts[1].partition(".")[0]
    if module.endswith(".py"):
        raise InputError(f"kernels = {choice!r}: name the module without .py, as in {module[:-3]}:{parts[2]}")
    if not (PathFinder.find_spec(package, import_path) or (package != "__main__" and find_spec(package))):
        raise InputError(f"kernels = {choice!r}: there is no module {package!r} here. Install it, or set PYTHONPATH")
    return AdapterClass(module=module, name=parts[2], import_path=import_path)


def _locate_class(adapter: type, import_path: tuple[str, ...]) -> AdapterClass:
    try:
        file = Path(inspect.getfile(adapter)).resolve()
    except (TypeError, OSError):
        file = None
    if file is None or not file.is_file() or "<locals>" in adapter.__qualname__:
        raise InputError(
            f"The ranks are processes of their own, and cannot import {adapter.__qualname__}. Define it at the top "
            "level of a file."
        )
    # A module of a package is imported by name, since it may have relative imports.
    module, package = adapter.__module__, adapter.__module__.partition(".")[0]
    is_in_package = (
        "." in module and (file.parent / "__init__.py").exists() and PathFinder.find_spec(package, import_path)
    )
    return AdapterClass(
        module=module,
        name=adapter.__qualname__,
        file=None if is_in_package else file,
        import_path=(*import_path, str(file.parent)),
    )
