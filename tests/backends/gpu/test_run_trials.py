"""Tests the path from a job to a result, with fake rank programs and a fake MPS daemon."""

import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from epsim._util.errors import InputError, UnavailableError
from epsim.backends.gpu import run_trials
from epsim.backends.gpu.launch import rank_processes
from epsim.backends.gpu.launch.launcher_env import LauncherEnv
from epsim.backends.gpu.rank_messages import Stall, Trial, TrialShape
from tests.backends.gpu.fake_machines import gpu_job

SHAPE = TrialShape(mode="low_latency", ep=2, max_tokens=1, hidden=128, experts=2, topk=1, use_fp8=True)
TRIAL = Trial(shape=SHAPE, topk_idx=[[[1]], [[0]]])

# Like the real program, this is both a daemon with a server under it and the client that sends it commands.
MPS_CONTROL = """
    import os, pathlib, subprocess, sys, time
    folder = pathlib.Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
    if sys.argv[1:] == ["-f"]:
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
        (folder / "control").touch()
        while (folder / "control").exists():
            time.sleep(0.01)
        pathlib.Path(sys.argv[0]).with_name("quit").write_text(str(folder))
    elif not (folder / "control").exists():
        sys.exit("Cannot find MPS control daemon process")
    elif input() == "quit":
        (folder / "control").unlink()
"""

RANK = """
    import json, os, pathlib, signal, sys, time
    folder, rank = pathlib.Path(sys.argv[1]), int(os.environ["RANK"])
    def report(call_us=(1.0,), **fields):
        times = {"call_us": call_us, "kernel_us": [t - 1 for t in call_us]}
        fields |= {"rank": rank, "times": {"dispatch": times, "combine": times}}
        (folder / f"trial0.rank{rank}.json").write_text(json.dumps(fields))
"""


@pytest.fixture
def rank(script, tmp_path, monkeypatch):
    """Returns a function that makes a fake rank, from its body, the ranks' command. MPS and the build are faked too."""
    script("nvidia-cuda-mps-control", MPS_CONTROL)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(run_trials, "build", lambda *_, **__: tmp_path / "libepsim.so")
    monkeypatch.setattr(run_trials.vendor_wheels, "find", lambda *_: None)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # This avoids waiting for the lock of real runs.
    monkeypatch.setattr(run_trials, "RANK_COMMAND", [str(tmp_path / "bin" / "rank")])
    return lambda body: script("rank", textwrap.dedent(RANK) + textwrap.dedent(body))


@pytest.fixture
def assert_nothing_is_left(tmp_path, descendants, eventually):
    def check():
        eventually(lambda: not descendants())
        assert not Path((tmp_path / "bin" / "quit").read_text()).exists()

    return check


def run(machine, **keys):
    job = gpu_job(machine, **{"topology": "h100-no-nic", "mode": "low_latency", "ep": 2, "tokens": 1} | keys)
    return run_trials.run_all([job])[0].result


def test_a_time_is_the_median_over_repeats_of_the_slowest_rank(rank, h100, assert_nothing_is_left):
    rank("report([[10, 50, 20], [30, 10, 10]][rank])")
    [result] = run_trials.measure([TRIAL], h100)
    assert (result.outcome, result.evidence) == ("ok", "measured")
    dispatch = result.phases["dispatch"]
    assert (dispatch.time_us, dispatch.kernel_us, dispatch.range_us) == (30, 29, (22, 46))
    assert "1 x H100, shared by 2 ranks under MPS" in result.evidence_notes[0]
    assert_nothing_is_left()


@pytest.mark.parametrize(("num_gpus", "has_mps"), [(1, True), (2, False)])
def test_mps_is_used_only_for_shared_gpus(rank, h100, monkeypatch, num_gpus, has_mps):
    monkeypatch.delenv("CUDA_MPS_PIPE_DIRECTORY", raising=False)
    rank(f"""
        assert ("CUDA_MPS_PIPE_DIRECTORY" in os.environ) == {has_mps}
        assert json.loads((folder / "plan.json").read_text())["max_sms"] == {66 * num_gpus}
        report()
    """)
    [result] = run_trials.measure([TRIAL], replace(h100, num_gpus=num_gpus))
    assert result.findings == ()


def test_a_wrong_output_is_corrupt_and_has_no_time(rank, h100):
    rank("report(wrong={'combine': 'token 3 is off'} if rank else {})")
    [result] = run_trials.measure([TRIAL], h100)
    assert (result.outcome, result.phases["combine"].time_us) == ("corrupt", None)
    assert [finding.message for finding in result.findings] == ["Rank 1, combine: token 3 is off."]


