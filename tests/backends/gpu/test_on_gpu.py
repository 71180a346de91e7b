"""Runs the kernels on a GPU. A result is "ok" only if every rank's outputs matched the torch reference."""

import json
import re
import shutil
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from epsim.backends.gpu.nic.settings_and_counters import SoftwareNicSettings
from epsim.backends.gpu.rank_messages import OwnKernelSettings, Trial, TrialShape
from epsim.backends.gpu.run_trials import RANK_COMMAND, observe
from epsim.libraries.gpu_backend_settings import Startup

pytestmark = pytest.mark.gpu

RINGS = {"num_channels": 3, "chunk_tokens": 5, "num_stages": 2}
NIC = SoftwareNicSettings(gbytes_s=50, latency_us=3)


def trial(ep, rings=None, *, tokens=16, hidden=512, experts=24, topk=4, use_fp8=True, edit=np.copy, **settings):
    """Returns a trial, which is in normal mode if it has `rings`. `edit` changes the random routing."""
    sizes = {"ep": ep, "max_tokens": tokens, "hidden": hidden, "experts": experts, "topk": topk, "use_fp8": use_fp8}
    shape = TrialShape(mode="normal" if rings else "low_latency", cached_handle=settings.pop("cached", False), **sizes)
    own = OwnKernelSettings(**{"rings": rings, "qps_per_peer": 3} | settings.pop("own", {}))
    routes = np.random.default_rng(1).random((ep, tokens, experts)).argsort(axis=2)[..., :topk]
    topk_idx = [rank.tolist() for rank in edit(routes)]
    return Trial(shape=shape, own=own, topk_idx=topk_idx, **{"num_repeats": 2, "calls_per_repeat": 2} | settings)


def measure(trials, machine, **settings):
    return [observation.result for observation in observe(trials, machine, **settings)]


def with_missing_experts(routes):
    return np.where(routes % 3, routes, -1)


