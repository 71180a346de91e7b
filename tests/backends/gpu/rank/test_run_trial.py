"""Runs the whole harness, with real rank processes that use the CPU in place of GPUs."""

import json
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

import epsim
from epsim.backends.gpu import Machine, run_trials
from epsim.backends.run_and_compare import run_and_compare_all
from tests.backends.gpu import example_adapter
from tests.helpers import scenario

pytest.importorskip("torch")

TWO_GPUS = Machine("NVIDIA H100 80GB HBM3", 2, (9, 0), 132, 80 * 2**30, nvlink=True, num_nics=0, nvshmem="3.4.5")
CPU_RANK = (sys.executable, str(Path(__file__).with_name("cpu_rank.py")))
# Each bug is chosen by the number of tokens, so that one start of the ranks shows them all.
BUGS = """
class Faulty(GatherAndReduce):
    def dispatch(self, tokens):
        bug, rank = len(tokens.x), self.setup.rank
        assert bug != 3, "three tokens are too few"
        sent = super().dispatch(tokens)
        if bug == 4 and rank == 1:
            sent.x[0, 5] += 1
        if bug == 5:
            return Dispatched(*(torch.cat([part, part[:1]]) for part in (sent.x, sent.topk_idx, sent.topk_weights)))
        if bug == 6:
            return Dispatched(sent.x, sent.topk_idx, sent.topk_weights.flip(1))
        if bug == 7:
            self.first = getattr(self, "first", sent)
            return self.first
        if bug == 8:
            order = torch.randperm(len(sent.x))
            return Dispatched(sent.x[order], sent.topk_idx[order], sent.topk_weights[order], handle=order.argsort())
        if bug == 9 and rank == 1:
            print("about to fail")
            __import__("os").abort()
        if bug == 10 and rank == 1:
            __import__("time").sleep(600)
        if bug == 11:
            print(f"MyLib timeout for dispatch, rank {rank}")
            raise RuntimeError("CUDA error: unspecified launch failure")
        if bug == 12:
            return Dispatched(sent.x, sent.topk_idx[1:])
        return sent

    def combine(self, y, sent, tokens):
        self.num_calls = getattr(self, "num_calls", 0) + 1
        # The first call is checked, and so is the last of the timed ones, which are the third to the 56th.
        if (len(tokens.x), self.num_calls) in ((13, 1), (14, 56)):
            return 2 * super().combine(y, sent, tokens)
        if len(tokens.x) == 15:
            tokens.topk_weights.zero_()
            return torch.zeros_like(tokens.x)
        if sent.handle is not None:
            y, sent = y[sent.handle], Dispatched(None, sent.topk_idx[sent.handle])
        return super().combine(y, sent, tokens)
"""


