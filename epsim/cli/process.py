"""Shortens the start and the exit of the `epsim` command's process, which are most of the time of a small run.

Nothing here has any effect on a program that calls epsim from Python.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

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
    with paused_garbage_collection(), _single_threaded_blas():
        if runs_only_epsim:
            import_networkx_core()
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
