"""Imports an adapter's class in a rank process, and checks that it is complete."""

import functools
import importlib
import importlib.util
import sys
from difflib import get_close_matches
from types import ModuleType

from epsim._util.errors import InputError, did_you_mean
from epsim.adapter import Adapter
from epsim.backends.gpu.rank_messages import AdapterClass


@functools.cache
def load_adapter(source: AdapterClass) -> type[Adapter]:
    """Raises `InputError` if there is no such class, or if it is no complete adapter."""
    sys.path += [folder for folder in source.import_path if folder not in sys.path]
    module = _import(source)
    try:
        found = functools.reduce(getattr, source.name.split("."), module)
    except AttributeError:
        classes = [name for name, value in vars(module).items() if isinstance(value, type)]
        raise InputError(f"{source.module} has no {source.name}. {did_you_mean(source.name, classes)}") from None
    return check_adapter(found, source)


def check_adapter(found: object, source: AdapterClass) -> type[Adapter]:
    """Returns the class, or raises `InputError` if it is no complete adapter."""
    if not (isinstance(found, type) and issubclass(found, Adapter)):
        raise InputError(f"{source} is not a subclass of epsim.adapter.Adapter.")
    if missing := sorted(found.__abstractmethods__):
        own = [name for name in dir(found) if not hasattr(Adapter, name)]
        close = [each for name in missing for each in get_close_matches(name, own, n=1, cutoff=0.8)]
        hint = f" Is {close[0]!r} misspelt?" if close else ""
        raise InputError(f"{source} does not define {' or '.join(missing)}.{hint}")
    return found


def _import(source: AdapterClass) -> ModuleType:
    try:
        if source.file is None:
            return importlib.import_module(source.module)
        # Under another name, a script's `if __name__ == "__main__"` block does not run.
        spec = importlib.util.spec_from_file_location("_epsim_adapter_module", source.file)
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except (ImportError, SyntaxError) as error:
        raise InputError(f"The adapter {source} cannot be imported: {error}") from error
    return module
