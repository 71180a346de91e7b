"""Starts one process per rank on this host, and leaves none running.

A rank reads its number from RANK, as under torchrun. It must exit when its standard input closes. That is how it is
asked to stop, and how it learns that its parent was killed.
"""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

_STOP_TIMEOUT_S = 12.0
_POLL_S = 0.01
_NUM_LAST_LINES = 24
_MAX_SIMILAR_LINES = 8
_MAX_LINE_LENGTH = 2000
_MAX_READ_BYTES = 2**22


@dataclass(frozen=True)
class RankFailure:
    """The first rank that exited with an error, or a rank that did not exit in time."""

    rank: int
    status: int | None
    """The exit status. It is negative for a signal, and None if the rank was still running at the deadline."""
    last_lines: tuple[str, ...]


def launch(
    command: Sequence[str], *, ranks: Sequence[int], env: Mapping[str, str], folder: Path, timeout_s: float
) -> RankFailure | None:
    """Runs the ranks until all succeed, one fails or `timeout_s` has passed. Their output goes to logs in `folder`."""
    logs = [log_path(folder, rank) for rank in ranks]
    processes: list[subprocess.Popen[bytes]] = []
    try:
        for rank, log in zip(ranks, logs, strict=True):
            with log.open("wb") as output:
                processes.append(
                    subprocess.Popen(
                        command,
                        stdin=subprocess.PIPE,
                        stdout=output,
                        stderr=output,
                        env={**env, "RANK": str(rank)},
                        start_new_session=True,  # Ctrl-C must not kill a rank while its kernel runs.
                    )
                )
        failed_idx = _wait_for_failure(processes, timeout_s)
        if failed_idx is None:
            return None
        return RankFailure(ranks[failed_idx], processes[failed_idx].returncode, read_last_lines(logs[failed_idx]))
    finally:
        _stop(processes)


def log_path(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.log"


def read_last_lines(log: Path, *, offset: int = 0) -> tuple[str, ...]:
    """Returns a log's last lines after `offset`. Of lines that differ only in their numbers, only the first are kept.

    Every warp that times out prints a line, and those must not crowd out the others.
    """
    with log.open("rb") as file:
        file.seek(max(offset, log.stat().st_size - _MAX_READ_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
    kept, counts = [], Counter[str]()
    for line in filter(str.strip, lines):
        counts[pattern := re.sub(r"\d+", "", line)] += 1
        if counts[pattern] <= _MAX_SIMILAR_LINES:
            kept.append(line[:_MAX_LINE_LENGTH])
    return tuple(kept[-_NUM_LAST_LINES:])


@contextlib.contextmanager
def temporary_run_folder() -> Iterator[Path]:
    """Yields a temporary folder for one run's plan, logs and reports."""
    with tempfile.TemporaryDirectory(prefix="epsim-run-") as folder:
        yield Path(folder)


@contextlib.contextmanager
def hold_gpu_lock() -> Iterator[None]:
    """Holds a lock that keeps this user's other runs off the GPUs, because they would distort each other's times."""
    with FileLock(Path(tempfile.gettempdir(), f"epsim-gpu-{os.getuid()}.lock")):
        yield


@contextlib.contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Turns SIGTERM into `SystemExit`, so that the clean-up finishes before the process exits."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def raise_system_exit(number: int, _frame: object) -> None:
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, raise_system_exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _wait_for_failure(processes: Sequence[subprocess.Popen[bytes]], timeout_s: float) -> int | None:
    """Returns the index of the first process that fails or times out, or None once all have succeeded."""
    deadline = time.monotonic() + timeout_s
    while True:
        statuses = [process.poll() for process in processes]
        if failed := [idx for idx, status in enumerate(statuses) if status]:
            return failed[0]
        if None not in statuses:
            return None
        if time.monotonic() > deadline:
            return statuses.index(None)
        time.sleep(_POLL_S)


def _stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    """Asks the processes to exit by closing their standard input, and kills those that do not."""
    try:
        for process in processes:
            assert process.stdin is not None
            process.stdin.close()
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # This also kills the processes that it started.
            process.wait()
