"""Starts one process per rank on this host, and leaves none running.

A rank reads its number from RANK, as under torchrun. Its standard input closes when it is asked to stop, and also if
its parent is killed. In both cases it has some seconds to end its kernels and exit, and is then killed.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

_SUPERVISOR = Path(__file__).with_name("rank_supervisor.py")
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
    with _supervisor() as supervise:
        try:
            for rank, log in zip(ranks, logs, strict=True):
                with log.open("wb") as output:
                    process = subprocess.Popen(
                        command,
                        stdin=subprocess.PIPE,
                        stdout=output,
                        stderr=output,
                        env={**env, "RANK": str(rank)},
                        start_new_session=True,  # Ctrl-C must not kill a rank while its kernel runs.
                    )
                    processes.append(process)
                    supervise(process.pid)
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
def clean_up_on_sigterm() -> Iterator[None]:
    """Lets SIGTERM end the process only after the block has been left, and so has cleaned up."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    is_terminated = False

    def leave_block(number: int, _frame: object) -> None:
        nonlocal is_terminated
        if not is_terminated:  # `timeout` sends the signal twice, and the second must not interrupt the clean-up.
            is_terminated = True
            raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, leave_block)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if is_terminated:
            signal.raise_signal(signal.SIGTERM)  # pytest would catch the `SystemExit`, and start its next test.


@contextlib.contextmanager
def _supervisor() -> Iterator[Callable[[int], object]]:
    """Yields a function that takes a process group, which is killed if this process is killed inside the block."""
    with subprocess.Popen(
        [sys.executable, "-I", "-S", _SUPERVISOR, str(_STOP_TIMEOUT_S)],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as supervisor:
        stdin = supervisor.stdin
        assert stdin is not None
        try:
            yield lambda group: stdin.write(b"%d\n" % group)
        finally:
            supervisor.kill()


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