@pytest.fixture(autouse=True)
def cpu_ranks(monkeypatch, tmp_path):
    monkeypatch.setattr("epsim.backends.gpu.detect", lambda: TWO_GPUS)
    monkeypatch.setattr(run_trials, "RANK_COMMAND", CPU_RANK)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("EPSIM_CACHE_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def faulty(tmp_path):
    example_adapter.write(tmp_path, "faulty", extra=BUGS)
    return "faulty:Faulty"


def small(tokens=16, **keys):
    sizes = {"model": None, "topology": None, "hidden": 2048, "experts": 4, "topk": 3, "dispatch_dtype": "bf16"}
    return scenario(**sizes | {"tokens": tokens} | keys)


def test_the_manuals_adapter_passes_and_is_timed(tmp_path):
    result = epsim.run(small(), "gpu", kernels=example_adapter.write(tmp_path, "my_kernels"))
    assert (result.outcome, result.agrees, result.compared) == ("ok", True, ("outcome",))
    assert all(phase.time_us > 0 and phase.kernel_us is None for phase in result.phases.values())
    assert "the adapter my_kernels:GatherAndReduce" in result.evidence_notes


def test_the_fixture_fails_a_test_on_the_manuals_planted_bug(tmp_path, epsim_check_kernels):
    kernels = example_adapter.write(tmp_path, "planted", example_adapter.PLANTED_BUG)
    with pytest.raises(pytest.fail.Exception, match=r"gpu-wrong-output: Rank 1, combine: token 0, channel 0"):
        epsim_check_kernels(kernels, small())


def test_each_wrong_dispatch_is_named_and_any_order_of_rows_passes(faulty):
    *results, first, timed, zeroed = run_and_compare_all([small(n, topk=4) for n in (*range(3, 9), 13, 14, 15)], faulty)
    assert [each.findings[0].message[:15] for each in (first, timed, zeroed)] == ["Rank 0, combine"] * 3
    refused, changed, repeated, mixed_weights, stale, shuffled = results
    assert (refused.outcome, refused.findings[0].signature) == ("abort", "AssertionError: three tokens are too few")
    assert [result.outcome for result in results[1:]] == ["corrupt"] * 4 + ["ok"]
    [finding] = changed.findings
    assert finding.message.startswith("Rank 1, dispatch: expert ")
    assert "token 0 of rank 0 intact; 2 of the 8 copies" in finding.message
    # Each rank's two experts get all of the ten tokens.
    assert "got 22 copies of tokens, and 20 were sent" in repeated.findings[0].message
    assert "did not get token 0 of rank 0" in mixed_weights.findings[0].message
    assert "did not get token 0 of rank 0" in stale.findings[0].message
    assert (shuffled.findings, changed.phases["dispatch"].time_us) == ((), None)


def test_a_failure_before_the_fault_does_not_confirm_the_prediction(faulty, monkeypatch):
    monkeypatch.setenv("EPSIM_GPU_DEADLINE_S", "4")
    hung = epsim.run(small(10, fault=[{"kind": "kill_rank", "rank": 1}]), "gpu", kernels=faulty)
    assert (hung.outcome, hung.findings[0].id, hung.predicted.outcome) == ("hang", "gpu-rank-stuck", "timeout")
    assert hung.findings[0].message.startswith("After 4 s, dispatch had not ended on ")
    assert hung.disagreements == ("the run failed before its faults were injected",)


def test_a_crash_and_a_kernels_timeout_are_told_apart(faulty, descendants):
    crashed, timed_out = run_and_compare_all([small(tokens) for tokens in (9, 11)], faulty)
    assert (crashed.outcome, crashed.findings[0].signature) == ("abort", "about to fail")
    assert crashed.findings[0].message.startswith("Rank 1 died of signal 6")
    assert (timed_out.outcome, timed_out.findings[0].id) == ("timeout", "gpu-wait-timeout")
    assert timed_out.findings[0].signature.startswith("MyLib timeout for dispatch, rank ")
    assert descendants() == []


@pytest.mark.parametrize(
    ("name", "words"), [("Faulty", r"\(23, 3\) for Dispatched.topk_idx"), ("Falty", "Did you mean 'Faulty'")]
)
def test_a_malformed_adapter_is_bad_input(faulty, name, words):
    with pytest.raises(epsim.InputError, match=words):
        epsim.run(small(12), "gpu", kernels=f"faulty:{name}")


def test_the_all_to_all_matches_the_reference_on_any_gpu(monkeypatch):
    unknown_gpus = replace(TWO_GPUS, gpu_name="NVIDIA Z9", nvlink=False)
    monkeypatch.setattr("epsim.backends.gpu.detect", lambda: unknown_gpus)
    late = [{"kind": "delay_rank", "rank": 1, "time_us": 15000}]
    variants = [
        {},
        {"dispatch_dtype": "fp8", "cached_handle": True},
        {"padding_tokens": 16, "topk": 1},
        {"fault": late},
    ]
    results = run_and_compare_all([small(library="nccl", mode="normal", **keys) for keys in variants], "installed")
    assert [(result.outcome, result.predicted, result.agrees) for result in results] == [("ok", None, None)] * 4
    assert "no description of the NVIDIA Z9" in results[0].findings[-1].message
    assert results[3].phases["dispatch"].time_us > 15000


def test_all_gather_and_reduce_scatter_match_the_reference():
    variants = [
        {},
        {"dispatch_dtype": "fp8", "padding_tokens": 16, "topk": 1},
        {"dispatch_dtype": "fp8", "options": {"dp_padding_mode": "sum_len"}},
    ]
    results = run_and_compare_all([small(library="nccl-agrs", mode="normal", **keys) for keys in variants], "installed")
    assert [(result.outcome, result.agrees) for result in results] == [("ok", True)] * 3


@pytest.mark.parametrize(("tokens", "words"), [(9, "Rank 1 died of signal 6"), (4, "Rank 1, dispatch"), (16, None)])
def test_under_torchrun_a_later_ranks_failure_is_shown_once(faulty, tmp_path, tokens, words):
    (tmp_path / "scenario.json").write_text(json.dumps({"format": 1} | small(tokens).model_dump(exclude_unset=True)))
    task = f"""
        import sys
        from dataclasses import replace
        from epsim.backends import gpu
        from epsim.backends.gpu import Machine, run_trials
        from epsim.backends.gpu.launch.launcher_env import from_environment
        from epsim.cli import main
        gpu.detect = lambda: replace({TWO_GPUS!r}, launcher=from_environment())
        run_trials.RANK_COMMAND = {CPU_RANK!r}
        sys.argv[1:] = "run scenario.json --backend gpu --kernels {faulty}".split()
        main()
    """
    (tmp_path / "task.py").write_text(textwrap.dedent(task))
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 task.py"
    done = subprocess.run([sys.executable, *torchrun.split()], capture_output=True, text=True, timeout=120)
    assert done.returncode == (1 if words else 0), done.stderr
    assert (done.stdout + done.stderr).count(words or "ok, it runs") == 1, done.stdout + done.stderr
