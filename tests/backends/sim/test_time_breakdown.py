"""The parts of a predicted time, against hand arithmetic on the constants."""

from dataclasses import astuple

import pytest

from epsim.backends.sim.time_breakdown import time_breakdown
from epsim.formats.calibration import shipped_calibration
from tests.helpers import job, run

CONSTANTS = shipped_calibration().constants


@pytest.mark.parametrize(
    "keys",
    [
        {"library": "deepep-v1", "mode": "low_latency"},
        {"library": "deepep-v1", "mode": "normal"},
        {"library": "deepep-v2"},
        {"library": "hybrid-ep"},
        {"library": "nccl"},
        {"library": "trtllm", "topology": "nvl72"},
        {"mode": "engram"},
    ],
    ids=str,
)
def test_the_parts_add_up_to_the_predicted_time(keys):
    keys = {"ep": 16, "tokens": 64} | keys
    parts = {name: astuple(each) for name, each in time_breakdown(job(**keys)).items()}
    assert min(map(min, parts.values())) >= 0
    totals_us = {name: phase.time_us for name, phase in run(**keys).phases.items()}
    assert {name: sum(times_us) for name, times_us in parts.items()} == pytest.approx(totals_us)


def test_the_empirical_part_is_the_sum_of_the_fitted_delays():
    """With 32 ranks in 4 domains, the two logarithms are 5 and 2."""
    expected_us = 5 * CONSTANTS["gpu.straggle_us.hopper"] + 2 * CONSTANTS["hybrid-ep.domains_us"]
    expected_us += CONSTANTS["hybrid-ep.call_us"] + CONSTANTS["hybrid-ep.rdma_start_us"]
    parts = time_breakdown(job(library="hybrid-ep", ep=32, tokens=128))
    assert parts["dispatch"].empirical_us == pytest.approx(expected_us, rel=0.01)


def test_the_wire_part_is_the_bytes_over_the_rate_of_the_nic():
    """Each of two ranks returns 128 x 4 rows of 14,336 bytes to the other, over a NIC of 400 Gb/s."""
    parts = time_breakdown(job(library="nccl", ep=2, gpus_per_node=1, nics_per_node=1, tokens=128, routing="balanced"))
    expected_us = 128 * 4 * 14336 / (50e3 * CONSTANTS["network.efficiency"])
    assert parts["combine"].wire_us == pytest.approx(expected_us)


def test_a_late_rank_adds_waiting_and_nothing_else():
    late = [{"kind": "delay_rank", "rank": 1, "time_us": 1000}]
    before, after = (time_breakdown(job(ep=8, fault=fault))["dispatch"] for fault in ([], late))
    assert after.waiting_us == pytest.approx(1000, rel=0.02)
    assert (after.wire_us, after.empirical_us) == pytest.approx((before.wire_us, before.empirical_us), rel=0.01)


def test_fewer_sms_add_to_the_sm_part_and_not_to_the_wire():
    many, few = (time_breakdown(job(ep=8, mode="normal", options={"num_sms": n}))["dispatch"] for n in (24, 4))
    assert few.wire_us == pytest.approx(many.wire_us)
    assert few.sm_us > few.wire_us > many.sm_us


@pytest.mark.parametrize(
    ("arguments", "is_split"),
    [([], False), (["-v"], True), (["-v", "--set", 'workload.calls=["dispatch", "combine"]'], False)],
)
def test_verbose_output_shows_the_parts_unless_calls_overlap(epsim, arguments, is_split):
    status, output, _ = epsim("run", "--topology", "h100-ib", "--model", "deepseek-v3", "--ep", "8", *arguments)
    assert (status, "wire SM waiting empirical" in " ".join(output.split())) == (0, is_split)