def test_a_timeout_names_the_cause_before_the_victim(rank, h100):
    stalls = [
        dict(Stall(wait_kind=kind, index=1, src_rank=src, seen=0)) for kind, src in [("combine", 1), ("dispatch", 2)]
    ]
    rank(f"""
        if rank < 2:
            report(stall={stalls!r}[rank])
        else:
            while len(list(folder.glob("trial0.*"))) < 2:
                time.sleep(0.01)
            sys.exit(1)
    """)
    trial = Trial(shape=SHAPE.model_copy(update={"ep": 3, "experts": 3}), topk_idx=[[], [], []])
    [result] = run_trials.measure([trial], h100)
    assert result.outcome == "timeout"
    assert [finding.message for finding in result.findings] == [
        "Rank 1 waited 10 s in dispatch for rank 2's count of tokens for expert 1, and saw 0.",
        "Rank 0 waited 10 s in combine for the flag of expert 1 on rank 1, and saw 0.",
    ]


@pytest.mark.parametrize(
    ("crash", "words"), [("sys.exit(7)", "exited with status 7"), ("os.kill(os.getpid(), 9)", "signal 9")]
)
def test_a_crash_aborts_with_the_last_lines(rank, h100, assert_nothing_is_left, crash, words):
    rank(f"""
        if rank == 1:
            print("illegal address")
            {crash}
        sys.stdin.read()
    """)
    [result] = run_trials.measure([TRIAL], h100)
    [finding] = result.findings
    assert (result.outcome, finding.signature) == ("abort", "illegal address")
    assert finding.message.startswith("Rank 1")
    assert words in finding.message
    assert_nothing_is_left()


def test_ranks_that_will_not_stop_are_killed(rank, h100, monkeypatch, assert_nothing_is_left):
    monkeypatch.setattr(run_trials, "_START_TIMEOUT_S", 0)
    monkeypatch.setattr(run_trials, "_DEADLINES_PER_TRIAL", 0)
    monkeypatch.setattr(rank_processes, "_STOP_TIMEOUT_S", 0)
    rank("time.sleep(300)")
    [result] = run_trials.measure([TRIAL], h100)
    assert (result.outcome, result.findings[0].id) == ("timeout", "gpu-rank-stuck")
    assert_nothing_is_left()


def test_a_failed_step_is_an_abort_with_what_the_rank_saw(rank, h100):
    rank("report(abort={'step': 'qp-check', 'message': 'it read 0'}); sys.exit(1)")
    [result] = run_trials.measure([TRIAL], h100)
    assert (result.outcome, result.findings[0].id) == ("abort", "gpu-qp-check")
    assert result.findings[0].message.endswith(", it read 0.")


def test_a_torchrun_or_slurm_task_starts_only_its_own_rank(rank, h100, monkeypatch):
    monkeypatch.delenv("CUDA_MPS_PIPE_DIRECTORY", raising=False)
    rank("""
        assert rank == 1 and not {"CUDA_MPS_PIPE_DIRECTORY", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"} & set(os.environ)
        assert json.loads((folder / "plan.json").read_text())["gpu_by_rank"] == [0, 0]
        for rank in range(2):
            report()
    """)
    launcher = LauncherEnv(rank=1, num_ranks=2, num_hosts=2, address="first", port=1, has_store=True)
    [result] = run_trials.measure([TRIAL], replace(h100, launcher=launcher))
    assert result.findings == ()
    with pytest.raises(InputError, match="4 tasks were started"):
        run_trials.measure([TRIAL], replace(h100, launcher=replace(launcher, num_ranks=4)))


def test_a_rank_can_report_why_the_machine_cannot_run_the_plan(rank, h100, assert_nothing_is_left):
    rank("(folder / f'unavailable.rank{rank}.txt').write_text('No memory.'); sys.exit(1)")
    with pytest.raises(UnavailableError, match="No memory"):
        run_trials.measure([TRIAL], h100)
    assert_nothing_is_left()


@pytest.fixture
def caller(rank, h100, tmp_path, eventually):
    """Returns a context manager that starts a run in another process, and yields that process once the ranks run."""

    @contextmanager
    def start(rank_body, *, stop_timeout_s=60):
        program = rank(f"pathlib.Path({str(tmp_path)!r}, f'started{{rank}}').touch(); {rank_body}")
        source = f"""
            import contextlib, signal
            from epsim.backends.gpu import Machine, rank_messages, run_trials
            from epsim.backends.gpu.launch import rank_processes
            signal.signal(signal.SIGINT, signal.default_int_handler)
            rank_processes._STOP_TIMEOUT_S = {stop_timeout_s}
            run_trials.build = run_trials.vendor_wheels.find = lambda *_, **__: "libepsim.so"
            trials = [rank_messages.Trial.model_validate_json({TRIAL.model_dump_json()!r})]
            with contextlib.suppress(SystemExit):  # pytest takes this for a failed test, and starts the next.
                run_trials.observe(trials, {h100!r}, command=[{program!r}])
        """
        command, env = [sys.executable, "-c", textwrap.dedent(source)], os.environ | {"TMPDIR": str(tmp_path)}
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            try:
                eventually(lambda: len(list(tmp_path.glob("started*"))) == 2)
                yield process
            finally:
                process.kill()

    return start


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda n: n.name)
def test_a_signal_ends_the_caller_after_its_clean_up(caller, tmp_path, assert_nothing_is_left, number):
    with caller("sys.stdin.read()") as process:
        process.send_signal(number)
        assert process.wait() == -number
    assert (tmp_path / "bin" / "quit").exists()
    assert_nothing_is_left()


