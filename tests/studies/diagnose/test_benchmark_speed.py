"""Diagnosing a benchmark's speed from its log."""

import pytest
from typer.testing import CliRunner

import epsim
from epsim.cli import app
from epsim.studies.diagnose import diagnose
from tests.helpers import run
from tests.inputs.readers.samples import internode_log, low_latency_log

BENCHMARK_KEYS = {"routing": "uniform", "cached_handle": True}


def cause_ids(diagnosis):
    return [cause.id for cause in diagnosis.causes]


def test_a_benchmark_that_then_fails_is_not_healthy(diagnose_text):
    diagnosis = diagnose_text(low_latency_log(40, 70, ep=8) + "AssertionError: the difference is too large\n")
    assert (diagnosis.verdict, diagnosis.figures[0].measured) == ("unknown", 110)
    assert "run.log:17: AssertionError" in diagnosis.summary


def test_a_scenario_that_the_log_contradicts_gives_an_unknown_verdict_or_an_error(diagnose_text):
    log = low_latency_log(40, 70, ep=8)
    diagnosis = diagnose_text(log, ep=8, tokens=512)
    assert diagnosis.verdict == "unknown"
    assert "gives 128 tokens of hidden 7168 and top-8, and not 512" in diagnosis.notes[0]
    with pytest.raises(epsim.InputError, match="ep = 4: the log has a result of rank 7"):
        diagnose_text(log, ep=4)
    with pytest.raises(epsim.InputError, match=r"run\.log:1: a result is cut short"):
        diagnose_text(log[:60])


def simulated_log(mode, **keys):
    keys = {"ep": 16, "mode": mode, "tokens": 512 if mode == "normal" else 128} | BENCHMARK_KEYS | keys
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
def test_a_simulated_slow_cluster_has_its_cause_among_the_first_two(diagnose_text, mode, keys, cause):
    diagnosis = diagnose_text(simulated_log(mode, **keys), topology="h100-ib")
    # These collisions add about a quarter, which is at the edge of a new cluster's range.
    assert diagnosis.verdict in (("slow", "unknown") if cause == "ecmp-collisions" else ("slow",))
    assert cause in cause_ids(diagnosis)[:2]


def test_a_published_figure_is_healthy_and_its_range_is_in_its_own_units(diagnose_text):
    # DeepEP's README gives 155 us and 273 us for EP32 on H800.
    diagnosis = diagnose_text(low_latency_log(155, 273, ep=32), topology="h800-ib")
    assert (diagnosis.verdict, diagnosis.assumed["workload.ep"], diagnosis.assumed["workload.tokens"]) == (
        "healthy",
        32,
        128,
    )
    time, rate = (figure for figure in diagnosis.figures if figure.name == "combine")
    assert (rate.unit, rate.expected) == ("GB/s", pytest.approx(1014 * 14336 / time.expected / 1000, rel=0.001))
    assert rate.range[0] < rate.measured < rate.range[1]


def test_a_log_that_prints_no_time_is_judged_by_its_bandwidth(diagnose_text):
    line = "[tuning] Best dispatch (BF16): SMs 24, NVL chunk 8, 320.00 GB/s (NVL)"
    assert diagnose_text(line).figures[0].measured == pytest.approx(4096 * 5.29 * 14336 / 320_000, rel=0.01)


def test_a_benchmark_log_can_be_used_to_calibrate(tmp_path):
    (log := tmp_path / "run.log").write_text(low_latency_log(50, 90, ep=8))
    fitted = tmp_path / "ours.json"
    assert CliRunner().invoke(app, ["calibrate", str(log), "--topology", "h100-ib", "-o", str(fitted)]).exit_code == 0
    before, after = (
        run(ep=8, calibration=name, **BENCHMARK_KEYS).phases["combine"].kernel_us for name in (None, fitted)
    )
    assert abs(after - 90) < abs(before - 90) / 2


def test_a_run_at_half_speed_inside_a_wide_range_is_not_called_healthy(tmp_path):
    phases = run(topology="h20-roce", oversubscription=1.01, ep=16, routing="uniform").phases
    log = tmp_path / "bench.log"
    log.write_text(low_latency_log(*(1.8 * phase.kernel_us for phase in phases.values()), ep=16))
    diagnosis = diagnose([log], epsim.Scenario(cluster={"topology": "h20-roce", "oversubscription": 1.01}))
    assert diagnosis.verdict == "unknown"
    assert {cause.id for cause in diagnosis.causes[:2]} == {"shared-nic", "lower-link-rate"}
    assert diagnose([log]).evidence == "extrapolated"  # Without a topology, the hardware is assumed.
