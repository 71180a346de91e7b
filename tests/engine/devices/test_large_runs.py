"""Holds the ways in which a large timed run saves work to a run that uses none of them."""

import numpy as np
import pytest

import epsim
from epsim._util import arrays
from epsim.engine.devices import network, timed_queues, unsent_requests
from epsim.fabric import flow_paths
from epsim.protocol import Call, Protocol, Signal, Wait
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
def test_blocks_halves_of_routes_runs_and_narrow_integers_change_no_result(keys, monkeypatch):
    def run(pairs_per_block, threshold):
        monkeypatch.setattr(timed_queues, "_PAIRS_PER_BLOCK", pairs_per_block)
        monkeypatch.setattr(network, "_MIN_FLOWS_TO_SHORTEN", threshold)
        monkeypatch.setattr(flow_paths, "_MIN_FLOWS_FOR_RUNS", threshold)
        monkeypatch.setattr(flow_paths, "_MIN_MEAN_RUN", threshold)
        monkeypatch.setattr(arrays, "_MIN_SIZE_TO_NARROW", threshold)
        return epsim.run(scenario(**keys, ep=16, tokens=40))

    plain, fast = run(10**9, 10**9), run(48, 1)
    assert (fast.outcome, fast.findings) == (plain.outcome, plain.findings)
    assert plain.phases
    for name, phase in plain.phases.items():
        assert fast.phases[name].time_us == pytest.approx(phase.time_us, rel=1e-9)
        assert fast.phases[name].bottleneck == phase.bottleneck


@pytest.mark.parametrize(("value", "bits"), [(127, 8), (128, 16), (-128, 8), (-129, 16), (2**31 - 1, 32), (2**31, 64)])
def test_a_narrowed_array_keeps_its_values_in_the_fewest_signed_bits(value, bits):
    narrow = arrays.narrowed(np.full(2**14, value))
    assert (narrow[0], narrow.dtype) == (value, np.dtype(f"int{bits}"))


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"skew": 1},
        {"features": {"ring_last_get": True}},
        {"fault": [{"kind": "drop_doorbell", "rank": 1}]},
    ],
    ids=["uniform", "skewed", "two verbs", "stuck"],
)
def test_parking_the_requests_that_lack_a_slot_changes_no_result(keys, monkeypatch):
    def run(requests_per_block):
        monkeypatch.setattr(timed_queues, "_REQUESTS_PER_BLOCK", requests_per_block)
        gets = {"mode": "engram", "version": "2.1.0", "ep": 4, "tokens": 512, "entries_per_token": 40}
        return epsim.run(scenario(**gets, **keys, options={"num_qps": 1}))

    fast = run(1)
    monkeypatch.setattr(unsent_requests.UnsentRequests, "_park", lambda *_: None)
    plain = run(10**9)
    assert plain.outcome == ("hang" if "fault" in keys else "ok")
    assert (fast.outcome, fast.findings, fast.blocked) == (plain.outcome, plain.findings, plain.blocked)
    assert (fast.phases["fetch"].time_us or 0) == pytest.approx(plain.phases["fetch"].time_us or 0, rel=1e-9)


def test_a_program_may_change_its_array_as_soon_as_it_has_posted_it():
    def protocol(job, world):
        qps, flags = world.queue_pairs(), world.flags("ready", writers=[0, 1])

        def dispatch(rank):
            words = np.array([rank, rank])
            yield Signal(qps, np.array([0, 1]), flags, words)
            words[:] = 0
            yield Wait(flags)

        return Protocol([Call("dispatch", dispatch)])

    assert epsim.run(scenario(ep=2, tokens=1), protocol=protocol).outcome == "ok"
