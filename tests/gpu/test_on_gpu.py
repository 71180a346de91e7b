"""The kernels themselves. A result is "ok" only if every rank's outputs matched the torch reference."""

import shutil
import signal
import subprocess
import textwrap

import numpy as np
import pytest

from epsim.gpu.backend import RANK_COMMAND, measure
from epsim.gpu.shape import Shape
from epsim.gpu.trial import Trial

pytestmark = pytest.mark.gpu


def trial(ep, *, tokens=16, hidden=512, experts=24, topk=4, use_fp8=True, edit=np.copy, **settings):
    shape = Shape(ep=ep, max_tokens=tokens, hidden=hidden, experts=experts, topk=topk, use_fp8=use_fp8)
    routes = np.random.default_rng(1).random((ep, tokens, experts)).argsort(axis=2)[..., :topk]
    topk_idx = [rank.tolist() for rank in edit(routes)]
    return Trial(shape=shape, topk_idx=topk_idx, num_warmups=1, num_repeats=5, **settings)


def failures(trials, machine):
    results = measure(list(trials.values()), machine)
    return {name: result.findings for name, result in zip(trials, results, strict=True) if result.outcome != "ok"}


@pytest.fixture
def faulty_rank(script):
    """The command of a rank in which `fault` has changed `LowLatencyBuffer`."""

    def write(fault):
        before = """
            import os, pathlib, sys, time
            from epsim.gpu.rank.low_latency import LowLatencyBuffer
            from epsim.gpu.rank.program import main
            dispatch, combine = LowLatencyBuffer.dispatch, LowLatencyBuffer.combine
            RANK = int(os.environ["RANK"])
        """
        after = "main(pathlib.Path(sys.argv[1]))"
        return [script("rank", "\n".join(map(textwrap.dedent, (before, fault, after))))]

    return write


@pytest.mark.parametrize("ep", [1, 2, 3, 8])
def test_outputs_match_the_reference(machine, ep):
    # Starting ranks takes seconds, so one start serves all shapes.
    trials = {
        "fp8": trial(ep),
        "bf16": trial(ep, use_fp8=False),
        "deepseek-v3": trial(ep, tokens=32, hidden=7168, experts=256 // ep * ep, topk=8),
        "smallest": trial(ep, tokens=1, hidden=8, experts=ep, topk=1, use_fp8=False),
        "odd fp8": trial(ep, tokens=37, hidden=128 * 23, topk=11),
        "odd bf16": trial(ep, tokens=37, hidden=2888, topk=3, use_fp8=False),
        "more experts than threads": trial(ep, hidden=128, experts=1056),
        "more routes than threads": trial(ep, tokens=700, hidden=128, experts=240, topk=200),
        "some -1": trial(ep, edit=lambda routes: np.where(routes % 3, routes, -1)),
        "all -1": trial(ep, edit=lambda routes: np.full_like(routes, -1)),
        "no tokens": trial(ep, edit=lambda routes: routes[:, :0]),
        "uneven tokens": trial(ep, edit=lambda routes: [tokens[: 2 * r] for r, tokens in enumerate(routes)]),
        "hot expert": trial(ep, tokens=200, topk=1, edit=lambda routes: np.full_like(routes, 5)),
        "put and signal, fp8": trial(ep, hidden=2944, map_peers=False),
        "put and signal, bf16": trial(ep, use_fp8=False, map_peers=False),
    }
    assert failures(trials, machine) == {}


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_finds_nothing(machine, tmp_path):
    trials = [
        trial(2, tokens=37, hidden=2944, topk=11, edit=lambda routes: np.where(routes % 3, routes, -1)),
        trial(2, tokens=37, hidden=2888, use_fp8=False, map_peers=False),
    ]
    # NVSHMEM probes the driver with calls that it expects to fail.
    options = ["--report-api-errors", "no", "--kernel-name", "kns=epsim", "--log-file", f"{tmp_path}/%p.log"]
    results = measure(trials, machine, command=["compute-sanitizer", *options, *RANK_COMMAND])
    assert [result.outcome for result in results] == ["ok", "ok"]
    summaries = [log.read_text().splitlines()[-1].strip("= ") for log in tmp_path.glob("*.log")]
    assert summaries == ["ERROR SUMMARY: 0 errors"] * 2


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
    [result] = measure([trial(2, experts=2, topk=1, deadline_s=1)], machine, command=command)
    assert result.outcome == "timeout"
    [finding] = result.findings
    assert finding.message.startswith(f"Rank 0 waited 1 s in {phase}")
    assert finding.message.endswith(f"{awaited}, and saw 0.")
    assert descendants() == []


def test_a_crashed_rank_aborts_and_the_next_trial_runs(machine, faulty_rank, descendants):
    command = faulty_rank("""
        def fragile(self, x, *args, **kwargs):
            assert RANK == 0 or len(x) != 13, "unlucky"
            dispatch(self, x, *args, **kwargs)
        LowLatencyBuffer.dispatch = fragile
    """)
    crashed, after = measure([trial(2, tokens=13), trial(2)], machine, command=command)
    assert (crashed.outcome, after.outcome) == ("abort", "ok")
    assert crashed.findings[0].signature == "AssertionError: unlucky"
    assert descendants() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_during_a_spinning_kernel_leaves_nothing(
    machine, faulty_rank, script, descendants, eventually, tmp_path, number
):
    spinning = tmp_path / "spinning"
    command = faulty_rank(f"""
        def alone(*args, **kwargs):
            time.sleep(600 * RANK)
            dispatch(*args, **kwargs)
            pathlib.Path({str(spinning)!r}).touch()
        LowLatencyBuffer.dispatch = alone
    """)
    caller = script(
        "caller",
        f"""
        import signal
        from epsim.gpu import backend, detect, trial
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stuck = trial.Trial.model_validate_json({trial(2, deadline_s=150).model_dump_json()!r})
        backend.measure([stuck], detect(), command={command!r})
        """,
    )
    with subprocess.Popen([caller]) as process:
        try:
            eventually(spinning.exists)
        finally:
            process.send_signal(number)
    eventually(lambda: not descendants())
