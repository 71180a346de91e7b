"""Shortens the start and the exit of the `epsim` command's process, which are most of the time of a small run.

Nothing here has any effect on a program that calls epsim from Python.
"""

import atexit
import dataclasses
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from epsim._util.garbage_collection import paused_garbage_collection
from epsim.cli.freed_memory import keep_freed_memory
from epsim.cli.networkx_core import import_networkx_core

_BLAS_THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS", "OMP_NUM_THREADS")


class _Process:
    is_claimed = False


def claim_process() -> None:
    """Declares that this process runs one command and then exits."""
    _Process.is_claimed = True
    keep_freed_memory()


@contextmanager
def loading_modules(*, runs_only_epsim: bool = False) -> Iterator[None]:
    """Use this around a command's imports, and before it imports any code of the user's.

    What the imports create lives until the process exits, so the garbage collector is told never to scan it. Pass
    `runs_only_epsim` if the command will run no code of the user's, which could want all of networkx.
    """
    if not _Process.is_claimed:
        yield
        return
    with paused_garbage_collection(), _single_threaded_blas(), _postponed_dataclass_methods():
        if runs_only_epsim:
            import_networkx_core()
            atexit.register(gc.freeze)  # Python's last collection would only close files that a user's code left open.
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


@contextmanager
def _postponed_dataclass_methods() -> Iterator[None]:
    """Has each method of a new dataclass, except `__init__`, compiled when it is first called. Most never are.

    Python 3.11 and 3.12 compile them one by one, which is a sixth of the time of a small run. Later versions compile
    them together, have no `_create_fn`, and are left alone.
    """
    names = vars(dataclasses)
    if not (compile_method := names.get("_create_fn")):
        yield
        return

    def postpone(name: str, *source: Any, **settings: Any) -> Callable[..., Any]:
        if name == "__init__":
            return compile_method(name, *source, **settings)
        compiled = cache(lambda: compile_method(name, *source, **settings))

        def method(*arguments: Any) -> Any:
            return compiled()(*arguments)

        method.__name__ = name
        return method

    names["_create_fn"] = postpone
    try:
        yield
    finally:
        names["_create_fn"] = compile_method
