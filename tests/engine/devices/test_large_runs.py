"""Holds the ways in which a large timed run saves work to a run that uses none of them."""

import pytest

import epsim
from epsim.engine.devices import network, timed_queues
from tests.helpers import scenario

JOBS = [
    {"library": "deepep-v1", "mode": "low_latency", "calls": ["dispatch", "combine"] * 2},
    {"library": "nccl", "mode": "normal", "topology": "l20-pcie"},
    {"library": "deepep-v1", "mode": "normal"},
    {"library": "nccl", "mode": "normal"},
    {"library": "nccl-ep", "mode": "low_latency", "topology": "nvl72"},
    {"library": "pplx", "mode": "low_latency", "topology": "aws-p5en"},
    {"library": "uccl-ep", "mode": "low_latency", "topology": "aws-p5en"},
    {"library": "deepep-v2", "mode": "engram", "version": "2.1.0"},
]


@pytest.mark.parametrize("keys", JOBS, ids=lambda keys: "-".join(map(str, [*keys.values()][:3])))
def test_blocks_of_ranks_and_halves_of_routes_change_no_result(keys, monkeypatch):
    def run(pairs_per_block, min_flows):
        monkeypatch.setattr(timed_queues, "_PAIRS_PER_BLOCK", pairs_per_block)
        monkeypatch.setattr(network, "_MIN_FLOWS_TO_SHORTEN", min_flows)
        return epsim.run(scenario(**keys, ep=16, tokens=20))

    plain, fast = run(10**9, 10**9), run(48, 1)
    assert (fast.outcome, fast.findings) == (plain.outcome, plain.findings)
    assert plain.phases
    for name, phase in plain.phases.items():
        assert fast.phases[name].time_us == pytest.approx(phase.time_us, rel=1e-9)
        assert fast.phases[name].bottleneck == phase.bottleneck
