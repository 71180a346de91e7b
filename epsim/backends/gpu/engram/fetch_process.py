"""Runs an Engram fetch with all its ranks in this one process, checks every byte, and ends a hang. It needs no torch.

A rank's kernels wait only for its own NIC, so the kernels run one at a time: every rank's fetch, and then every rank's
wait. Each therefore has the whole GPU. While one runs, this thread makes no CUDA call that could hold up the NICs.
"""

import os
import sys
import time
import traceback
from pathlib import Path
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from epsim._util.arrays import Ints
from epsim.backends.gpu.engram.fetch_kernels import FetchKernels, KernelName
from epsim.backends.gpu.engram.plan_and_report import FetchPlan, FetchReport, StuckKernel
from epsim.backends.gpu.nic.software_nic import SoftwareNic
from epsim.backends.gpu.rank_messages import plan_path, report_path

_NUM_WARMUPS, _NUM_REPEATS = 1, 3
_QUERY_INTERVAL_S = 1e-4
_IDLE_S = 0.5
"""A kernel is stuck if it runs for this long while no counter of any QP moves."""
_DRAIN_TIMEOUT_S, _RELEASE_TIMEOUT_S = 20.0, 5.0


class FetchRanks:
    """All ranks of a fetch, each with its window and its software NIC."""

    def __init__(self, plan: FetchPlan, indices: Ints, window_bytes: int) -> None:
        self._plan, self._num_ranks = plan, len(indices)
        self.kernels = FetchKernels(plan, indices)
        self._nics = [SoftwareNic(plan.nic_library, plan.nic) for _ in indices]
        stride = plan.ranks_per_peer
        for rank, (nic, addresses) in enumerate(zip(self._nics, self.kernels.addresses, strict=True)):
            queues = nic.create_gdaki_queues(
                [peer.window for peer in self.kernels.addresses[rank % stride :: stride]],
                window_bytes,
                qps_per_peer=plan.num_contexts,
                qp_depth=plan.qp_depth,
                cpu_proxy=plan.cpu_proxy,
                posted_address=addresses.posted,
                posted_stride_bytes=addresses.posted_stride_bytes,
            )
            self.kernels.connect(rank, queues)

    def run_kernels(self) -> StuckKernel | None:
        """Runs one fetch. If a kernel is stuck, returns it, and leaves it running."""
        for kernel in get_args(KernelName):
            for rank in range(self._num_ranks):
                self.kernels.launch(kernel, rank)
                if not self._ends_while_counters_move():
                    return StuckKernel(rank=rank, kernel=kernel, idle_s=_IDLE_S)
        return None

    def counters(self) -> Ints:
        """Returns the counters as in `FetchReport`, once the NICs have executed all that has been rung.

        Raises `RuntimeError` if a NIC has failed or stalled, because its counters could then look like a hang.
        """
        counters = np.zeros((self._num_ranks, self._num_ranks, self._plan.num_contexts, 3), np.int64)
        stride = self._plan.ranks_per_peer
        for rank, nic in enumerate(self._nics):
            is_drained = nic.drain(_DRAIN_TIMEOUT_S)
            if error := nic.error():
                raise RuntimeError(f"The software NIC of rank {rank} failed: {error}")
            if not is_drained:
                raise RuntimeError(f"The software NIC of rank {rank} did not catch up within {_DRAIN_TIMEOUT_S:g} s.")
            for qp in nic.counters():
                counters[rank, qp.peer * stride + rank % stride, qp.qp] = qp.posted, qp.rung, qp.completed
        return counters

    def close(self) -> None:
        """Ends a running kernel, and stops the NICs. Raises `RuntimeError` if the kernel does not end."""
        if self.kernels.is_running():
            # NCCL's wait for a free slot ends only when the NIC completes the requests that fill the queue.
            for nic in self._nics:
                nic.release()
            self.kernels.abort()
            if not self._ends_within(_RELEASE_TIMEOUT_S):
                raise RuntimeError("A stuck kernel did not end when its requests were released and NCCL was aborted.")
        for nic in self._nics:
            nic.close()

    def _ends_while_counters_move(self) -> bool:
        before = None
        while not self._ends_within(_IDLE_S):
            counters = self.counters()
            if before is not None and (counters == before).all():
                return not self.kernels.is_running()
            before = counters
        return True

    def _ends_within(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while self.kernels.is_running():
            if time.monotonic() > deadline:
                return False
            time.sleep(_QUERY_INTERVAL_S)
        return True


def run_fetch(plan: FetchPlan) -> FetchReport:
    """Fetches random entries of random tables several times, and checks every byte each time."""
    rng, peers, table_entries = np.random.default_rng(plan.seed), np.array(plan.peers), plan.table_entries
    rows = rng.integers(table_entries, size=peers.shape)
    windows = rng.integers(256, size=(len(peers), table_entries + peers.shape[1], plan.entry_bytes), dtype=np.uint8)
    expected = windows[peers, rows]
    ranks = FetchRanks(plan, peers // plan.ranks_per_peer * table_entries + rows, windows[0].nbytes)
    try:
        times_us, totals = [], ranks.counters()
        for _ in range(_NUM_WARMUPS + _NUM_REPEATS):
            windows[:, table_entries:] = ~expected  # No byte is right unless it was fetched.
            for rank, window in enumerate(windows):
                ranks.kernels.write_window(rank, window)
            start_s = time.perf_counter()
            if stuck := ranks.run_kernels():
                return FetchReport(counters=(ranks.counters() - totals).tolist(), stuck=stuck)
            times_us.append((time.perf_counter() - start_s) * 1e6)
            # Reading the counters waits for the NICs, which would hide a wait kernel that had ended too early.
            for rank, window in enumerate(windows):
                ranks.kernels.read_window(rank, window)
            before, totals = totals, ranks.counters()
            if wrong := _describe_wrong_entries(windows[:, table_entries:], expected):
                break
        return FetchReport(counters=(totals - before).tolist(), wrong=wrong, times_us=times_us[_NUM_WARMUPS:])
    finally:
        ranks.close()


def _describe_wrong_entries(fetched: NDArray[np.uint8], expected: NDArray[np.uint8]) -> str | None:
    if not len(mismatches := np.argwhere((fetched != expected).any(axis=2))):
        return None
    rank, request = mismatches[0]
    return f"Rank {rank}, fetch: request {request} is wrong, the first of {len(mismatches)}."


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    try:
        report = run_fetch(FetchPlan.model_validate_json(plan_path(folder).read_text()))
    except RuntimeError:
        traceback.print_exc()
        # An ordinary exit frees the NICs' queues, which waits for any running kernel. This exit ends the kernel.
        os._exit(1)
    report_path(folder, 0, 0).write_text(report.model_dump_json())
