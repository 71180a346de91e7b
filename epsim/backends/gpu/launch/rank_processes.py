"""Starts one process a rank on this host, and leaves none behind.

A rank finds its place in RANK, as under torchrun. It must end when its standard input closes.
That is how it is asked to stop, and how it learns that the launcher was killed.
"""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

_STOP_TIMEOUT_S = 8.0
_POLL_S = 0.01
_LINES_KEPT = 16


@dataclass(frozen=True)
class Failure:
    """The first rank to end badly, or one that did not end."""

    rank: int
    status: int | None
    """Negative for a signal; None if it was still running at the deadline."""
    last_lines: tuple[str, ...]


def launch(
    command: Sequence[str], *, ranks: Sequence[int], env: Mapping[str, str], folder: Path, timeout_s: float
) -> Failure | None:
    """Runs the ranks until all succeed, one fails or time is up. Their output goes to logs in `folder`."""
    logs = [folder / f"rank{rank}.log" for rank in ranks]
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
                        start_new_session=True,  # Ctrl-C must not kill a rank in mid-kernel.
                    )
                )
        culprit = _watch(processes, timeout_s)
        if culprit is None:
            return None
        lines = list(filter(str.strip, logs[culprit].read_text(errors="replace").splitlines()))
        return Failure(ranks[culprit], processes[culprit].returncode, tuple(lines[-_LINES_KEPT:]))
    finally:
        _stop(processes)


@contextlib.contextmanager
def run_folder() -> Iterator[Path]:
    """Where one run's plan, logs and reports are, until it ends."""
    with tempfile.TemporaryDirectory(prefix="epsim-run-") as folder:
        yield Path(folder)


@contextlib.contextmanager
def exclusive_turn() -> Iterator[None]:
    """Waits until none of this user's other runs is on the GPUs. They would spoil each other's times."""
    with FileLock(Path(tempfile.gettempdir(), f"epsim-gpu-{os.getuid()}.lock")):
        yield


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Turns SIGTERM into `SystemExit`, so that clean-up ends before the caller does."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def unwind(number: int, _frame: object) -> None:
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _watch(ranks: Sequence[subprocess.Popen[bytes]], timeout_s: float) -> int | None:
    deadline = time.monotonic() + timeout_s
    while True:
        statuses = [rank.poll() for rank in ranks]
        if failed := [rank for rank, status in enumerate(statuses) if status]:
            return failed[0]
        if None not in statuses:
            return None
        if time.monotonic() > deadline:
            return statuses.index(None)
        time.sleep(_POLL_S)


def _stop(ranks: Sequence[subprocess.Popen[bytes]]) -> None:
    try:
        for rank in ranks:
            assert rank.stdin is not None
            rank.stdin.close()
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while any(rank.poll() is None for rank in ranks) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
    finally:
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(rank.pid, signal.SIGKILL)  # With anything that it started.
            rank.wait()
