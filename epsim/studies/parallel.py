"""Runs independent calls of a function on all cores or on a dask cluster, with a progress bar."""

import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from multiprocessing import parent_process
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from epsim._util.errors import InputError, UnavailableError

Item = TypeVar("Item")
Output = TypeVar("Output")

WORKER_KILLED = "a worker process was killed, perhaps because the machine ran out of memory"

_MIN_ITEMS_FOR_POOL = 8
_DASK_TIMEOUT_S = 10


def parallel_map(
    function: Callable[[Item], Output], items: Sequence[Item], description: str
) -> Generator[Output, None, None]:
    """Yields `function(item)` for each item, in order. `description` labels the progress bar.

    A few items are run in this process. Ctrl-C, or closing the generator, cancels the remaining work. An exception
    from `function` is raised as it is, and a killed worker raises `UnavailableError`.
    """
    num_cores = _num_cores()
    if num_cores == 1 or len(items) < _MIN_ITEMS_FOR_POOL:
        yield from _show_progress(map(function, items), len(items), description)
        return
    chunk_size = min(1 + len(items) // (50 * num_cores), 16)
    with _local_executor() as executor:
        try:
            outputs = executor.map(partial(_Worker.call, function), items, chunksize=chunk_size)
            yield from _show_progress(outputs, len(items), description)
        except BrokenExecutor:
            raise UnavailableError(WORKER_KILLED) from None


def map_unordered(
    executor: Executor, function: Callable[[Item], Output], items: Sequence[Item], description: str
) -> Iterator[tuple[int, Output]]:
    """Yields the index of each item with `function(item)`, as soon as that call has finished."""
    indices = {executor.submit(_Worker.call, function, item): index for index, item in enumerate(items)}
    outputs = ((indices[future], future.result()) for future in as_completed(indices))
    return _show_progress(outputs, len(items), description)


def open_executor(scheduler: str | None = None) -> AbstractContextManager[Executor]:
    """Opens an executor on this machine's cores, or on the workers of the dask scheduler at the given address."""
    return _local_executor() if scheduler is None else _dask_executor(scheduler)


class _Worker:
    """The state of one worker process.

    Ctrl-C interrupts the running call and cancels the queued ones. The process stays alive, so that the executor can
    shut it down without a traceback.
    """

    is_busy = is_interrupted = False

    @classmethod
    def start(cls) -> None:
        signal.signal(signal.SIGINT, cls._interrupt)
        threading.Thread(target=cls._exit_with_parent, daemon=True).start()

    @classmethod
    def call(cls, function: Callable[[Item], Output], item: Item) -> Output:
        try:
            cls.is_busy = True
            if cls.is_interrupted:
                raise KeyboardInterrupt
            return function(item)
        finally:
            cls.is_busy = False

    @classmethod
    def _interrupt(cls, *_: object) -> None:
        cls.is_interrupted = True
        if cls.is_busy:
            raise KeyboardInterrupt

    @staticmethod
    def _exit_with_parent() -> None:
        # A worker whose parent was killed would otherwise wait for work forever.
        if parent := parent_process():
            parent.join()
            os._exit(1)


def _num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def _local_executor() -> Iterator[Executor]:
    # joblib.Parallel is not used, because its workers each import epsim again, which doubles the time of a small
    # study. Its backend that forks cannot yield results as they finish.
    executor = ProcessPoolExecutor(_num_cores(), initializer=_Worker.start)
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)


@contextmanager
def _dask_executor(scheduler: str) -> Iterator[Executor]:
    try:
        from distributed import Client
        from distributed.comm import get_address_host
    except ImportError:
        raise UnavailableError("--scheduler needs dask. In epsim's checkout, run `pip install '.[dask]'`.") from None
    try:
        # The address is checked first, because a client with a malformed address cannot be closed.
        get_address_host(scheduler)
        client = Client(scheduler, timeout=_DASK_TIMEOUT_S, set_as_default=False)
    except ValueError as error:
        raise InputError(f"--scheduler {scheduler!r}: {error}. Expected an address such as tcp://host:8786") from None
    except OSError as error:
        raise UnavailableError(f"no dask scheduler answers at {scheduler!r}: {error}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_DASK_TIMEOUT_S)
        except TimeoutError:
            raise UnavailableError(f"the scheduler has no workers. Start one with `dask worker {scheduler}`.") from None
        yield client.get_executor(pure=False)


def _show_progress(outputs: Iterator[Output], total: int, description: str) -> Iterator[Output]:
    console = Console(stderr=True)
    yield from track(outputs, description, total, console=console, transient=True, disable=not console.is_terminal)
