"""Runs rank 0 of 2 on the CPU, with kernels that do nothing, so that its Python code is tested without a GPU."""

import contextlib
import ctypes
import re
from collections import defaultdict
from unittest.mock import create_autospec

import pytest

from epsim._util import shipped_paths
from epsim.backends.gpu.nic.settings_and_counters import NicFaults, SoftwareNicSettings
from epsim.backends.gpu.rank_messages import (
    Microbenchmark,
    MicrobenchmarkSet,
    OwnKernelSettings,
    QpCheck,
    RankFault,
    RankReport,
    Rings,
    RunPlan,
    Trial,
    TrialShape,
)
from epsim.libraries.gpu_backend_settings import Startup

torch = pytest.importorskip("torch")

from epsim.backends.gpu.rank import kernel_abi, main_loop, rank_store, run_trial, torch_reference  # noqa: E402
from epsim.backends.gpu.rank.own_kernels import ibgda_checks  # noqa: E402
from epsim.backends.gpu.rank.rank_state import RankState  # noqa: E402
from tests.backends.gpu.rank.cpu_rank import CpuStream  # noqa: E402

SOURCE = "".join(path.read_text() for path in shipped_paths.KERNELS.rglob("*.cu"))
EXPORTED = {
    *re.findall(r"EPSIM_API epsim_(\w+)\(", SOURCE),
    *(f"bench_{name}" for name in re.findall(r"^EPSIM_BENCH\((\w+)\)", SOURCE, re.MULTILINE)),
}
SIZES = {"ep": 2, "max_tokens": 2, "hidden": 128, "experts": 4, "topk": 1, "use_fp8": True}
RINGS = Rings(num_channels=2, chunk_tokens=1, num_stages=2)
ACROSS_NODES = {"p2p_groups": [0, 1], "nic": SoftwareNicSettings(gbytes_s=50, latency_us=3)}


class FakeStore(defaultdict):
    """A store in which the other rank has always arrived."""

    set, get = dict.__setitem__, dict.__getitem__

    def check(self, keys):
        return True


class FakeWatchdog:
    """Keeps no deadlines, and raises `SystemExit` in place of ending the process."""

    def step(self, name):
        return contextlib.nullcontext()

    def barrier(self):
        pass

    def gather(self, value):
        return [value]

    def record_failure(self, **fields):
        self.observed |= fields

    def report_and_exit(self, ending):
        self.observed["ending"] = ending
        raise SystemExit


@pytest.fixture
def launches(monkeypatch):
    """Replaces the kernels with ones that do nothing, and returns the arguments of each kernel's launches."""
    launches = defaultdict(list)

    def try_call(_library, name, *args):
        assert name in EXPORTED
        if name == "allocate":
            args[1][:] = [2**32, 2**33]
        elif name in ("ipc_allocate", "ipc_open"):
            args[2 if name == "ipc_allocate" else 1]._obj.value = 2**32
        elif args and isinstance(struct := getattr(args[0], "_obj", None), ctypes.Structure):
            launches[name].append(type(struct).from_buffer_copy(struct))

    monkeypatch.setattr(kernel_abi.KernelLibrary, "__init__", lambda *_: None)
    monkeypatch.setattr(kernel_abi.KernelLibrary, "try_call", try_call)
    monkeypatch.setattr(torch, "empty", torch.zeros)
    return launches


@pytest.fixture
def nic(monkeypatch):
    nic = create_autospec(run_trial.SoftwareNic, instance=True)
    nic.create_queues.return_value = dict(kernel_abi.RankContext._fields_)["nic"]()
    nic.take_requests.return_value = []
    monkeypatch.setattr(run_trial, "SoftwareNic", lambda *_: nic)
    monkeypatch.setattr(run_trial, "payload_bytes_by_peer", lambda *_: [0, 0])
    return nic


@pytest.fixture
def run(monkeypatch, tmp_path, launches, nic):
    """Returns a function that runs trials until one ends the rank, and returns their reports."""
    monkeypatch.setattr(rank_store, "connect", lambda *_: FakeStore(bytes))
    monkeypatch.setattr(CpuStream, "hold", lambda *_: None)

    def run(*trials, nvshmem="3.4.5"):
        sizes = {"gpu_by_rank": [0, 0], "ranks_per_gpu": 2, "max_sms": 66}
        plan = RunPlan(library="a.so", nic_library="b.so", startup=Startup(nvshmem=nvshmem), trials=trials, **sizes)
        store, watchdog = rank_store.RankStore(FakeStore(bytes), rank=0, num_ranks=2), FakeWatchdog()
        state, observed = RankState(plan, tmp_path, store, watchdog, CpuStream()), []
        with contextlib.suppress(SystemExit):
            for each in trials:
                watchdog.observed = {}
                try:
                    main_loop._run_or_exit(state, each)
                finally:
                    observed.append(RankReport(rank=0, **watchdog.observed))
        return observed

    return run


@pytest.fixture
def unchecked_dispatch(monkeypatch):
    monkeypatch.setattr(torch_reference, "dispatch_error", lambda *_: None)


