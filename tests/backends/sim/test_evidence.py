"""The label and the range of a predicted time."""

import math

import pytest

from epsim.backends.sim.evidence import judge_trust
from epsim.backends.sim.nearest_measurements import Nearness, RunSetup, find_nearness
from epsim.backends.sim.unmeasured_effects import UnmeasuredEffect
from epsim.formats.calibration import Coverage, RangeModel, shipped_calibration
from tests.helpers import run

KIND = "direct normal on Hopper across a network"
SERIES = Coverage(kind=KIND, networks=("infiniband",), spans={"ep": (16, 16), "tokens": (64, 1024)}, error=0.1)


def setup(architecture="Hopper", network="infiniband", **quantities):
    quantities = {"ep": 16, "tokens": 128} | quantities
    return RunSetup("direct", "normal", architecture, "across a network", network, network, quantities)


def width(**keys):
    low_us, high_us = run(**keys).phases["combine"].range_us
    return high_us / low_us


@pytest.mark.parametrize(
    ("changes", "distance", "is_measured"),
    [
        ({}, 0, True),
        ({"ep": 32, "tokens": 2048}, 0.5 + 0.2, True),
        ({"ep": 64}, 2 * 0.5, False),
        ({"network": "roce"}, 0.5, False),
        ({"network": "efa"}, 2, False),
        ({"architecture": "Blackwell"}, 1, False),
    ],
)
def test_the_distance_adds_up_over_what_differs_from_the_nearest_series(changes, distance, is_measured):
    nearness = find_nearness(setup(**changes), [SERIES])
    assert (nearness.distance, not nearness.gaps) == (pytest.approx(distance), is_measured)


def test_one_series_must_be_near_in_every_quantity():
    wide_and_small = SERIES.model_copy(update={"spans": {"ep": (256, 256), "tokens": (1, 8)}})
    assert find_nearness(setup(ep=256, tokens=1024), [SERIES, wide_and_small]).gaps


def test_an_unmeasured_effect_adds_to_the_range_as_an_independent_error():
    model = RangeModel(base=0.1, per_distance=0.05, per_nearby_error=1)
    trust = judge_trust(Nearness(2, 0.1, ()), [UnmeasuredEffect("why", 1, math.exp(0.4))], model)
    assert (math.log(trust.faster), math.log(trust.slower)) == pytest.approx((0.3, 0.5))
    assert trust.evidence == "extrapolated"


def test_a_time_beside_measurements_that_the_model_misses_is_not_calibrated():
    model = RangeModel(base=0.1, per_distance=0, per_nearby_error=2)
    labels = [judge_trust(Nearness(0, error, ()), [], model).evidence for error in (0.05, 0.3)]
    assert labels == ["calibrated", "extrapolated"]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"topology": "l40s-pcie", "library": "nccl"}, "hosts differ widely"),
        ({"topology": "h100-no-nic", "library": "nccl", "ep": 16}, "rate of TCP"),
        ({"topology": "a100-ib", "mode": "normal"}, "on Ampere"),
        ({"routing": "skewed"}, "skewed"),
        ({"mode": "normal", "ranks_per_gpu": 2}, "with shared GPUs"),
        ({"mode": "normal", "tokens": 4}, "the host's time"),
        ({"ep": 2, "ranks_per_gpu": 2}, "too short"),
        (
            {"topology": "nvl72", "library": "hybrid-ep", "mode": "normal", "ep": 144, "experts": 288},
            "across a network",
        ),
        # This mode sends through the NICs although one NVLink domain holds every rank.
        ({"topology": "nvl72", "mode": "normal", "ep": 16, "nic_gbit": 25}, "on efa only"),
        ({"topology": "h20-roce", "ep": 16}, "infiniband only"),
        ({"nic_gbit": 100, "ep": 16}, "NIC Gb/s per GPU is 100"),
        (
            {"network": "roce", "ep": 128, "tokens": 32, "routing": "uniform"},
            "could dominate",
        ),
        ({"oversubscription": 2, "ep": 16}, "congestion control"),
    ],
)
def test_a_time_far_from_any_measurement_is_extrapolated_with_the_reason(keys, reason):
    result = run(**{"ep": 8, "tokens": 64} | keys)
    assert (result.outcome, result.evidence) == ("ok", "extrapolated")
    assert reason in " ".join(result.evidence_notes)


def test_a_time_near_measurements_has_a_narrow_range_that_holds_the_published_time():
    result = run(topology="h800-ib", ep=64)
    low_us, high_us = result.phases["dispatch"].range_us
    assert result.evidence == "calibrated"
    assert low_us < 173 < high_us < 1.6 * low_us


def test_the_range_grows_with_the_distance_from_the_measurements():
    widths = [width(ep=16, nic_gbit=nic_gbit) for nic_gbit in (400, 100, 25)]
    assert widths[0] < widths[1] < widths[2]


def test_redundant_experts_widen_the_range_by_little_and_heavy_skew_by_more():
    plain, redundant = width(topology="h200-ib", ep=32), width(topology="h200-ib", ep=32, redundant_experts=32)
    assert plain < redundant < 1.1 * plain < width(topology="h200-ib", ep=32, skew=2)


def test_the_shipped_calibration_meets_its_stated_targets():
    calibration = shipped_calibration()
    assert {label: check.held >= 0.85 for label, check in calibration.range_checks["team"].items()} == {
        "calibrated": True,
        "extrapolated": True,
    }
    published, more = (calibration.tables_series_left_out[name] for name in ("published.csv", "more.csv"))
    assert (published["all"].rows, more["all"].rows) == (917, 388)
    assert published["all"].median <= 0.05
    assert published["all"].p90 <= 0.14
    assert more["all"].median <= 0.1
    assert more["all"].p90 <= 0.3
    assert max(errors.median for errors in more.values()) <= 0.2
