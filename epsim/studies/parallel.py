"""Many independent runs on all cores or on a dask cluster, with a progress bar."""

import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from multiprocessing import parent_process
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from epsim._util.errors import InputError, UnavailableError

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_TOO_FEW_TO_SHARE = 8
_CONNECT_S = 10


def parallel_map(
    function: Callable[[Item], Answer], items: Sequence[Item], description: str
) -> Generator[Answer, None, None]:
    """The answers in order. Closing the iterator, or Ctrl-C, drops the rest of the work."""
    cores = _cores()
    if cores == 1 or len(items) < _TOO_FEW_TO_SHARE:
        yield from _with_progress(map(function, items), len(items), description)
        return
    with _processes(cores) as pool:
        answers = pool.map(partial(_Worker.call, function), items, chunksize=min(1 + len(items) // (50 * cores), 16))
        yield from _with_progress(answers, len(items), description)


def as_finished(
    pool: Executor, function: Callable[[Item], Answer], items: Sequence[Item], description: str
) -> Iterator[tuple[int, Answer]]:
    """Each answer as soon as it is there, with the index of its item."""
    indices = {pool.submit(_Worker.call, function, item): index for index, item in enumerate(items)}
    answers = ((indices[future], future.result()) for future in as_completed(indices))
    return _with_progress(answers, len(items), description)


@contextmanager
def workers(scheduler: str | None = None) -> Iterator[Executor]:
    """This machine's cores, or the workers of the dask.distributed scheduler at that address."""
    with _processes(_cores()) if scheduler is None else _dask(scheduler) as pool:
        yield pool


class _Worker:
    """The state of one process of a pool. Ctrl-C ends its work at once, and it lives on to be shut down quietly."""

    busy = stopped = False

    @classmethod
    def start(cls) -> None:
        signal.signal(signal.SIGINT, cls._interrupt)
        threading.Thread(target=cls._end_with_parent, daemon=True).start()

    @classmethod
    def call(cls, function: Callable[[Item], Answer], item: Item) -> Answer:
        try:
            cls.busy = True
            if cls.stopped:
                raise KeyboardInterrupt
            return function(item)
        finally:
            cls.busy = False

    @classmethod
    def _interrupt(cls, *_: object) -> None:
        cls.stopped = True
        if cls.busy:
            raise KeyboardInterrupt

    @staticmethod
    def _end_with_parent() -> None:
        """Once its parent is killed, a worker would wait for work forever."""
        if parent := parent_process():
            parent.join()
            os._exit(1)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def _processes(cores: int) -> Iterator[Executor]:
    pool = ProcessPoolExecutor(cores, initializer=_Worker.start)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _dask(scheduler: str) -> Iterator[Executor]:
    try:
        from distributed import Client
        from distributed.comm import get_address_host
    except ImportError:
        raise UnavailableError("--scheduler needs dask. In epsim's checkout, run `pip install '.[dask]'`.") from None
    try:
        # A client that is given a malformed address cannot even close.
        get_address_host(scheduler)
        client = Client(scheduler, timeout=_CONNECT_S, set_as_default=False)
    except ValueError as error:
        raise InputError(f"--scheduler {scheduler!r}: {error}. Expected an address such as tcp://host:8786") from None
    except OSError as error:
        raise UnavailableError(f"no dask scheduler answers at {scheduler!r}: {error}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_CONNECT_S)
        except TimeoutError:
            raise UnavailableError(f"the scheduler has no workers. Start some: dask worker {scheduler}") from None
        yield client.get_executor(pure=False)


def _with_progress(answers: Iterator[Answer], total: int, description: str) -> Iterator[Answer]:
    console = Console(stderr=True)
    yield from track(answers, description, total, console=console, transient=True, disable=not console.is_terminal)
