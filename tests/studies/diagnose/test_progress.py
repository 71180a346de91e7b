"""What a run survived, as its progress shows. The logs were written for these tests."""

import pytest

from epsim.studies.diagnose import diagnose

ITERATION = " iteration       70/    900 | consumed samples: 9 |\n"
DECODE = "[2026-01-01 10:00:00 TP0] Decode batch [7], #running-req: 4\n"
AVERAGE = "Engine 000: Avg generation throughput: 12.5 tokens/s\n"
REPLY = 'INFO: 10.0.0.1:80 - "POST /v1/completions HTTP/1.1" 200 OK\n'
DOORBELL = "WARN: ibgda_nic_mem_gpu_map failed.\n"
PORT_DOWN = "n1:7:9 [3] net_ib.cc:1 NCCL WARN NET/IB : mlx5_2:1 Got async event : port error\n"
TIMEOUT = "RuntimeError: DeepEP error: timeout (dispatch CPU)\n"
BAD_REQUEST = "Traceback (most recent call last):\nValueError: the prompt is too long\n"
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1 GiB.\n"


def ids(causes):
    return [cause.id for cause in causes]


@pytest.mark.parametrize("progress", [ITERATION, DECODE, AVERAGE, REPLY], ids=range(4))
def test_progress_has_no_cause_and_survives_what_came_before(diagnose_text, progress):
    alone, survived = diagnose_text(progress), diagnose_text(BAD_REQUEST + OUT_OF_MEMORY + progress)
    assert (alone.verdict, alone.causes, alone.notes) == ("unknown", (), ())
    assert alone.summary.startswith("the log shows no failure")
    assert (survived.verdict, survived.causes) == ("warnings", ())
    assert {"survived-error", "gpu-memory-too-full"} <= set(ids(survived.warnings))


@pytest.mark.parametrize(
    ("log", "verdict"),
    [
        (BAD_REQUEST + AVERAGE.replace("12.5", "0.0"), "unknown"),
        (BAD_REQUEST + REPLY.replace("POST /v1/completions", "GET /health"), "unknown"),
        (f"[TP1] Scheduler hit an exception: {BAD_REQUEST}{DECODE}", "unknown"),
        (f"[rank2]: {OUT_OF_MEMORY}{ITERATION}", "failed"),
        (f"Assertion failed: a.cu:1, condition: num_topk <= kNumMaxTopK\n{DECODE}", "failed"),
        (TIMEOUT + ITERATION, "failed"),
    ],
    ids=["idle", "health-check", "process-ended", "uncaught", "rule", "timeout"],
)
def test_a_failure_is_not_hidden_by_later_lines(diagnose_text, log, verdict):
    assert diagnose_text(log).verdict == verdict


def test_the_error_after_the_last_progress_is_the_one_quoted(diagnose_text):
    assert diagnose_text(f"{BAD_REQUEST}{REPLY}KeyError: 'x'\n").summary.endswith("run.log:4: KeyError: 'x'")


@pytest.mark.parametrize(
    ("between", "first"), [("", "link-down-or-lossy"), (REPLY, "link-down-or-lossy"), (DECODE, "peer-never-signalled")]
)
def test_only_a_warning_after_the_last_step_explains_a_timeout(diagnose_text, between, first):
    diagnosis = diagnose_text(DOORBELL + AVERAGE + PORT_DOWN + between + TIMEOUT)
    assert (diagnosis.causes[0].id, diagnosis.warnings[0].id) == (first, "cpu-rings-doorbell")


def test_another_nodes_progress_follows_start_up_but_not_a_later_error(tmp_path):
    logs = [tmp_path / "node0.log", tmp_path / "node1.log"]
    logs[1].write_text(ITERATION)
    for text, first in ((DOORBELL + PORT_DOWN + TIMEOUT, "link-down-or-lossy"), (OUT_OF_MEMORY, "gpu-memory-too-full")):
        logs[0].write_text(text)
        causes = ids(diagnose(logs).causes)
        assert first in causes[:2]
        assert "cpu-rings-doorbell" not in causes
