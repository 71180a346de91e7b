"""Many independent runs on all cores, with a progress bar."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_TOO_FEW_TO_SHARE = 8


def parallel_map(function: Callable[[Item], Answer], items: Sequence[Item], description: str) -> Iterator[Answer]:
    """The answers in order. Closing the iterator, or Ctrl-C, drops the work that has not begun."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if cores == 1 or len(items) < _TOO_FEW_TO_SHARE:
        yield from _with_progress(map(function, items), len(items), description)
        return
    pool = ProcessPoolExecutor(cores, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN))
    try:
        answers = pool.map(function, items, chunksize=min(1 + len(items) // (50 * cores), 16))
        yield from _with_progress(answers, len(items), description)
    finally:
        pool.shutdown(cancel_futures=True)


def _with_progress(answers: Iterator[Answer], total: int, description: str) -> Iterator[Answer]:
    console = Console(stderr=True)
    yield from track(answers, description, total, console=console, transient=True, disable=not console.is_terminal)
