"""Diagnosing the log of a run that failed."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import epsim
from epsim.cli import app
from epsim.studies.diagnose import diagnose
from tests.helpers import run
from tests.inputs.readers.samples import WRAPPINGS, low_latency_log

IBGDA_FAILED = "transport.cpp:nvshmemi_transport_init:282: init failed for transport: IBGDA\n"
LAUNCH_FAILURE = "RuntimeError: CUDA error: unspecified launch failure\n"
CPU_TIMEOUT = "RuntimeError: DeepEP error: CPU recv timeout\n"


def cause_ids(diagnosis):
    return [cause.id for cause in diagnosis.causes]


def test_a_cause_ranks_before_secondary_errors_wherever_it_is_in_the_log(diagnose_text):
    assertion = "RuntimeError: Failed: Assertion error /a/deep_ep.cpp:9\n  'num_topk <= kNumMaxTopK'\n"
    text = LAUNCH_FAILURE * 3 + assertion + LAUNCH_FAILURE
    diagnosis = diagnose_text(text)
    assert [(cause.id, cause.where) for cause in diagnosis.causes] == [("topk-too-large", "run.log:5")]
    assert [(error.where, error.count) for error in diagnosis.echoes] == [("run.log:1", 4)]
    assert all(cause_ids(diagnose_text(wrap(text))) == ["topk-too-large"] for wrap in WRAPPINGS.values())


def test_a_scenario_tells_apart_rules_that_print_the_same_line(diagnose_text):
    line = "Assertion failed: internode_ll.cu:1, condition: ibgda_get_state()->num_rc_per_pe >= num_local_experts"
    assert cause_ids(diagnose_text(line)) == ["qp-check-without-rdma", "too-few-qps"]
    assert cause_ids(diagnose_text(line, ep=16, options={"num_qps_per_rank": 1}))[0] == "too-few-qps"


def test_a_warning_alone_is_not_a_failure(diagnose_text):
    alone, survived = diagnose_text(IBGDA_FAILED), diagnose_text(IBGDA_FAILED + low_latency_log(40, 70, ep=8))
    assert (alone.verdict, alone.causes, survived.verdict) == ("warnings", (), "healthy")
    assert [warning.id for warning in survived.warnings] == ["ibgda-not-started"]
    assert cause_ids(diagnose_text(IBGDA_FAILED + LAUNCH_FAILURE)) == ["ibgda-not-started"]


@pytest.mark.parametrize(
    "text",
    [
        "Traceback (most recent call last):\nKeyError: 'low_latency_mode'\n",
        "ZeroDivisionError: division by zero\n",
        "Bus error (core dumped)\n",
        "slurmstepd: error: Detected 1 oom_kill event\n",
    ],
)
def test_an_unknown_failure_is_called_unknown(diagnose_text, text):
    diagnosis = diagnose_text(text)
    assert (diagnosis.verdict, diagnosis.causes) == ("unknown", ())
    assert text.splitlines()[-1] in diagnosis.summary


@pytest.mark.parametrize(
    ("line", "waiting", "silent"),
    [
        ("Warning: DeepEP timeout for combine receive, rank 3, local_expert_idx 1, src_rank 12", 3, 12),
        (
            "DeepEP dispatch RDMA sender timeout, channel: 1, RDMA: 1, nvl: 2, dst RDMA lane: 3, head: 0, tail: 9",
            10,
            26,
        ),
        (
            "DeepEP dispatch forwarder timeout (RDMA check), channel: 0, RDMA: 0, nvl: 5, dst NVL: 1, src RDMA lane: 1",
            5,
            13,
        ),
        ("DeepEP dispatch NVL receiver timeout, channel: 0, RDMA: 1, nvl: 0, src RDMA: 0, src nvl: 4, start: 0", 8, 12),
        ("DeepEP combine NVL sender timeout, channel: 0, RDMA: 1, nvl: 1, dst NVL: 7, RDMA lane: 0, head: 1", 9, 15),
        (" > Ranks: 2 x 4\nDeepEP Gin barrier timeout, tag: 6, scaleout: 1, scaleup: 3, thread: 0, signal: 1", 7, 3),
    ],
    ids=range(6),
)
def test_a_timeout_names_the_waiting_rank_and_the_awaited_rank(diagnose_text, line, waiting, silent):
    diagnosis = diagnose_text(line)
    assert (diagnosis.complaining_ranks, diagnosis.silent_ranks) == ((waiting,), (silent,))


def test_the_only_rank_with_no_timeout_is_the_likeliest_cause(diagnose_text):
    diagnosis = diagnose_text(
        "".join(f"[rank{r}]: DeepEP error: timeout (dispatch CPU)\n" for r in range(16) if r != 11)
    )
    assert (diagnosis.silent_ranks, cause_ids(diagnosis)[:2]) == ((11,), ["peer-never-signalled", "deadline-passed"])


@pytest.mark.parametrize(
    ("text", "waiting", "silent"),
    [
        (f"{CPU_TIMEOUT}DeepEP timeout check failed: rank = 1, thread = 6, value = 1024)", 1, 6),
        (
            " > Ranks: 1 x 4\nDispatch CPU wait exception (a:1): CPU side received count (scaleup: 1): -5 -1 0 -9 # 0",
            1,
            2,
        ),
    ],
    ids=["v1", "v2"],
)
def test_in_a_single_node_run_a_local_index_is_a_global_rank(diagnose_text, text, waiting, silent):
    diagnosis = diagnose_text(text)
    assert (diagnosis.complaining_ranks, diagnosis.silent_ranks) == ((waiting,), (silent,))


def test_a_servers_settings_are_not_taken_for_a_timeout(diagnose_text):
    text = "DeepEP MoE is enabled. dist_timeout=None\nDeepEP dispatch timeout is 100 s\nDeepEP timeout = 300\n"
    assert diagnose_text(text).causes == ()


@pytest.mark.parametrize("less_than", ["&lt;", "\\u003c"], ids=["html", "json"])
def test_a_condition_may_have_its_operators_escaped(diagnose_text, less_than):
    line = "2026-01-02T03:04:05Z 3: Assertion exception (/opt/a.hpp:7): layout.total_bytes {}= num_rdma_bytes"
    assert cause_ids(diagnose_text(line.format(less_than))) == ["buffer-too-small"]


def test_a_warning_explains_only_what_it_could_cause(diagnose_text):
    unknown, asserted = (
        diagnose_text(IBGDA_FAILED + "ValueError: bad prompt"),
        diagnose_text(IBGDA_FAILED + "'num_topk <= kNumMaxTopK'"),
    )
    assert (unknown.verdict, cause_ids(unknown), cause_ids(asserted)) == ("unknown", [], ["topk-too-large"])
    assert [warning.id for warning in (*unknown.warnings, *asserted.warnings)] == ["ibgda-not-started"] * 2


def test_a_common_error_matches_a_rule_only_after_a_traceback_frame_in_the_library(diagnose_text):
    error = "ZeroDivisionError: float division by zero\n"
    frame = '  File "/opt/deep_ep/buffers/elastic.py", line 9, in hint\n    a / b\n'
    assert cause_ids(diagnose_text(frame + error)) == ["link-speed-unknown"]
    assert diagnose_text(frame + "\n" * 20 + "Using DeepEP\n" + error).verdict == "unknown"


def test_an_unknown_error_comes_before_the_timeouts_that_follow_it(diagnose_text):
    error = "[rank2]: KeyError: 'x'\n"
    others = "".join(f"[2026-01-01 10:00:00 DP{r} TP{r} EP{r}] {CPU_TIMEOUT}" for r in range(8) if r != 2)
    for text, where in ((error + others, "run.log:1"), (others + error, "run.log:8")):
        diagnosis = diagnose_text(text)
        assert (cause_ids(diagnosis)[0], diagnosis.causes[0].where, diagnosis.silent_ranks) == (
            "unknown-error",
            where,
            (2,),
        )
    assert "unknown-error" not in cause_ids(diagnose_text("KeyError: 'survived'" + "\n" * 500 + others))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"fault": [{"kind": "kill_rank", "rank": 5}]}, "peer-never-signalled"),
        ({"fault": [{"kind": "skip_call", "rank": 5}], "mode": "normal", "ep": 8}, "peer-never-signalled"),
        ({"fault": [{"kind": "delay_rank", "rank": 5, "time_us": 2e8}]}, "deadline-passed"),
        ({"nvshmem": "3.5.19", "version": "1.2.1", "mode": "normal"}, "qp-miswired"),
        ({"gpudirect_rdma": False}, "peermem-not-detected"),
        ({"topology": "h100-no-nic", "ep": 2, "nvshmem": "3.6.5"}, "qp-check-without-rdma"),
        ({"hidden": 2880, "mode": "low_latency"}, "hidden-not-multiple-of-128"),
    ],
)
def test_a_simulated_failures_log_leads_to_its_cause(diagnose_text, keys, cause):
    result = run(**{"ep": 16, "tokens": 16} | keys)
    banner = f"NVSHMEM v{keys.get('nvshmem', '3.4.5')}\n"
    assert (
        cause
        in cause_ids(diagnose_text(banner + "".join(f"{f.signature}\n" for f in result.findings) + LAUNCH_FAILURE))[:2]
    )


def test_a_silent_hang_is_found_from_its_scenario(tmp_path):
    (log := tmp_path / "run.log").write_text("NCCL INFO GIN/GDAKI: device mlx5_0 preHopper=0 dataDirectNic=0 mcst=0\n")
    assert "NCCL_GDAKI_FORCE_MCST" in diagnose([log]).notes[0]
    arguments = ["diagnose", str(log), "--scenario", "doorbell/nccl_versions", "--case", "nccl_2.32.3", "--json"]
    printed = CliRunner().invoke(app, arguments)
    report = json.loads(printed.stdout)
    assert (printed.exit_code, report["format"], report["causes"][0]["id"]) == (1, 1, "doorbell-not-rung")
    assert report["causes"][0].keys() >= {"id", "severity", "message", "signature", "fix"}


LOG_FRAGMENTS = [
    "DeepEP ",
    "timeout",
    ", rank ",
    "RDMA: ",
    "nvl: ",
    "scaleout: ",
    "scaleup: ",
    "9",
    "99999999999",
    "\n",
    "Error: ",
]


@given(st.lists(st.sampled_from(LOG_FRAGMENTS) | st.text(max_size=3), min_size=1))
def test_any_text_is_diagnose_text_or_refused(diagnose_text, pieces):
    try:
        diagnosis = diagnose_text("".join(pieces))
    except epsim.InputError as error:
        assert "run.log" in str(error)  # noqa: PT017
    else:
        assert (diagnosis.verdict == "failed") == bool(diagnosis.causes)
