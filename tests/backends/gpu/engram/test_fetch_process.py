"""Tests the watchdog and the check of the fetched bytes, with a fake GPU in place of the kernels and the NICs."""

import ctypes
import re
from types import SimpleNamespace

import numpy as np
import pytest

from epsim._util import shipped_paths
from epsim.backends.gpu.engram import fetch_kernels, fetch_process
from epsim.backends.gpu.engram.plan_and_report import FetchPlan
from epsim.backends.gpu.nic.settings_and_counters import QpCounters, SoftwareNicSettings

# Four ranks form two rails, and each rank reads two entries through the other rank of its rail.
PLAN = FetchPlan(
    kernel_library="kernels.so",
    nic_library="nic.so",
    nic=SoftwareNicSettings(gbytes_s=50, latency_us=1),
    peers=[[2, 2], [3, 3], [0, 0], [1, 1]],
    ranks_per_peer=2,
    num_contexts=1,
    qp_depth=1024,
    entry_bytes=16,
    gets_per_doorbell=768,
    gets_per_block=32,
    ring_last_get=False,
    use_mcst=True,
    nic_handler=2,
    cpu_proxy=False,
    seed=0,
)


class FakeNic:
    def __init__(self, gpu):
        self.gpu, self.is_closed, self.posted, self.rung = gpu, False, [0, 0], [0, 0]
        gpu.nics.append(self)

    def create_gdaki_queues(self, regions, *_, **__):
        self.regions = regions

    def drain(self, _):
        if self.gpu.slow_drains and self.gpu.running:
            self.gpu.slow_drains -= 1
            self.rung[0] = self.posted[0] = self.posted[0] + 1
        return self.gpu.drains

    def error(self):
        return self.gpu.nic_error

    def counters(self):
        counts = enumerate(zip(self.posted, self.rung, strict=True))
        return [
            QpCounters(peer=peer, qp=0, posted=posted, rung=rung, completed=rung) for peer, (posted, rung) in counts
        ]

    def release(self):
        if self.gpu.ends_when_released:
            self.rung = list(self.posted)

    def close(self):
        assert not self.gpu.is_running()
        self.is_closed = True


class FakeGpu:
    """A fetch kernel posts and copies at once. A wait kernel runs until all that its rank posted has been rung."""

    def __init__(self):
        self.nics, self.windows, self.running, self.num_fetches = [], {}, None, 0
        self.unrung_fetch = self.lost_fetch = self.nic_error = None
        self.ends_when_released, self.drains, self.slow_drains = True, True, 0

    def create(self, plan, indices):
        self.indices, self.table_entries = indices, plan.table_entries
        self.addresses = [SimpleNamespace(window=rank, posted=0, posted_stride_bytes=0) for rank in range(len(indices))]
        return self

    def connect(self, *_):
        pass

    def abort(self):
        pass

    def write_window(self, rank, contents):
        self.windows[rank] = contents.copy()

    def read_window(self, rank, contents):
        contents[:] = self.windows[rank]

    def launch(self, kernel, rank):
        assert not self.is_running()
        nic = self.nics[rank]
        self.running = nic if kernel == "wait" else None
        if kernel == "wait":
            return
        for request, (peer, row) in enumerate(zip(*np.divmod(self.indices[rank], self.table_entries), strict=True)):
            nic.posted[peer] += 1
            nic.rung[peer] += self.num_fetches != self.unrung_fetch
            if (self.num_fetches, request) != (self.lost_fetch, 1):
                self.windows[rank][self.table_entries + request] = self.windows[nic.regions[peer]][row]
        self.num_fetches += 1

    def is_running(self):
        return bool(self.running and (self.slow_drains or self.running.posted != self.running.rung))


@pytest.fixture
def gpu(monkeypatch):
    gpu = FakeGpu()
    monkeypatch.setattr(fetch_process, "FetchKernels", gpu.create)
    monkeypatch.setattr(fetch_process, "SoftwareNic", lambda *_: FakeNic(gpu))
    monkeypatch.setattr(fetch_process, "_IDLE_S", 0.0)
    monkeypatch.setattr(fetch_process, "_RELEASE_TIMEOUT_S", 0.0)
    return gpu


def test_a_fetch_reports_its_last_runs_counts_by_the_peers_rank(gpu):
    report = fetch_process.run_fetch(PLAN)
    assert (report.stuck, report.wrong, len(report.times_us)) == (None, None, 3)
    assert report.counters[1] == [[[0, 0, 0]], [[0, 0, 0]], [[0, 0, 0]], [[2, 2, 2]]]
    assert all(nic.is_closed for nic in gpu.nics)


def test_a_hang_is_counted_before_it_is_released(gpu):
    gpu.unrung_fetch = 6  # This is rank 2, in the second run.
    report = fetch_process.run_fetch(PLAN)
    assert (report.stuck.rank, report.stuck.kernel) == (2, "wait")
    assert (report.counters[2][0], report.counters[3][1]) == ([[2, 0, 0]], [[2, 2, 2]])
    assert all(nic.is_closed for nic in gpu.nics)


def test_a_kernel_is_not_stuck_while_counters_move(gpu):
    gpu.slow_drains = 40
    assert fetch_process.run_fetch(PLAN).stuck is None
    assert gpu.slow_drains == 0


def test_a_kernel_that_cannot_be_ended_is_an_error(gpu):
    gpu.unrung_fetch, gpu.ends_when_released = 0, False
    with pytest.raises(RuntimeError, match="did not end"):
        fetch_process.run_fetch(PLAN)


def test_an_entry_that_only_an_earlier_run_fetched_is_wrong(gpu):
    gpu.lost_fetch = 7
    assert fetch_process.run_fetch(PLAN).wrong == "Rank 3, fetch: request 1 is wrong, the first of 1."


def test_a_failed_nic_is_an_error_and_no_hang(gpu):
    gpu.nic_error = "an address is outside its region"
    with pytest.raises(RuntimeError, match="NIC of rank 0 failed: an address"):
        fetch_process.run_fetch(PLAN)


def test_a_stalled_nic_is_an_error_and_no_hang(gpu):
    gpu.drains = False
    with pytest.raises(RuntimeError, match="NIC of rank 0 did not catch up"):
        fetch_process.run_fetch(PLAN)


@pytest.mark.parametrize("structure", [fetch_kernels.EngramFetch, fetch_kernels.RankAddresses])
def test_a_structure_has_the_fields_of_its_struct_in_order(structure):
    source = re.sub(r"//.*", "", "".join(path.read_text() for path in (shipped_paths.KERNELS / "engram").iterdir()))
    members = re.search(rf"struct {structure.__name__} \{{(.*?)(__host__|\}};)", source, re.DOTALL)[1]
    assert [name for name, _ in structure._fields_] == re.findall(r"(\w+)[,;]", members)


def test_the_kernels_get_the_plans_values(monkeypatch):
    created = []

    def call(_name, args, *_):
        created.append((args._obj, ctypes.cast(args._obj.indices, ctypes.POINTER(ctypes.c_int))[:8]))

    monkeypatch.setattr(fetch_kernels, "KernelLibrary", lambda _: SimpleNamespace(call=call))
    fetch_kernels.FetchKernels(PLAN, np.arange(8).reshape(4, 2))
    [(args, indices)] = created
    assert indices == list(range(8))
    assert [getattr(args, name) for name, _ in args._fields_[1:]] == [4, 2, 1, 2, 1024, 16, 1, 2, 768, 32, 0]
