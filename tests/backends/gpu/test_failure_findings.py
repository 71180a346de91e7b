"""Tests which outcome and cause are made of the ranks' reports. Each test states the reports of three ranks."""

import pytest

from epsim.backends.gpu.failure_findings import explain_failure, is_process_failure_of
from epsim.backends.gpu.launch.rank_processes import RankFailure
from epsim.backends.gpu.nic.settings_and_counters import QpCounters
from epsim.backends.gpu.rank_messages import RankReport, Stall, Trial, TrialShape

SHAPE = TrialShape(mode="low_latency", ep=3, max_tokens=1, hidden=128, experts=3, topk=1, use_fp8=False)
TRIAL = Trial(shape=SHAPE, topk_idx=[[], [], []], deadline_s=5)
ASSERTION = "RuntimeError: Failed: Assertion error deep_ep.cpp:1103 'low_latency_mode'"
CUDA_ERROR = "torch.AcceleratorError: CUDA error: unspecified launch failure"
STOPPED, OVERDUE = {"ending": "stopped"}, {"ending": "overdue", "step": "combine"}
IN_BARRIER = {"ending": "overdue", "step": "a barrier", "waited_for": [1]}


def explain(*ranks, failure=None):
    reports = [RankReport(rank=rank, **fields) for rank, fields in enumerate(ranks) if fields is not None]
    return explain_failure(TRIAL, reports, failure)


def raised(error, at_s=0, **fields):
    exception = ["buffer.py, line 7: run()", error, "More about it."]
    return {"ending": "failed", "step": "dispatch", "failed_at_s": at_s, "exception": exception} | fields


def queue(posted, rung, completed):
    return {"unfinished_qps": [QpCounters(peer=1, qp=2, posted=posted, rung=rung, completed=completed)]}


def test_finished_ranks_have_no_finding():
    assert explain({}, {}, {}) == ("ok", [])


def test_a_librarys_assertion_comes_before_the_errors_that_follow_from_it():
    outcome, [finding] = explain(raised("RuntimeError: Connection closed by peer", 1), STOPPED, raised(ASSERTION, 2))
    assert (outcome, finding.id, finding.signature) == ("abort", "gpu-rank-failed", ASSERTION)
    assert finding.message == f"Rank 2 failed in dispatch, at buffer.py, line 7: run()\n{ASSERTION}\nMore about it."


def test_the_earliest_error_is_the_cause_and_different_ones_are_shown():
    _, [finding] = explain(raised("ValueError: late", 2), raised(ASSERTION, 1), raised(ASSERTION, 3))
    assert finding.message.startswith("Rank 1 failed")
    assert finding.message.endswith("The ranks printed:\nValueError: late")


@pytest.mark.parametrize(
    ("line", "outcome", "cause"),
    [
        ("Assertion failed: internode_ll.cu:{}, condition: num_rc_per_pe >= experts", "abort", "gpu-rank-failed"),
        ("DeepEP timeout for dispatch receivers, rank {}, tokens remained: 3", "timeout", "gpu-wait-timeout"),
    ],
)
def test_a_trap_is_reported_with_the_line_that_the_kernel_printed(line, outcome, cause):
    printed = ["NVSHMEM has started", line.format(1), line.format(2)]
    observed, [finding] = explain(raised(CUDA_ERROR, 1), raised(CUDA_ERROR, 2, output=printed), STOPPED)
    assert (observed, finding.id, finding.signature) == (outcome, cause, line.format(1))
    assert finding.message.splitlines()[1:] == [CUDA_ERROR, "The ranks printed:", *printed[1:]]


def test_a_trap_is_not_blamed_on_the_nic_that_it_stopped():
    _, [finding] = explain(raised(CUDA_ERROR, nic_problems=["a CUDA copy failed"]), STOPPED, STOPPED)
    assert (finding.id, finding.signature) == ("gpu-rank-failed", CUDA_ERROR)


@pytest.mark.parametrize(("other", "outcome", "severity"), [({}, "ok", "warning"), (OVERDUE, "hang", "fatal")])
def test_a_nics_own_problem_comes_first(other, outcome, severity):
    observed, [first, *_] = explain({"nic_problems": ["a request had a bad key"]}, other, {})
    assert (observed, first.id, first.severity) == (outcome, "gpu-nic-error", severity)
    assert first.message == "On rank 0, a request had a bad key."


def test_a_hang_with_unrung_requests_gives_the_qps_counters():
    outcome, [cause, stuck] = explain(IN_BARRIER | queue(7, 4, 4), OVERDUE, IN_BARRIER)
    assert (outcome, cause.id, stuck.id) == ("hang", "doorbell-not-rung", "gpu-rank-stuck")
    assert cause.message.splitlines() == [
        "rank 0, QP 2 to rank 1: 7 requests posted, doorbell rung up to 4, 3 stranded",
        "Stuck on this in combine: rank 1.",
        "The NICs' counters:",
        "rank 0, QP 2 to rank 1: 7 posted, 4 rung, 4 completed",
    ]
    assert stuck.message == "After 5 s, combine had not ended on rank 1, and had raised no error."


def test_a_cut_link_is_not_blamed_on_the_doorbell():
    outcome, [cause, _] = explain(STOPPED | queue(7, 6, 0), OVERDUE, STOPPED)
    assert (outcome, cause.id) == ("hang", "gpu-not-delivered")
    assert cause.message.endswith("rank 0, QP 2 to rank 1: 7 posted, 6 rung, 0 completed")


def test_unrung_requests_that_nobody_waits_for_are_not_the_cause():
    assert [finding.id for finding in explain(STOPPED | queue(7, 4, 4), STOPPED, OVERDUE)[1]] == ["gpu-rank-stuck"]


def test_a_poster_that_gave_up_waiting_for_room_is_not_blamed_on_the_doorbell():
    full = {"ending": "failed", "stall": Stall(wait_kind="send queue", index=2, src_rank=1, seen=4)}
    outcome, [finding] = explain(full | queue(5, 4, 4), OVERDUE, STOPPED)
    assert (outcome, finding.message) == ("timeout", "Rank 0 waited 10 s for room in QP 2, to rank 1, and saw 4.")


def test_a_barrier_names_the_rank_that_did_not_come():
    outcome, [finding] = explain(IN_BARRIER, STOPPED, IN_BARRIER)
    assert (outcome, finding.message) == ("hang", "Rank 0 waited in vain for rank 1 to reach a barrier.")


def test_a_wrong_output_comes_before_the_crash_that_follows_it():
    outcome, findings = explain({"wrong": {"combine": "b"}}, raised(CUDA_ERROR, wrong={"dispatch": "a"}), STOPPED)
    assert outcome == "corrupt"
    assert [finding.message for finding in findings] == ["Rank 1, dispatch: a.", "Rank 0, combine: b."]


def test_a_crash_comes_before_its_peers_errors_and_is_known_as_its_own():
    crash = RankFailure(rank=1, status=-11, last_lines=("last words",))
    outcome, [finding] = explain(raised("RuntimeError: closed by peer"), None, STOPPED, failure=crash)
    assert (outcome, finding.signature) == ("abort", "last words")
    assert [is_process_failure_of(finding, rank) for rank in range(3)] == [False, True, False]


def test_a_rank_of_another_task_that_left_no_report_is_named():
    outcome, [finding] = explain(STOPPED, STOPPED, None, failure=RankFailure(rank=0, status=1, last_lines=()))
    assert outcome == "abort"
    assert finding.message == "There is no report from rank 2, which may have crashed. See that task's own output."
