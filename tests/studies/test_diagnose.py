import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import epsim
from epsim import libraries
from epsim.cli import app
from epsim.studies.diagnose import diagnose
from epsim.studies.diagnose.known_messages import SYMPTOMS
from epsim.studies.diagnose.rule_signatures import Signatures
from tests.helpers import job, run, scenario
from tests.inputs.readers.samples import WRAPPINGS, internode_log, low_latency_log

IBGDA = "transport.cpp:nvshmemi_transport_init:282: init failed for transport: IBGDA\n"
TRAP = "RuntimeError: CUDA error: unspecified launch failure\n"
CPU_TIMEOUT = "RuntimeError: DeepEP error: CPU recv timeout\n"
BENCHMARK = {"routing": "uniform", "cached_handle": True}


@pytest.fixture(scope="module")
def diagnosed(tmp_path_factory):
    path = tmp_path_factory.mktemp("diagnose") / "run.log"

    def call(text, **keys):
        path.write_bytes(text if isinstance(text, bytes) else text.encode(errors="replace"))
        return diagnose([path], scenario(**keys) if keys else None)

    return call


def ids(diagnosis):
    return [cause.id for cause in diagnosis.causes]


@pytest.mark.parametrize("library", libraries.names())
@pytest.mark.parametrize("version", ["1.2.1", "2.1.0"])
def test_every_rules_own_line_leads_back_to_it(library, version):
    signatures, printed_by = Signatures(libraries.names()), job(ep=8, version=version)
    for rule in libraries.find(library).rules:
        if rule.text and rule.severity == "fatal":
            line = rule.printer(printed_by, rule.text).replace("<file>:<line>", "/src/deep_ep.cpp:12")
            assert rule in [match.rule for match in signatures.matches(f"[rank3]: {line}")], line


def test_no_symptom_repeats_a_rule():
    signatures = Signatures(libraries.names())
    assert [text for symptom in SYMPTOMS for text in symptom.texts if signatures.matches(text)] == []


def test_a_cause_comes_before_its_echoes_wherever_it_is(diagnosed):
    text = f"{TRAP * 3}RuntimeError: Failed: Assertion error /a/deep_ep.cpp:9\n  'num_topk <= kNumMaxTopK'\n{TRAP}"
    diagnosis = diagnosed(text)
    assert [(cause.id, cause.where) for cause in diagnosis.causes] == [("topk-too-large", "run.log:5")]
    assert [(echo.where, echo.count) for echo in diagnosis.echoes] == [("run.log:1", 4)]
    assert all(ids(diagnosed(wrap(text))) == ["topk-too-large"] for wrap in WRAPPINGS.values())


def test_a_scenario_tells_apart_rules_that_print_the_same(diagnosed):
    line = "Assertion failed: internode_ll.cu:1, condition: ibgda_get_state()->num_rc_per_pe >= num_local_experts"
    assert ids(diagnosed(line)) == ["qp-check-without-rdma", "too-few-qps"]
    assert ids(diagnosed(line, ep=16, options={"num_qps_per_rank": 1}))[0] == "too-few-qps"


def test_a_warning_alone_is_no_verdict(diagnosed):
    alone, outlived = diagnosed(IBGDA), diagnosed(IBGDA + low_latency_log(40, 70, ep=8))
    assert (alone.verdict, alone.causes, outlived.verdict) == ("warnings", (), "healthy")
    assert [warning.id for warning in outlived.warnings] == ["ibgda-not-started"]
    assert ids(diagnosed(IBGDA + TRAP)) == ["ibgda-not-started"]


@pytest.mark.parametrize(
    "text",
    [
        "Traceback (most recent call last):\nKeyError: 'low_latency_mode'\n",
        "torch.OutOfMemoryError: CUDA out of memory\n",
        "ZeroDivisionError: division by zero\n",
        "Bus error (core dumped)\n",
        "slurmstepd: error: Detected 1 oom_kill event\n",
    ],
)
def test_an_unknown_failure_is_called_unknown(diagnosed, text):
    diagnosis = diagnosed(text)
    assert (diagnosis.verdict, diagnosis.causes) == ("unknown", ())
    assert text.splitlines()[-1] in diagnosis.summary


