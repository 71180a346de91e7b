"""A hang that is looked up says so and gives its source. A hang that is simulated does neither."""

import pytest

from epsim.protocol import Barrier, Launch, Signal, SyncRoles, Wait
from tests.engine.toy_pipelines import on_both_ring_models, rdma_stage, run_pipeline
from tests.helpers import play, run, toy_world

NOTICE = "This is a known failure that epsim looks up and does not simulate"


def only_finding(record, finding_id):
    assert (record.outcome, [finding.id for finding in record.findings]) == ("hang", [finding_id])
    return record.findings[0]


def assert_simulated(finding):
    assert "known failure" not in finding.message
    assert (finding.source, finding.inferred) == ("", False)


def forwarding_stages(*, workers, first_capacity=40, second_capacity=40):
    """Returns two stages with chunks of 10 tokens. The second has `workers` warps."""
    return [
        rdma_stage(0, 1, chunk=10, capacity=first_capacity),
        rdma_stage(1, 2, chunk=10, capacity=second_capacity, workers=workers),
    ]


def test_a_barrier_with_peer_atomics_and_no_nvlink_is_a_known_failure():
    result = run(topology="l20-pcie", mode="normal", ep=8, tokens=8)
    finding = result.findings[0]
    assert (result.outcome, finding.id, finding.inferred) == ("timeout", "peer-atomic-lost", True)
    assert finding.message.splitlines() == [
        "the NVLink barrier adds to peers' memory atomically, but ranks 0 and 1 are joined by PCIe, which has no native"
        " atomics. Sooner or later an update is lost, and the count never completes",
        "Stuck on this in dispatch: 8 ranks (0, 1, 2, 3, ...).",
        f"{NOTICE}.",
    ]
    assert "DeepEP issue 7" in finding.source


def test_the_same_barrier_passes_over_nvlink():
    assert run(topology="h100-ib", mode="normal", ep=8, tokens=8).outcome == "ok"


def test_a_barrier_without_peer_atomics_needs_no_nvlink(world):
    assert play(world, *[[Barrier("entry", range(3))]] * 3).outcome == "ok"


def test_a_barrier_that_a_rank_never_enters_is_not_a_known_failure(world):
    barrier = Barrier("entry", range(3), peer_atomics=True)
    assert_simulated(only_finding(play(world, [barrier], [barrier]), "peer-never-signalled"))


@on_both_ring_models
def test_more_warps_than_tokens_per_chunk_is_a_known_failure(by_chunk):
    finding = only_finding(run_pipeline(by_chunk, forwarding_stages(workers=11)), "credit-starved")
    lines = finding.message.splitlines()
    assert lines[0] == "ring from rank 0 to rank 1: the sender needs 10 free slots, and has credit for 0 of 40"
    assert lines[-1].startswith(NOTICE)
    assert "DeepEP PR 317" in finding.source
    assert not finding.inferred


@on_both_ring_models
@pytest.mark.parametrize("settings", [{"workers": 10}, {"workers": 11, "first_capacity": 100}], ids=str)
def test_a_pipeline_finishes_if_no_warp_is_idle_or_the_ring_never_fills(by_chunk, settings):
    assert run_pipeline(by_chunk, forwarding_stages(**settings)).outcome == "ok"


@on_both_ring_models
@pytest.mark.parametrize("workers", [1, 11])
@pytest.mark.parametrize("small_ring", ["first_capacity", "second_capacity"])
def test_a_ring_smaller_than_a_chunk_is_not_a_known_failure(by_chunk, workers, small_ring):
    record = run_pipeline(by_chunk, forwarding_stages(workers=workers, **{small_ring: 9}))
    assert_simulated(only_finding(record, "credit-starved"))


@pytest.mark.parametrize(("num_warps", "outcome"), [(3, "ok"), (4, "hang")])
def test_the_idle_warp_rule_agrees_with_warps_that_are_simulated_as_roles(num_warps, outcome):
    """Chunks have 3 tokens, and the ring has 6 slots. The head is the lowest position of any forwarder warp."""
    chunk, capacity, total, world = 3, 6, 12, toy_world(2)
    qps, tail, head = world.queue_pairs(), world.flags("tail", [0]), world.flags("head", [1])
    positions = world.flags("positions", [1] * num_warps)

    def sender():
        for sent in range(0, total, chunk):
            yield Wait(head, at_least=max(sent + chunk - capacity, 0))
            yield Signal(qps, 1, tail, 0, add=chunk)

    def warp(number):
        position = 0
        for start in range(0, total, chunk):
            for token in range(start + number, start + chunk, num_warps):
                yield Wait(tail, at_least=token + 1)
                yield Signal(qps, 1, positions, number, add=token + 1 - position)
                position = token + 1
        yield SyncRoles("last chunk", num_roles=num_warps)
        yield Signal(qps, 1, positions, number, add=total - position)

    def coordinator():
        for returned in range(total):
            yield Wait(positions, at_least=returned + 1)
            yield Signal(qps, 0, head, 0)

    record = play(world, sender(), [Launch("combine", [*map(warp, range(num_warps)), coordinator()])])
    stages = [rdma_stage(0, 1, chunk=chunk, capacity=capacity), rdma_stage(1, 2, chunk=chunk, workers=num_warps)]
    assert record.outcome == run_pipeline(False, stages).outcome == outcome
