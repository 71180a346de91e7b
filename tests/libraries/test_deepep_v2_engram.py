"""DeepEP 2.5's Engram fetch: how it posts, its defaults, and that only its Engram fetch is modelled."""

import numpy as np
import pytest

from epsim.libraries.deepep_v2 import engram_batches, engram_fetch
from tests.helpers import job, run
from tests.libraries.rule_boundaries import cluster

ENGRAM = {"mode": "engram", "hidden": 128, "version": "2.5.0"}


def post_warp_by_warp(peers, *, num_peers, num_contexts, num_warps, tokens, entries_per_token, flush_depth):
    """Follows each warp of `engram_fetch_impl`. Returns each get's context, batch number and whether it rings."""
    posted, num_tiles, tile_gets = {}, -(-tokens // 32), 32 * entries_per_token

    def tiles_of(warp):
        return range(warp // num_peers, num_tiles, len(range(warp % num_peers, num_warps, num_peers)))

    for warp in filter(tiles_of, range(num_warps)):
        qp = warp % (num_peers * num_contexts)
        threshold = max(flush_depth // sum(map(bool, map(tiles_of, range(qp, num_warps, num_peers * num_contexts)))), 1)
        pending, num_issued = [], 0
        for get in (get for tile in tiles_of(warp) for get in range(tile * tile_gets, (tile + 1) * tile_gets)):
            pending += [get] * (get < len(peers) and int(peers[get] == warp % num_peers))
            if len(pending) > 32:
                rings = num_issued % threshold + 32 >= threshold
                posted |= dict.fromkeys(pending[:32], (qp // num_peers, num_issued // 32, rings))
                pending, num_issued = pending[32:], num_issued + 32
        posted |= dict.fromkeys(pending, (qp // num_peers, num_issued // 32, True))
    return [posted[get] for get in range(len(peers))]


@pytest.mark.parametrize(("num_sms", "num_qps", "tokens"), [(132, 5, 200), (2, 2, 1000), (2, 7, 900), (132, 1, 1000)])
def test_the_batches_are_those_of_the_kernels_loop(num_sms, num_qps, tokens):
    sizes = {"tokens": tokens, "entries_per_token": 24}
    fetch = job(**ENGRAM, **sizes, ep=3, topology=cluster(num_sms=num_sms), options={"num_qps": num_qps})
    peers = engram_fetch.peers_by_request(fetch)[1]
    batches = engram_batches.divide_into_batches(fetch, peers, num_qps)
    expected = post_warp_by_warp(
        peers, num_peers=3, num_contexts=num_qps, num_warps=32 * num_sms, flush_depth=768, **sizes
    )
    assert list(zip(batches.contexts, batches.batch_numbers, batches.rings_doorbell, strict=True)) == expected


def test_one_warp_rings_after_768_gets_and_with_its_last_batch():
    fetch = job(**ENGRAM, ep=1, tokens=32, entries_per_token=26)
    batches = engram_batches.divide_into_batches(fetch, np.zeros(832, int), 1)
    assert np.flatnonzero(batches.rings_doorbell).tolist() == [*range(736, 768), *range(800, 832)]


@pytest.mark.parametrize(
    ("ep", "tokens", "config"),
    # 28.125 QPs fill a NIC. 4 ranks get 8 contexts, whose 32 QPs hold 32768 gets at a depth of 1024.
    [(4, 1024, (8, 1024)), (4, 1025, (8, 2048)), (32, 128, (1, 1024)), (4, 2**17, (33, 32768))],
)
def test_the_default_contexts_and_depth_are_deepeps_estimate(ep, tokens, config):
    fetch = job(**ENGRAM, ep=ep, tokens=tokens, entries_per_token=32)
    assert (fetch.options.num_allocated_qps, engram_fetch.qp_depth(fetch)) == config


@pytest.mark.parametrize("schedule", [None, 1, 2, 3])
def test_no_order_of_the_warps_strands_a_get_even_if_the_queue_fills(schedule):
    sizes = {"ep": 2, "tokens": 200, "entries_per_token": 24, "options": {"num_qps": 1}}
    assert run(**ENGRAM, **sizes, nccl="2.32.3", **({"schedule": schedule} if schedule else {})).outcome == "ok"


def test_the_feature_and_not_the_version_decides_the_outcome():
    sizes = {"mode": "engram", "hidden": 128, "ep": 2, "tokens": 100, "nccl": "2.32.3"}
    assert run(**sizes, version="2.5.0", features={"ring_last_batch": False}).outcome == "hang"
    assert run(**sizes, version="2.1.0", features={"ring_last_batch": True}).outcome == "ok"


def test_the_defaults_are_version_2_1_and_for_2_5_an_nccl_that_it_accepts():
    assert str(job(mode="engram", ep=2).stack.version) == "2.1.0"
    assert str(job(**ENGRAM, ep=2).stack.nccl) == "2.32.3"
    assert str(job(**ENGRAM, ep=2, torch="2.14").stack.nccl) == "2.30.7"


@pytest.mark.parametrize("mode", ["normal", "engram"])
def test_a_newer_version_acts_as_2_5_with_one_warning(mode):
    resolved = job(library="deepep-v2", mode=mode, version="2.6.0", ep=8)
    assert str(resolved.stack.version) == "2.5.0"
    assert [warning.id for warning in resolved.warnings] == ["unknown-version"]


def test_skew_loads_the_owners_by_zipfs_law():
    keys = {"mode": "engram", "ep": 4, "tokens": 1024, "entries_per_token": 8, "skew": 1}
    # The shares are 12, 6, 4 and 3 in 25.
    assert job(**keys).routing.max_over_mean_load == pytest.approx(4 * 12 / 25, rel=0.03)
    assert run(**keys).outcome == "ok"
