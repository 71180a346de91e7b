"""Runs rank 0 of 2 on the CPU, with kernels that do nothing, so that its Python code is tested without a GPU."""

import ctypes
import re
from collections import defaultdict
from types import SimpleNamespace

import pytest

from epsim._util import shipped_paths
from epsim.backends.gpu.buffer_layout_and_limits import LowLatencyLayout, NormalLayout
from epsim.backends.gpu.rank_messages import (
    Microbenchmark,
    MicrobenchmarkSet,
    QpCheck,
    RankFault,
    RunPlan,
    SoftwareNicSettings,
    Trial,
)
from epsim.libraries.gpu_backend_settings import Startup

torch = pytest.importorskip("torch")

from epsim.backends.gpu.rank import kernel_abi, main_loop, process_group  # noqa: E402

SOURCE = "".join(path.read_text() for path in shipped_paths.KERNELS.rglob("*.cu"))
EXPORTED = {
    *re.findall(r"EPSIM_API epsim_(\w+)\(", SOURCE),
    *(f"bench_{name}" for name in re.findall(r"^EPSIM_BENCH\((\w+)\)", SOURCE, re.MULTILINE)),
}
SIZES = {"ep": 2, "max_tokens": 2, "hidden": 128, "experts": 4, "topk": 1, "use_fp8": True}
LOW_LATENCY = LowLatencyLayout(**SIZES)
NORMAL = NormalLayout(**SIZES, num_channels=2, chunk_tokens=1, num_stages=2)
NIC = SoftwareNicSettings(gbytes_s=50, latency_us=3, num_sms=2, qps_per_peer=2)


class FakeStore(defaultdict):
    """A store in which the other rank has always arrived."""

    set, get = dict.__setitem__, dict.__getitem__

    def wait(self, keys):
        pass


@pytest.fixture
def run(monkeypatch):
    """Returns a function that runs trials, and returns the exit status, the reports and each kernel's arguments."""
    launches = defaultdict(list)

    def try_call(_library, name, *args):
        assert name in EXPORTED
        if name == "allocate":
            args[1][:] = [2**32, 2**33]
        elif name in ("ipc_allocate", "ipc_open"):
            args[2 if name == "ipc_allocate" else 1]._obj.value = 2**32
        elif args and isinstance(struct := getattr(args[0], "_obj", None), ctypes.Structure):
            launches[name].append(type(struct).from_buffer_copy(struct))

    cuda = SimpleNamespace(
        is_available=lambda: True,
        set_device=lambda _device: None,
        get_device_properties=lambda _device: SimpleNamespace(multi_processor_count=132),
        current_stream=lambda: SimpleNamespace(cuda_stream=0),
    )
    torch_on_cpu = vars(torch) | {
        "cuda": cuda,
        "device": lambda *_: torch.device("cpu"),
        "zeros": lambda *args, pin_memory=False, **kwargs: torch.zeros(*args, **kwargs),
    }
    monkeypatch.setattr(process_group, "torch", SimpleNamespace(**torch_on_cpu))
    monkeypatch.setattr(kernel_abi.KernelLibrary, "__init__", lambda *_: None)
    monkeypatch.setattr(kernel_abi.KernelLibrary, "try_call", try_call)
    monkeypatch.setattr(main_loop, "_WAIT_FOR_PEERS_S", 0)

    def run(*trials, nvshmem="3.4.5"):
        startup = Startup(nvshmem=nvshmem)
        plan = RunPlan(library="libepsim.so", startup=startup, gpu_by_rank=[0, 0], max_sms=66, trials=trials)
        group, reports = process_group.ProcessGroup(plan, FakeStore(bytes), rank=0), []
        status = main_loop._run_trials(plan, group, lambda _trial_idx, report: reports.append(report))
        return status, reports, launches

    return run


def trial(layout, **settings):
    return Trial(layout=layout, topk_idx=[[[0], [3]], [[1]]], num_warmups=1, num_repeats=2, **settings)


@pytest.mark.parametrize("nvshmem", ["3.4.5", None], ids=["nvshmem", "ipc"])
def test_kernels_that_write_nothing_fail_both_checks_in_both_modes(run, nvshmem):
    status, reports, launches = run(trial(LOW_LATENCY), trial(NORMAL), nvshmem=nvshmem)
    assert status == 0
    assert [(report.num_sms, list(report.wrong)) for report in reports] == [
        (66, ["dispatch", "combine"]),
        (4, ["dispatch", "combine"]),
    ]
    assert [len(report.times["combine"].call_us) for report in reports] == [2, 2]
    assert [args.epoch for args in launches["normal_layout"]] == [1, 2, 3, 4, 5, 6, 7]


def test_a_dropped_doorbell_reaches_only_its_own_call(run):
    faults = {0: {"combine": RankFault(drop_signal_doorbell=True)}}
    _, _, launches = run(trial(LOW_LATENCY, p2p_groups=[0, 1], nic=NIC, faults=faults, check_again=False))
    nics = [args.call.ctx.nic for name in ("low_latency_dispatch", "low_latency_combine") for args in launches[name]]
    assert [nic.drop_write_doorbell for nic in nics] == [0] * 10
    assert [nic.drop_atomic_doorbell for nic in nics] == [0] * 5 + [0, 1, 0, 0, 0]


def test_a_failed_qp_check_aborts_before_any_dispatch(run):
    status, [report], launches = run(trial(LOW_LATENCY, qp_check=QpCheck(), p2p_groups=[0, 1], nic=NIC), trial(NORMAL))
    assert (status, report.abort.step, list(launches)) == (1, "qp-check", ["read_ibgda_state"])


def test_microbenchmarks_continue_each_others_signal_rounds(run):
    points = {"signal": Microbenchmark(kind="ping_pong", count=100), "copy": Microbenchmark(kind="copy", num_sms=4)}
    status, [report], launches = run(MicrobenchmarkSet(ep=2, points=points, num_warmups=0, num_repeats=2))
    assert (status, list(report.times)) == (0, ["signal", "copy"])
    assert [args.first_round for args in launches["bench_ping_pong"]] == [1, 101]
    assert [args.ctx.num_sms for args in launches["bench_copy"]] == [4, 4]
