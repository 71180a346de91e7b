"""Keeps a rank's deadlines, publishes its reports, and ends the process, whatever its main thread is stuck in."""

import contextlib
import ctypes
import math
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from epsim.backends.gpu.launch.rank_processes import log_path, read_last_lines
from epsim.backends.gpu.nic.software_nic import SoftwareNic
from epsim.backends.gpu.rank.rank_store import RankStore
from epsim.backends.gpu.rank_messages import RankReport, report_path

WAIT_FOR_PEERS_S = 2.0
"""How long the ranks go on after one has failed, so that the others can reach their own errors."""
_POLL_S = 0.05
_EXIT_TIMEOUT_S = 6


class RankWatchdog:
    """Knows which step of which trial the rank is in, and what it has observed so far."""

    def __init__(self, folder: Path, store: RankStore, *, shares_reports: bool) -> None:
        """Under torchrun or Slurm, each rank has its own parent and folder, so the ranks share their reports."""
        self._folder, self._store, self._shares_reports = folder, store, shares_reports
        self._log = log_path(folder, store.rank)
        self._lock = threading.RLock()
        self.cancel_kernels: Callable[[], None] = lambda: None
        """Ends the waits of the kernels that can be told to stop."""
        self.start_trial(0, deadline_s=math.inf)
        threading.Thread(target=self._watch, daemon=True).start()

    def start_trial(self, trial_idx: int, *, deadline_s: float) -> None:
        with self._lock:
            self._store.start_trial(trial_idx)
            self._trial_idx, self._deadline_s, self._log_offset = trial_idx, deadline_s, self._log.stat().st_size
            self._step, self._due_s = "", math.inf
            self.observed: dict[str, Any] = {}
            """The fields of this trial's report."""
            self.nic: SoftwareNic | None = None

    @contextlib.contextmanager
    def step(self, name: str, *, extra_s: float = 0.0) -> Iterator[None]:
        """Gives the block a deadline. If the block raises, the step stays for the report."""
        outer = self._step, self._due_s
        self._step, self._due_s = name, time.monotonic() + self._deadline_s + extra_s
        yield
        self._step, self._due_s = outer

    def gather(self, value: bytes) -> list[bytes]:
        """Waits for all ranks, and returns their values."""
        # A rank that is stuck in a call must pass its deadline before those that wait for it here.
        with self.step("a barrier", extra_s=self._deadline_s):
            return list(self._store.gather("harness", value).values())

    def barrier(self) -> None:
        with self.step("a barrier", extra_s=self._deadline_s):
            self._store.barrier("harness")

    def record_failure(self, **fields: object) -> None:
        self.observed |= {"ending": "failed", "step": self._step, "failed_at_s": time.time()} | fields

    def publish(self, *, timeout_s: float = math.inf) -> None:
        """Writes this trial's report."""
        report = self._report()
        documents = {report.rank: report.model_dump_json().encode()}
        if self._shares_reports:
            with contextlib.suppress(RuntimeError):  # The store ends with the rank that serves it.
                documents |= self._store.gather("report", documents[report.rank], timeout_s=timeout_s)
        for rank, document in documents.items():
            path = report_path(self._folder, self._trial_idx, rank)
            (temporary := path.with_suffix(f".{threading.get_ident()}")).write_bytes(document)
            temporary.replace(path)

    def report_and_exit(self, ending: str) -> NoReturn:
        """`ending` applies if the rank has recorded no failure of its own."""
        self._lock.acquire()  # A second caller waits here for the exit.
        signal.alarm(_EXIT_TIMEOUT_S + math.ceil(2 * WAIT_FOR_PEERS_S))
        try:
            self.observed = {"ending": ending, "step": self._step, "failed_at_s": time.time()} | self.observed
            self.observed["is_last"] = True
            with contextlib.suppress(RuntimeError):
                self.observed["waited_for"] = self._store.missing_ranks()
                self._store.announce_failure()
            self.publish(timeout_s=2 * WAIT_FOR_PEERS_S)
            if ending != "stopped" and not self._shares_reports:
                time.sleep(WAIT_FOR_PEERS_S)  # The first exit makes the parent stop all ranks.
            # An MPS client that exits during a kernel can take the server down, so let the kernels end if they can.
            if self.nic:
                self.nic.release()
            self.cancel_kernels()
        finally:
            os._exit(1)

    def _report(self) -> RankReport:
        fields = dict(self.observed)
        if "ending" in fields:
            ctypes.CDLL(None).fflush(None)  # A kernel's printf goes through C's buffer.
            fields["output"] = read_last_lines(self._log, offset=self._log_offset)
        if nic := self.nic:
            fields["unfinished_qps"] = [qp for qp in nic.counters() if qp.completed < qp.posted]
            fields["nic_problems"] = [
                *filter(None, [nic.error()]),
                *(
                    f"{count} requests on QP {qp} to rank {peer} were overwritten before the NIC read them"
                    for (peer, qp), count in nic.overruns().items()
                ),
            ]
        return RankReport(rank=self._store.rank, **fields)

    def _watch(self) -> None:
        stop_at_s = math.inf
        while time.monotonic() < stop_at_s:
            # The parent closes standard input to stop a rank. It also closes if the parent is killed.
            if select.select([sys.stdin], [], [], _POLL_S)[0] and not os.read(sys.stdin.fileno(), 1):
                break
            if time.monotonic() > self._due_s:
                self.report_and_exit("overdue")
            with contextlib.suppress(RuntimeError):
                if stop_at_s == math.inf and self._store.has_any_rank_failed():
                    stop_at_s = time.monotonic() + WAIT_FOR_PEERS_S
        self.report_and_exit("stopped")