@pytest.mark.parametrize(
    ("line", "waiter", "silent"),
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
def test_a_timeout_names_its_waiter_and_whom_it_lacks(diagnosed, line, waiter, silent):
    diagnosis = diagnosed(line)
    assert (diagnosis.complaining_ranks, diagnosis.silent_ranks) == ((waiter,), (silent,))


def test_the_one_rank_that_does_not_complain_is_the_culprit(diagnosed):
    diagnosis = diagnosed("".join(f"[rank{r}]: DeepEP error: timeout (dispatch CPU)\n" for r in range(16) if r != 11))
    assert (diagnosis.silent_ranks, ids(diagnosis)[:2]) == ((11,), ["peer-never-signalled", "deadline-passed"])


@pytest.mark.parametrize(
    ("text", "waiter", "silent"),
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
def test_in_one_node_an_index_is_a_rank(diagnosed, text, waiter, silent):
    diagnosis = diagnosed(text)
    assert (diagnosis.complaining_ranks, diagnosis.silent_ranks) == ((waiter,), (silent,))


def test_a_servers_settings_are_no_timeout(diagnosed):
    text = "DeepEP MoE is enabled. dist_timeout=None\nDeepEP dispatch timeout is 100 s\nDeepEP timeout = 300\n"
    assert diagnosed(text).causes == ()


@pytest.mark.parametrize("sign", ["&lt;", "\\u003c"], ids=["html", "json"])
def test_a_condition_may_have_its_signs_escaped(diagnosed, sign):
    line = "2026-01-02T03:04:05Z 3: Assertion exception (/opt/a.hpp:7): layout.total_bytes {}= num_rdma_bytes"
    assert ids(diagnosed(line.format(sign))) == ["buffer-too-small"]


def test_a_warning_explains_only_what_it_could_cause(diagnosed):
    unknown, asserted = diagnosed(IBGDA + "ValueError: bad prompt"), diagnosed(IBGDA + "'num_topk <= kNumMaxTopK'")
    assert (unknown.verdict, ids(unknown), ids(asserted)) == ("unknown", [], ["topk-too-large"])
    assert [warning.id for warning in (*unknown.warnings, *asserted.warnings)] == ["ibgda-not-started"] * 2


def test_a_common_error_is_a_rules_only_in_the_librarys_own_frame(diagnosed):
    error = "ZeroDivisionError: float division by zero\n"
    frame = '  File "/opt/deep_ep/buffers/elastic.py", line 9, in hint\n    a / b\n'
    assert ids(diagnosed(frame + error)) == ["link-speed-unknown"]
    assert diagnosed(frame + "\n" * 20 + "Using DeepEP\n" + error).verdict == "unknown"


def test_an_unknown_error_comes_before_the_timeouts_that_follow_it(diagnosed):
    error = "[rank2]: KeyError: 'x'\n"
    others = "".join(f"[2026-01-01 10:00:00 DP{r} TP{r} EP{r}] {CPU_TIMEOUT}" for r in range(8) if r != 2)
    for text, where in ((error + others, "run.log:1"), (others + error, "run.log:8")):
        diagnosis = diagnosed(text)
        assert (ids(diagnosis)[0], diagnosis.causes[0].where, diagnosis.silent_ranks) == ("unknown-error", where, (2,))
    assert "unknown-error" not in ids(diagnosed("KeyError: 'survived'" + "\n" * 500 + others))


def test_a_benchmark_that_then_fails_is_not_healthy(diagnosed):
    diagnosis = diagnosed(low_latency_log(40, 70, ep=8) + "AssertionError: the difference is too large\n")
    assert (diagnosis.verdict, diagnosis.figures[0].measured) == ("unknown", 110)
    assert "run.log:17: AssertionError" in diagnosis.summary


def test_a_scenario_that_the_log_contradicts_gives_no_verdict(diagnosed):
    log = low_latency_log(40, 70, ep=8)
    diagnosis = diagnosed(log, ep=8, tokens=512)
    assert diagnosis.verdict == "unknown"
    assert "gives 128 tokens of hidden 7168 and top-8, and not 512" in diagnosis.notes[0]
    with pytest.raises(epsim.InputError, match="ep = 4: the log has a result of rank 7"):
        diagnosed(log, ep=4)
    with pytest.raises(epsim.InputError, match=r"run\.log:1: a result is cut short"):
        diagnosed(log[:60])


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
def test_a_simulated_failures_log_leads_to_its_cause(diagnosed, keys, cause):
    result = run(**{"ep": 16, "tokens": 16} | keys)
    banner = f"NVSHMEM v{keys.get('nvshmem', '3.4.5')}\n"
    assert cause in ids(diagnosed(banner + "".join(f"{f.signature}\n" for f in result.findings) + TRAP))[:2]


def test_a_silent_hang_is_found_from_its_scenario(tmp_path):
    (log := tmp_path / "run.log").write_text("NCCL INFO GIN/GDAKI: device mlx5_0 preHopper=0 dataDirectNic=0 mcst=0\n")
    assert "NCCL_GDAKI_FORCE_MCST" in diagnose([log]).notes[0]
    arguments = ["diagnose", str(log), "--scenario", "doorbell/nccl_versions", "--case", "nccl_2.32.3", "--json"]
    printed = CliRunner().invoke(app, arguments)
    report = json.loads(printed.stdout)
    assert (printed.exit_code, report["format"], report["causes"][0]["id"]) == (1, 1, "doorbell-not-rung")
    assert report["causes"][0].keys() >= {"id", "severity", "message", "signature", "fix"}


def simulated_log(mode, **keys):
    keys = {"ep": 16, "mode": mode, "tokens": 512 if mode == "normal" else 128} | BENCHMARK | keys
    if mode == "normal":
        keys = {"options": {"num_sms": 24}} | keys
    dispatch, combine = run(**keys).phases.values()
    if mode == "normal":
        times = [(phase.time_us - phase.kernel_us, phase.kernel_us) for phase in (dispatch, combine)]
        return internode_log(*times, tokens=512, sms=keys["options"]["num_sms"])
    joint_us = dispatch.time_us + combine.time_us
    return low_latency_log(dispatch.kernel_us, combine.kernel_us, ep=keys["ep"], joint_us=joint_us)


@pytest.mark.parametrize(
    ("mode", "keys", "cause"),
    [
        ("low_latency", {"nics_per_node": 2, "seed": 7}, "shared-nic"),
        ("low_latency", {"nic_gbit": 100, "seed": 7}, "lower-link-rate"),
        ("low_latency", {"fault": [{"kind": "slow_link", "link": "node1/nic3", "factor": 4}]}, "lower-link-rate"),
        ("low_latency", {"network_routing": "ecmp", "ecmp_seed": 11}, "ecmp-collisions"),
        ("low_latency", {"fault": [{"kind": "delay_rank", "rank": 9, "time_us": 300}]}, "late-rank"),
        ("normal", {"fault": [{"kind": "delay_rank", "rank": 9, "time_us": 900}]}, "late-rank"),
        ("normal", {"options": {"num_sms": 4}}, "too-few-sms"),
    ],
)
def test_a_simulated_slow_cluster_has_its_cause_among_the_first_two(diagnosed, mode, keys, cause):
    diagnosis = diagnosed(simulated_log(mode, **keys), topology="h100-ib")
    assert diagnosis.verdict == "slow"
    assert cause in ids(diagnosis)[:2]


def test_a_published_figure_is_healthy_and_its_range_is_in_its_own_units(diagnosed):
    # DeepEP's README: EP32 on H800, 155 us and 273 us.
    diagnosis = diagnosed(low_latency_log(155, 273, ep=32), topology="h800-ib")
    assert (diagnosis.verdict, diagnosis.assumed["workload.ep"], diagnosis.assumed["workload.tokens"]) == (
        "healthy",
        32,
        128,
    )
    time, rate = (figure for figure in diagnosis.figures if figure.name == "combine")
    assert (rate.unit, rate.expected) == ("GB/s", pytest.approx(1014 * 14336 / time.expected / 1000, rel=0.001))
    assert rate.range[0] < rate.measured < rate.range[1]


def test_a_log_that_prints_no_time_is_judged_by_its_bandwidth(diagnosed):
    line = "[tuning] Best dispatch (BF16): SMs 24, NVL chunk 8, 320.00 GB/s (NVL)"
    assert diagnosed(line).figures[0].measured == pytest.approx(4096 * 5.29 * 14336 / 320_000, rel=0.01)


def test_a_log_feeds_a_calibration(tmp_path):
    (log := tmp_path / "run.log").write_text(low_latency_log(50, 90, ep=8))
    fitted = tmp_path / "ours.json"
    assert CliRunner().invoke(app, ["calibrate", str(log), "--topology", "h100-ib", "-o", str(fitted)]).exit_code == 0
    before, after = (run(ep=8, calibration=name, **BENCHMARK).phases["combine"].kernel_us for name in (None, fitted))
    assert abs(after - 90) < abs(before - 90) / 2


_WORDS = [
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


@given(st.lists(st.sampled_from(_WORDS) | st.text(max_size=3), min_size=1))
def test_any_text_is_diagnosed_or_refused(diagnosed, pieces):
    try:
        diagnosis = diagnosed("".join(pieces))
    except epsim.InputError as error:
        assert "run.log" in str(error)  # noqa: PT017
    else:
        assert (diagnosis.verdict == "failed") == bool(diagnosis.causes)


def test_a_run_at_half_speed_inside_a_wide_range_is_not_called_healthy(tmp_path):
    phases = run(topology="h20-roce", ep=16, routing="uniform").phases
    log = tmp_path / "bench.log"
    log.write_text(low_latency_log(*(1.8 * phase.kernel_us for phase in phases.values()), ep=16))
    found = diagnose([log], epsim.Scenario(cluster={"topology": "h20-roce"}))
    assert found.verdict == "unknown"
    assert {cause.id for cause in found.causes[:2]} == {"shared-nic", "lower-link-rate"}
    assert diagnose([log]).evidence == "extrapolated"  # Its hardware is then a guess.