def test_a_second_sigterm_does_not_cut_the_ranks_exit_short(caller, tmp_path, eventually, assert_nothing_is_left):
    stopping, stopped = tmp_path / "stopping", tmp_path / "stopped"
    body = f"sys.stdin.read(); open({str(stopping)!r}, 'w'); time.sleep(0.3); open({str(stopped)!r}, 'w')"
    with caller(body) as process:
        process.terminate()
        eventually(stopping.exists)
        process.terminate()
        process.wait()
    assert stopped.exists()
    assert_nothing_is_left()


def test_killing_the_caller_ends_even_ranks_that_will_not_stop(caller, descendants, assert_nothing_is_left):
    with caller("time.sleep(300)", stop_timeout_s=0.1) as process:
        output = Path(f"/proc/{process.pid}/fd/1").readlink()
        others = [Path(f"/proc/{pid}/fd/{fd}") for pid in descendants() if pid != process.pid for fd in (1, 2)]
        assert others
        assert output not in [path.readlink() for path in others], "a process could hold the caller's output open"
    assert_nothing_is_left()


def test_concurrent_callers_run_one_at_a_time(rank, h100, tmp_path):
    rank(f"""
        if rank == 0:
            gpu = pathlib.Path({str(tmp_path / "gpu")!r})
            gpu.touch(exist_ok=False)
            time.sleep(0.2)
            gpu.unlink()
        report()
    """)
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda _: run_trials.measure([TRIAL], h100), range(3))
        assert [result.outcome for [result] in results] == ["ok"] * 3


def test_sharing_needs_an_mps_daemon_that_starts(rank, script, h100):
    control = script("nvidia-cuda-mps-control", "raise SystemExit('MPS is not supported')")
    with pytest.raises(UnavailableError, match="MPS is not supported"):
        run_trials.measure([TRIAL], h100)
    Path(control).unlink()
    with pytest.raises(UnavailableError, match="not on PATH"):
        run_trials.measure([TRIAL], h100)


def test_withheld_variables_are_named(rank, h100):
    rank("assert os.environ['NVSHMEM_QP_DEPTH'] == '256' and 'NCCL_NET_PLUGIN' not in os.environ; report()")
    result = run(h100, env={"NVSHMEM_QP_DEPTH": "256", "NCCL_NET_PLUGIN": "mine"})
    [finding] = result.findings
    assert (result.outcome, finding.severity) == ("ok", "warning")
    assert "without NCCL_NET_PLUGIN." in finding.message


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"mode": "normal", "options": {"num_sms": 1}}, "at least 2 SMs"),
        ({"mode": "normal", "options": {"num_max_nvl_chunked_recv_tokens": 3}}, "a ring that holds a chunk"),
        ({"dispatch_dtype": "nvfp4"}, "not 'nvfp4'"),
        ({"hidden": 2880, "dispatch_dtype": "fp8"}, "multiple of 128 for FP8"),
        ({"hidden": 2884, "dispatch_dtype": "bf16"}, "multiple of 8 for BF16"),
        ({"ep": 3, "tokens": 3}, "to divide experts"),
        ({"tokens": 2, "max_tokens": 1}, "at most max_tokens"),
        ({"ep": 64}, "at most 16 can share"),
        ({"ep": 8, "max_tokens": 1024}, "H100 has 80.0 GiB"),
    ],
)
def test_a_job_that_cannot_run_says_why(h100, changes, reason):
    with pytest.raises(UnavailableError, match=reason):
        run(h100, topology=None, **changes)


@pytest.mark.parametrize("route", [[0, 0], [0, 2], [0, -2], [0]])
def test_routes_that_would_overrun_a_slot_are_refused(h100, route):
    with pytest.raises(InputError, match="Token 0 of rank 1"):
        run_trials.measure([Trial(shape=SHAPE.model_copy(update={"topk": 2}), topk_idx=[[[-1, -1]], [route]])], h100)
