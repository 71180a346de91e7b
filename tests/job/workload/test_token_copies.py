"""Tests the copies of tokens, and that sharing an id among those of one pair of ranks changes no result."""

import numpy as np
import pytest

from epsim._util import arrays
from epsim.job.workload.expert_balancing import logical_to_physical
from epsim.job.workload.token_copies import TokenCopies, make_deduplicated_copies
from epsim.libraries.mori import buffer_layout
from tests.helpers import job, run


@pytest.mark.parametrize("elements_per_slice", [7, 70, 700])
def test_deduplicated_copies_are_those_of_a_loop_over_the_tokens(monkeypatch, elements_per_slice):
    monkeypatch.setattr(arrays, "_ELEMENTS_PER_SLICE", elements_per_slice)
    selected = np.random.default_rng(0).integers(12, size=(4, 10, 3), dtype=np.int16)
    pairs = [
        (source, target)
        for source, tokens in enumerate((selected // 3).tolist())
        for targets in tokens
        for target in dict.fromkeys(targets)
    ]
    copies = make_deduplicated_copies(selected, 3)
    assert [*zip(copies.source, copies.target, strict=True)] == pairs
    assert copies.held_by[2].tolist() == [n for n, (_, target) in enumerate(pairs) if target == 2]
    counts = [[pairs.count((source, target)) for target in range(4)] for source in range(4)]
    assert copies.counts.tolist() == copies.by_pair.counts.tolist() == counts


def test_replicas_take_turns_across_blocks(monkeypatch):
    monkeypatch.setattr(arrays, "_ELEMENTS_PER_SLICE", 2)
    physical = logical_to_physical(np.array([0, 1, 0, 0, 1, 0, 0], np.int16), np.array([0, 1, 0, 0]))
    assert physical.tolist() == [0, 1, 2, 3, 1, 0, 2]


LATE_DATA = [{"kind": "reorder", "rank": 1, "call": "combine", "time_us": 1e5}]


@pytest.mark.parametrize(
    ("keys", "outcome"),
    [
        ({"library": "deepep-v1"}, "ok"),
        ({"library": "hybrid-ep"}, "ok"),
        ({"library": "nccl-ep"}, "ok"),
        ({"library": "deepep-v2"}, "ok"),
        ({"library": "deepep-v2", "ep": 8, "fault": LATE_DATA}, "corrupt"),
        ({"library": "nccl", "fault": LATE_DATA}, "corrupt"),
        ({"library": "trtllm", "topology": "nvl72", "mode": None, "fault": LATE_DATA}, "corrupt"),
        ({"library": "mori", "topology": "mi300x-roce", "ep": 8, "fault": LATE_DATA}, "corrupt"),
        ({"library": "mori", "topology": "mi300x-roce", "tokens": 600, "fault": LATE_DATA}, "corrupt"),
    ],
)
def test_shared_ids_give_the_result_of_an_id_per_copy(monkeypatch, keys, outcome):
    keys = {"ep": 16, "tokens": 64, "mode": "normal"} | keys
    shared = run(**keys)
    monkeypatch.setattr(TokenCopies, "by_pair", property(lambda copies: copies))
    monkeypatch.setattr(buffer_layout, "needs_slots", lambda *_: True)
    assert shared == run(**keys)
    assert shared.outcome == outcome


def test_a_users_protocol_gets_64_bit_arrays_in_which_its_products_cannot_overflow():
    routing = job(ep=2, tokens=8, experts=16384, groups=1).routing
    given = [routing.topk_idx, routing.expert_ranks, routing.node_counts(2)]
    for copies in (routing.per_selection, routing.per_rank):
        given += [copies.source, copies.target, copies.ids, copies.counts, *copies.sent_by, *copies.held_by]
    assert {array.dtype for array in given} == {np.dtype(np.int64)}