def edge_cases(ep, rings):
    return {
        "deepseek-v3": trial(ep, rings, tokens=64, hidden=7168, experts=256 // ep * ep, topk=8),
        "smallest": trial(ep, rings, tokens=1, hidden=8, experts=ep, topk=1, use_fp8=False),
        "odd fp8": trial(ep, rings, tokens=37, hidden=128 * 23, topk=11),
        "odd bf16": trial(ep, rings, tokens=37, hidden=2888, topk=3, use_fp8=False),
        "cached handle": trial(ep, rings, tokens=37, cached=True),
        "some -1": trial(ep, rings, edit=with_missing_experts),
        "all -1": trial(ep, rings, edit=lambda routes: np.full_like(routes, -1)),
        "no tokens": trial(ep, rings, edit=lambda routes: routes[:, :0]),
        "uneven tokens": trial(ep, rings, edit=lambda routes: [tokens[: 2 * r] for r, tokens in enumerate(routes)]),
        "hot expert": trial(ep, rings, tokens=200, topk=1, edit=lambda routes: np.full_like(routes, 5)),
        "more routes than threads": trial(ep, rings, tokens=700, hidden=128, experts=240, topk=200),
    }


def in_both_modes(make):
    modes = {"low latency": None, "normal": RINGS}
    return {f"{mode}, {name}": case for mode, rings in modes.items() for name, case in make(rings).items()}


def failed_trials(trials, machine, **settings):
    results = measure(list(trials.values()), machine, **settings)
    return {name: result.findings for name, result in zip(trials, results, strict=True) if result.outcome != "ok"}


@pytest.fixture
def faulty_rank(script):
    """Returns a function that writes a rank program which first runs `fault`, and returns its command."""

    def write(fault):
        before = """
            import os, pathlib, sys, time
            from epsim.backends.gpu.rank.own_kernels.low_latency_buffer import LowLatencyBuffer
            from epsim.backends.gpu.rank.main_loop import main
            from epsim.backends.gpu.rank_messages import RunPlan, plan_path
            dispatch, combine = LowLatencyBuffer.dispatch, LowLatencyBuffer.combine
            RANK = int(os.environ["RANK"])
        """
        after = """
            folder = pathlib.Path(sys.argv[1])
            main(folder, RunPlan.model_validate_json(plan_path(folder).read_text()))
        """
        return [script("rank", "\n".join(map(textwrap.dedent, (before, fault, after))))]

    return write


@pytest.mark.parametrize("ep", [1, 2, 3, 8])
def test_outputs_match_the_reference(machine, ep):
    # Starting ranks takes seconds, so all the trials share one start.
    trials = in_both_modes(lambda rings: edge_cases(ep, rings)) | {
        "more experts than threads": trial(ep, hidden=128, experts=1056),
        "one slot": trial(ep, {"num_channels": 1, "chunk_tokens": 1, "num_stages": 1}, tokens=40),
        "full chunks": trial(ep, RINGS | {"chunk_tokens": 32}, tokens=300, topk=20),
    }
    assert failed_trials(trials, machine) == {}


@pytest.mark.parametrize("p2p_groups", [[0, 1], [0, 0, 1, 1]], ids=["2x1", "2x2"])
def test_outputs_match_across_nodes(machine, p2p_groups):
    ep = len(p2p_groups)

    def cases(rings):
        through_nic = {"p2p_groups": p2p_groups, "nic": NIC}
        emulated = {name: case.model_copy(update=through_nic) for name, case in edge_cases(ep, rings).items()}
        return emulated | {"by NVSHMEM": trial(ep, rings, tokens=37, hidden=2944, p2p_groups=p2p_groups)}

    # This posts more requests than the doorbell's 16 bits can count, on a queue that is always full.
    one_qp = {"p2p_groups": p2p_groups, "nic": NIC, "own": {"qps_per_peer": 1}}
    index_wraparound = trial(ep, tokens=1500, hidden=128, topk=20, check_again=False, num_repeats=0, **one_qp)
    assert failed_trials(in_both_modes(cases) | {"index wraparound": index_wraparound}, machine) == {}


@pytest.mark.parametrize("nvshmem", [False, True], ids=["ipc", "nvshmem"])
def test_the_portable_build_passes_the_same_checks(machine, nvshmem):
    startup = Startup(nvshmem=machine.nvshmem if nvshmem else None, portable=True)
    assert failed_trials(in_both_modes(lambda rings: edge_cases(3, rings)), machine, startup=startup) == {}


def test_the_build_without_nvshmem_refuses_rdma(machine):
    [result] = measure([trial(2, RINGS, p2p_groups=[0, 1], nic=NIC)], machine, startup=Startup(nvshmem=None))
    assert (result.outcome, result.findings[0].id) == ("abort", "gpu-no-rdma")
    assert "this build has no NVSHMEM" in result.findings[0].message


def test_the_software_nic_is_no_faster_than_its_rate_and_latency(machine):
    """Checks only lower bounds, which a busy machine cannot break."""
    slow_nic, high_latency_nic = (NIC.model_copy(update=change) for change in ({"gbytes_s": 0.1}, {"latency_us": 5000}))
    swap = {"experts": 2, "topk": 1, "p2p_groups": [0, 1], "edit": lambda routes: [routes[0] * 0 + 1, routes[1] * 0]}
    results = measure([trial(2, hidden=8192, nic=nic, **swap) for nic in (slow_nic, high_latency_nic)], machine)
    assert [result.evidence for result in results] == ["emulated"] * 2
    assert results[0].phases["combine"].time_us > 16 * 16384 / 100
    assert results[1].phases["combine"].time_us > 5000


@pytest.mark.parametrize("mode", ["low_latency", "normal"])
def test_torchrun_starts_the_ranks(machine, descendants, mode):
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 -m --"
    run = f"epsim run --backend gpu --model deepseek-v3 --mode {mode} --tokens 16 --json"
    any_nvshmem = "--set stack.features.skip_qp_check_without_rdma=true"
    command = [sys.executable, *f"{torchrun} {run} {any_nvshmem}".split()]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    result = json.loads(done.stdout)  # This parses only if a single task printed.
    assert (result["outcome"], result["agrees"], result["filled_in"]["cluster.nodes"]) == ("ok", True, 1)
    assert descendants() == []


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(machine, tmp_path, tool):
    def cases(rings):
        short_run = {"tokens": 37, "num_repeats": 1, "check_again": False, "own": {"wait_deadline_s": 60}}
        return {
            "mapped": trial(2, rings, hidden=2944, topk=11, edit=with_missing_experts, **short_run),
            "by NVSHMEM": trial(2, rings, hidden=2888, use_fp8=False, p2p_groups=[0, 1], **short_run),
            "through the NIC": trial(2, rings, p2p_groups=[0, 1], nic=NIC, **short_run),
        }

    # NVSHMEM probes the driver with calls that it expects to fail.
    options = ["--report-api-errors", "no", "--kernel-name", "kns=epsim", "--log-file", f"{tmp_path}/%p.log"]
    command = ["compute-sanitizer", "--tool", tool, *options, *RANK_COMMAND]
    assert failed_trials(in_both_modes(cases), machine, command=command) == {}
    logs = [log.read_text() for log in tmp_path.glob("*.log")]
    assert [" 0 errors" in log.splitlines()[-1].replace("(", " ") for log in logs] == [True, True], logs[0][:3000]


def test_wrong_outputs_are_corrupt(machine, faulty_rank):
    command = faulty_rank("""
        def scaled(self, x, topk_idx, topk_weights, *args, **kwargs):
            combine(self, x, topk_idx, topk_weights * (1.02 if RANK == 1 else 1), *args, **kwargs)
        LowLatencyBuffer.combine = scaled
    """)
    [result] = measure([trial(2)], machine, command=command)
    assert result.outcome == "corrupt"
    [finding] = result.findings
    assert finding.message.startswith("Rank 1, combine: token 0")


@pytest.mark.parametrize(
    ("phase", "awaited"),
    [("dispatch", "rank 1's count of tokens for expert 0"), ("combine", "expert 1 on rank 1")],
)
def test_a_silent_rank_times_out_its_peer(machine, faulty_rank, descendants, phase, awaited):
    command = faulty_rank(f"if RANK == 1: LowLatencyBuffer.{phase} = lambda *_, **__: time.sleep(600)")
    [result] = measure([trial(2, experts=2, topk=1, own={"wait_deadline_s": 1})], machine, command=command)
    assert result.outcome == "timeout"
    [finding] = result.findings
    assert finding.message.startswith(f"Rank 0 waited 1 s in {phase}")
    assert finding.message.endswith(f"{awaited}, and saw 0.")
    assert descendants() == []


def test_a_rank_that_returns_no_credit_is_named(machine, faulty_rank, descendants):
    command = faulty_rank("""
        from epsim.backends.gpu.rank.own_kernels.normal_buffer import NormalBuffer
        if RANK == 1: NormalBuffer.combine = lambda *_, **__: time.sleep(600)
    """)
    rings = {"num_channels": 1, "chunk_tokens": 1, "num_stages": 2}
    [result] = measure([trial(2, rings, own={"wait_deadline_s": 1})], machine, command=command)
    assert result.outcome == "timeout"
    # Its sender and its receiver both wait on rank 1, and either may give up first.
    assert re.match(r"Rank 0 waited 1 s .*rank 1.* on channel 0, and saw 16", result.findings[0].message)
    assert descendants() == []


def test_a_crashed_rank_aborts_and_the_next_trial_runs(machine, faulty_rank, descendants):
    command = faulty_rank("""
        def crashing_dispatch(self, x, *args, **kwargs):
            assert RANK == 0 or len(x) != 13, "injected crash"
            dispatch(self, x, *args, **kwargs)
        LowLatencyBuffer.dispatch = crashing_dispatch
    """)
    crashed, after = measure([trial(2, tokens=13), trial(2)], machine, command=command)
    assert (crashed.outcome, after.outcome) == ("abort", "ok")
    assert crashed.findings[0].signature == "AssertionError: injected crash"
    assert descendants() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_during_a_spinning_kernel_leaves_nothing(
    machine, faulty_rank, script, descendants, eventually, tmp_path, number
):
    spinning, stuck_trial = tmp_path / "spinning", trial(2, own={"wait_deadline_s": 150})
    command = faulty_rank(f"""
        def dispatch_without_peer(*args, **kwargs):
            time.sleep(600 * RANK)
            dispatch(*args, **kwargs)
            pathlib.Path({str(spinning)!r}).touch()
        LowLatencyBuffer.dispatch = dispatch_without_peer
    """)
    caller = script(
        "caller",
        f"""
        import signal
        from epsim.backends.gpu import detect, rank_messages, run_trials
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stuck_trial = rank_messages.Trial.model_validate_json({stuck_trial.model_dump_json()!r})
        run_trials.observe([stuck_trial], detect(), command={command!r})
        """,
    )
    with subprocess.Popen([caller]) as process:
        try:
            eventually(spinning.exists)
        finally:
            process.send_signal(number)
    eventually(lambda: not descendants())
