"""Runs an Engram fetch with all its ranks in this one process. It needs no torch, and its kernel always exits."""

import sys
from pathlib import Path

import numpy as np

from epsim.backends.gpu.rank import kernel_abi
from epsim.backends.gpu.rank_messages import RankMessage, SoftwareNicSettings, Stall, plan_path, report_path

_TABLE_ENTRIES = 4096
_NUM_WARMUPS, _NUM_REPEATS = 1, 9


class FetchPlan(RankMessage):
    """The settings of one Engram fetch."""

    library: Path
    peers: list[list[int]]
    """The peer that each request reads from, as [rank][request]."""
    entry_bytes: int
    gets_per_doorbell: int
    """The number of gets on a QP from one doorbell to the next."""
    gets_per_block: int
    """The requests go to the GIN contexts round-robin, in blocks of this many."""
    ring_last_get: bool
    use_mcst: bool
    nic_handler: int
    nic: SoftwareNicSettings
    num_sms: int
    seed: int


class FetchReport(RankMessage):
    """What one Engram fetch observed."""

    counters: list[list[list[list[int]]]]
    """Each QP's numbers of posted, rung and completed requests, as [rank][peer][context][3]."""
    stall: Stall | None
    wrong: str | None
    """The first fetched entry that differs from the peer's table, if any does."""
    times_us: list[float]


def window_bytes(num_requests: int, entry_bytes: int) -> int:
    """Returns the size of a rank's window, which holds its table and then the entries that it fetches."""
    return (_TABLE_ENTRIES + num_requests) * entry_bytes


def run_fetch(plan: FetchPlan) -> FetchReport:
    """Fetches random entries of random tables, and checks every byte."""
    rng, peers = np.random.default_rng(plan.seed), np.array(plan.peers, np.int32)
    num_ranks, num_requests = peers.shape
    entries = rng.integers(_TABLE_ENTRIES, size=peers.shape, dtype=np.int32)
    windows = rng.integers(256, size=(num_ranks, _TABLE_ENTRIES + num_requests, plan.entry_bytes), dtype=np.uint8)
    expected = windows[peers, entries]
    windows[:, _TABLE_ENTRIES:] = ~expected  # No byte is right unless it was fetched.
    counters = np.zeros((num_ranks, num_ranks, plan.nic.qps_per_peer, 3), np.int64)
    times_ns = np.zeros(_NUM_WARMUPS + _NUM_REPEATS, np.uint64)
    stall = np.zeros(kernel_abi.NUM_STALL_WORDS, np.int32)

    args = kernel_abi.EngramFetch(
        *(array.ctypes.data for array in (windows, peers, entries, counters, times_ns, stall)),
        window_bytes=window_bytes(num_requests, plan.entry_bytes),
        table_bytes=window_bytes(0, plan.entry_bytes),
        num_ranks=num_ranks,
        num_contexts=plan.nic.qps_per_peer,
        num_requests=num_requests,
        entry_bytes=plan.entry_bytes,
        gets_per_doorbell=plan.gets_per_doorbell,
        gets_per_block=plan.gets_per_block,
        ring_last_get=plan.ring_last_get,
        use_mcst=plan.use_mcst,
        nic_handler=plan.nic_handler,
        num_runs=len(times_ns),
        num_sms=plan.num_sms,
        num_nic_sms=plan.nic.num_sms,
        latency_ns=round(plan.nic.latency_us * 1e3),
        ns_per_byte=1 / plan.nic.gbytes_s,
    )
    kernel_abi.KernelLibrary(plan.library).launch("engram_fetch", args)

    mismatches = np.argwhere((windows[:, _TABLE_ENTRIES:] != expected).any(axis=2))
    error = None
    if len(mismatches):
        rank, request = mismatches[0]
        error = f"Rank {rank}, fetch: request {request} is wrong, the first of {len(mismatches)}."
    return FetchReport(
        counters=counters.tolist(),
        stall=kernel_abi.read_stall(stall.tolist()),
        wrong=error,
        times_us=(times_ns[_NUM_WARMUPS:] / 1e3).tolist(),
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    report = run_fetch(FetchPlan.model_validate_json(plan_path(folder).read_text()))
    report_path(folder, 0, 0).write_text(report.model_dump_json())
