"""Shortens the start and the exit of the `epsim` command's process, which are most of the time of a small run.

Nothing here has any effect on a program that calls epsim from Python.
"""

import dataclasses
import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import ModuleType
from typing import Any

from epsim._util.garbage_collection import paused_garbage_collection
from epsim.cli.freed_memory import keep_freed_memory
from epsim.cli.networkx_core import import_networkx_core

_BLAS_THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS", "OMP_NUM_THREADS")
_NUMPY_DOCSTRINGS = "numpy._core._add_newdocs"


class _Process:
    is_claimed = False


def claim_process() -> None:
    """Declares that this process runs one command and then exits, unless another program is already using numpy."""
    if "numpy" not in sys.modules:
        _Process.is_claimed = True
        keep_freed_memory()
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # Looking for them reads a file of every package.


@contextmanager
def loading_modules(*, runs_only_epsim: bool = False) -> Iterator[None]:
    """Use this around a command's imports, and before it imports any code of the user's.

    Pass `runs_only_epsim` if the command will run no such code, which could want what `_leave_out_unused_parts` omits.
    """
    with ExitStack() as stack:
        if _Process.is_claimed:
            stack.enter_context(keeping_objects_until_exit())
            stack.enter_context(_single_threaded_blas())
            if runs_only_epsim:
                _leave_out_unused_parts()
        yield


@contextmanager
def keeping_objects_until_exit() -> Iterator[None]:
    """The garbage collector never scans what exists at the end of the block, not even when Python exits.

    No code of the user's may have run by then, since a file that it left open would never be flushed.
    """
    if not _Process.is_claimed:
        yield
        return
    with paused_garbage_collection(), _postponed_dataclass_methods():
        yield
        gc.freeze()


@contextmanager
def _single_threaded_blas() -> Iterator[None]:
    """When numpy is imported, OpenBLAS starts a thread per core, and each spins for a while. No simulation uses them.

    The variable is removed afterwards, so that no child process inherits it.
    """
    if any(name in os.environ for name in _BLAS_THREAD_VARIABLES):
        yield
        return
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    try:
        yield
    finally:
        del os.environ["OPENBLAS_NUM_THREADS"]


def _leave_out_unused_parts() -> None:
    """Leaves out most of networkx, its search for plugins, and the docstrings of numpy's C functions.

    A numpy without such a module is not affected.
    """
    from importlib import metadata

    sys.modules.setdefault(_NUMPY_DOCSTRINGS, ModuleType(_NUMPY_DOCSTRINGS))
    with _replaced(metadata, "entry_points", lambda **_: ()):
        import_networkx_core()


@contextmanager
def _postponed_dataclass_methods() -> Iterator[None]:
    """Has each method of a new dataclass compiled when it is first called. Most never are.

    Python 3.11 and 3.12 compile them one by one, which is a sixth of the time of a small run. Later versions compile
    them together, have no `_create_fn`, and are left alone.
    """
    if not (compile_method := getattr(dataclasses, "_create_fn", None)):
        yield
        return

    def postpone(name: str, *source: Any, **settings: Any) -> Callable[..., Any]:
        if "__post_init__" in str(source):  # A verb records the line that calls its constructor.
            return compile_method(name, *source, **settings)
        compiled = cache(lambda: compile_method(name, *source, **settings))

        def first_call(self: object, /, *arguments: Any, **keywords: Any) -> Any:
            method = compiled()
            method.__qualname__ = first_call.__qualname__
            for owner in type(self).__mro__:
                if vars(owner).get(name) is first_call:
                    setattr(owner, name, method)
            return method(self, *arguments, **keywords)

        first_call.__name__ = name
        return first_call

    with _replaced(dataclasses, "_create_fn", postpone):
        yield


@contextmanager
def _replaced(module: object, name: str, value: object) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)
