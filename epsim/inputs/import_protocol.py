"""Imports the protocol that `--protocol package.module:function` names."""

import importlib
import sys
from pathlib import Path

from epsim._util.errors import InputError, did_you_mean
from epsim.libraries.library import ProtocolFactory


def import_protocol(reference: str) -> ProtocolFactory:
    """The module is looked for in the working directory, and then on the import path."""
    module_name, _, name = reference.strip().partition(":")
    if module_name.endswith(".py"):
        raise InputError(
            f"--protocol {reference!r}: name the module without .py, as in {Path(module_name).stem}:{name}"
        )
    if not all(part.isidentifier() for part in (*module_name.split("."), name)):
        raise InputError(f"--protocol {reference!r}: expected package.module:function")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except (ImportError, SyntaxError) as error:
        raise InputError(f"--protocol {reference!r}: {module_name} cannot be imported: {error}") from error
    if not callable(protocol := getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module_name]
        raise InputError(
            f"--protocol {reference!r}: {module_name} has no function {name}. {did_you_mean(name, functions)}"
        )
    return protocol