@pytest.fixture
def unchecked(monkeypatch, unchecked_dispatch):
    monkeypatch.setattr(torch_reference, "combine_error", lambda *_: None)


def trial(mode="low_latency", *, own=(), cached_handle=False, **settings):
    shape = TrialShape(mode=mode, cached_handle=cached_handle, **SIZES)
    own = OwnKernelSettings(rings=RINGS if mode == "normal" else None, **dict(own))
    return Trial(shape=shape, own=own, topk_idx=[[[0], [3]], [[1]]], num_repeats=2, calls_per_repeat=1, **settings)


@pytest.mark.parametrize(("nvshmem", "transport"), [("3.4.5", "NVSHMEM 3.4.5"), (None, "CUDA IPC")])
def test_a_dispatch_that_writes_nothing_fails_in_both_modes_and_is_not_combined(run, launches, nvshmem, transport):
    reports = run(trial(), trial("normal"), nvshmem=nvshmem)
    assert [(report.ending, list(report.wrong), report.times, report.notes) for report in reports] == [
        ("finished", ["dispatch"], {}, [f"epsim's own kernels over {transport}, on {num_sms} SMs per rank"])
        for num_sms in (66, 4)
    ]
    assert list(launches) == ["low_latency_dispatch", "normal_layout", "normal_dispatch"]


@pytest.mark.usefixtures("unchecked_dispatch")
def test_a_combine_that_writes_nothing_fails_in_both_modes(run):
    assert [(list(report.wrong), report.times) for report in run(trial(), trial("normal"))] == [(["combine"], {})] * 2


# There are two rounds on one `Tokens`, an untimed and a timed call in each of two repeats, and one more round.
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(("cached_handle", "num_layouts"), [(False, 2 + 4 + 1), (True, 3)])
def test_right_outputs_are_timed_and_each_layout_has_its_own_epoch(run, launches, cached_handle, num_layouts):
    reports = run(trial(), trial("normal", cached_handle=cached_handle))
    assert [len(report.times["combine"].call_us) for report in reports] == [2, 2]
    assert [args.epoch for args in launches["normal_layout"]] == list(range(1, num_layouts + 1))
    assert len(launches["normal_dispatch"]) == 7


@pytest.mark.usefixtures("unchecked")
def test_a_dropped_doorbell_reaches_only_its_own_call(run, launches, nic):
    dropped, seen = NicFaults(drop_signal_doorbell=True), []
    nic.set_faults.side_effect = lambda faults: seen.append((faults, len(launches["low_latency_combine"])))
    faulty = trial(faults={0: {"combine": RankFault(nic=dropped)}}, check_again=False, **ACROSS_NODES)
    run(faulty.model_copy(update={"num_repeats": 0}))
    # The first two rounds have no faults.
    assert [faults for faults, _ in seen] == [NicFaults()] * 5 + [dropped]
    assert (seen[-1][1], len(launches["low_latency_combine"])) == (2, 3)


def test_a_failed_qp_check_aborts_before_any_dispatch(run, launches):
    [report] = run(trial(own={"qp_check": QpCheck()}, **ACROSS_NODES), trial("normal"))
    assert (report.ending, report.abort.step, list(launches)) == ("failed", "qp-check", ["read_ibgda_state"])


@pytest.mark.parametrize("num_qps", [0, 0xFFFFFFFF])
def test_a_fallback_from_ibgda_to_the_cpu_proxy_aborts(run, launches, monkeypatch, num_qps):
    monkeypatch.setattr(ibgda_checks, "_read_state", lambda _: (num_qps, 0))
    [report] = run(trial("normal", own={"needs_ibgda": True}, p2p_groups=[0, 1]))
    assert (report.abort.step, list(launches)) == ("no-ibgda", [])
    assert f"IBGDA did not start (num_rc_per_pe is {num_qps:#x})" in report.abort.message


@pytest.mark.parametrize(("use_async_postsend", "ringer"), [(0, "GPU"), (1, "CPU")])
def test_the_note_says_who_rings_ibgdas_doorbell(run, monkeypatch, use_async_postsend, ringer):
    monkeypatch.setattr(ibgda_checks, "_read_state", lambda _: (20, use_async_postsend))
    [report] = run(trial("normal", own={"needs_ibgda": True}, p2p_groups=[0, 1]))
    assert f"IBGDA reaches other hosts, and the {ringer} rings the doorbell" in report.notes[0]


def test_microbenchmarks_continue_each_others_signal_rounds(run, launches):
    points = {"signal": Microbenchmark(kind="ping_pong", count=100), "copy": Microbenchmark(kind="copy", num_sms=4)}
    [report] = run(MicrobenchmarkSet(ep=2, points=points, num_warmups=0, num_repeats=2))
    assert (report.ending, list(report.times)) == ("finished", ["signal", "copy"])
    assert [args.first_round for args in launches["bench_ping_pong"]] == [1, 101]
    assert [args.ctx.num_sms for args in launches["bench_copy"]] == [4, 4]
