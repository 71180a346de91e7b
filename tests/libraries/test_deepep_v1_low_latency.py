"""DeepEP V1's low-latency program: its times, its hangs and its buffer size."""

from dataclasses import replace

import pytest

from epsim.backends.sim.predict import predict
from epsim.engine.verbs import Signal, Wait
from epsim.engine.world import World
from tests.helpers import fatal, job, run


def predict_with_rewrite(rewrite, **keys):
    resolved = job(mode="low_latency", ep=16, **keys)
    return predict(resolved, World(resolved, rewrite=rewrite))


def drop_last_doorbell_of_rank_3(rank, verb):
    is_last_signal = rank == 3 and isinstance(verb, Signal) and verb.flags.name == "signals 1"
    return replace(verb, ring=False) if is_last_signal else verb


def test_h800_at_ep64_is_near_deepeps_published_times():
    # The calibration was fitted to these times, so this guards against regressions and does not measure accuracy.
    phases = run(topology="h800-ib", mode="low_latency", ep=64, tokens=128).phases
    assert phases["dispatch"].kernel_us == pytest.approx(173, rel=0.2)
    assert phases["combine"].kernel_us == pytest.approx(314, rel=0.2)
    assert all("/nic" in phase.bottleneck for phase in phases.values())


@pytest.mark.parametrize(("version", "outcome"), [("1.2.1", "hang"), ("2.1.0", "timeout")])
def test_the_engine_finds_a_doorbell_removed_from_the_last_signal(version, outcome):
    result = predict_with_rewrite(drop_last_doorbell_of_rank_3, version=version)
    assert (result.outcome, fatal(result)) == (outcome, ["doorbell-not-rung"])
    lines = result.findings[0].message.splitlines()
    assert lines[0].startswith("rank 3, QP 0 to rank 8: ")
    # Stores over NVLink need no doorbell, so only the other node waits.
    assert lines[-1] == "Stuck on this in combine: 8 ranks (8, 9, 10, 11, ...)."
    assert result.phases["dispatch"].time_us > 0
    assert result.phases["combine"].time_us is None


def test_a_timeout_prints_deepeps_line():
    signature = predict_with_rewrite(drop_last_doorbell_of_rank_3).findings[0].signature
    assert signature == "Warning: DeepEP timeout for combine receive, rank 8, local_expert_idx 0, src_rank 3"


def test_reading_without_waiting_is_corrupt():
    assert (
        predict_with_rewrite(lambda rank, verb: None if rank == 5 and isinstance(verb, Wait) else verb).outcome
        == "corrupt"
    )


def test_the_same_seed_gives_the_same_result():
    assert run(ep=16, seed=1) == run(ep=16, seed=1)
    assert run(ep=16, seed=1).phases != run(ep=16, seed=2).phases


@pytest.mark.parametrize(
    ("max_tokens", "hidden", "experts", "hint"),
    [
        (128, 7168, 288, 2146961792),
        (128, 7168, 256, 1908410496),
        (256, 4096, 128, 1090520192),
        (64, 2048, 64, 68158080),
        (511, 7168, 256, 7618726016),
        (2048, 7168, 288, 34351352192),
    ],
)
def test_buffer_equals_deepeps_size_hint(max_tokens, hidden, experts, hint):
    assert run(ep=8, tokens=4, max_tokens=max_tokens, hidden=hidden, experts=experts).buffer_bytes == hint


def test_nvl72_crosses_trays_by_nvlink_unless_mnnvl_is_off():
    assert "/nic" not in run(topology="nvl72", ep=16).phases["combine"].bottleneck
    assert "/nic" in run(topology="nvl72", ep=16, options={"allow_mnnvl": False}).phases["combine"].bottleneck
