"""The intranode kernels' work: the deadlock of a small combine ring, and what chunks and shared GPUs cost."""

import numpy as np
import pytest

from epsim.formats.calibration import shipped_calibration
from tests.helpers import fatal, job, run

CONSTANTS = shipped_calibration().constants


def chunk_options(chunk, ring=256):
    return {"num_max_nvl_chunked_send_tokens": chunk, "num_max_nvl_chunked_recv_tokens": ring}


def channel_finishes(is_selected, chunk, ring):
    """Steps through one channel of `intranode.cu`'s combine, warp by warp. `is_selected` is tokens x peers."""
    slots_through, totals = is_selected.cumsum(axis=0), is_selected.sum(axis=0)
    tails, heads, next_token = np.zeros_like(totals), np.zeros((23, len(totals)), int), np.arange(23)
    while len(active := np.flatnonzero(next_token < len(is_selected))):
        before = tails.sum() + next_token.sum()
        sizes = np.minimum(chunk, totals - tails)
        tails = tails + sizes * (ring - (tails - heads[active].min(axis=0)) >= sizes)
        for warp in active:
            token = next_token[warp]
            if (tails >= slots_through[token])[is_selected[token]].all():
                heads[warp], next_token[warp] = slots_through[token], token + 23
        if tails.sum() + next_token.sum() == before:
            return False
    return True


@pytest.mark.parametrize(
    ("ep", "topk", "tokens", "chunk"), [(2, 8, 99, 6), (2, 1, 200, 4), (4, 2, 120, 3), (8, 4, 50, 2)]
)
@pytest.mark.parametrize("schedule", [None, 1])
def test_combine_deadlocks_exactly_if_its_warps_would(ep, topk, tokens, chunk, schedule):
    keys = {"mode": "normal", "ep": ep, "topk": topk, "tokens": tokens, "routing": "uniform", "schedule": schedule}
    is_selected = (job(**keys).routing.expert_ranks[..., np.newaxis] == np.arange(ep)).any(axis=2)
    channels = [channel for rank in is_selected for channel in np.array_split(rank, 2)]
    least = next(ring for ring in range(chunk, 99) if all(channel_finishes(each, chunk, ring) for each in channels))
    short, enough = (
        run(**keys, options={"num_sms": 4, "combine": chunk_options(chunk, ring)}) for ring in (least - 1, least)
    )
    assert (short.outcome, fatal(short), enough.outcome) == ("timeout", ["credit-starved"], "ok")
    assert f"at least {chunk + 22}" in short.findings[0].fix


def test_a_chunk_of_one_token_leaves_all_warps_but_one_idle():
    """Each ring takes 1,000 tokens one after another, and neither the SM nor NVLink is near its limit."""
    keys = {"mode": "normal", "ep": 2, "tokens": 1000, "hidden": 2048, "routing": "balanced"}
    result = run(**keys, options={"num_sms": 2, "combine": chunk_options(1)})
    prefix = "deepep-v1.intranode."
    token_us = CONSTANTS[prefix + "token_us.hopper"] + 4096 / CONSTANTS[prefix + "combine.send_warp_gbytes_s"] / 1e3
    expected_us = 1000 * (CONSTANTS[prefix + "chunk_us"] + CONSTANTS[prefix + "remote_chunk_us"] + token_us)
    assert result.phases["combine"].kernel_us == pytest.approx(expected_us, rel=0.03)


def test_ranks_on_one_gpu_share_its_hbm():
    """A copy is read, written to the ring and read from it, and each sum is written. The SMs add a little."""
    keys = {"mode": "normal", "ep": 8, "ranks_per_gpu": 8, "tokens": 4096, "routing": "balanced"}
    combine = run(**keys, options={"num_sms": 16, "combine": chunk_options(12)}).phases["combine"]
    hbm_us = (
        8
        * 4096
        * (3 * 8 + 1)
        * 14336
        / (3350e3 * CONSTANTS["hbm.efficiency"] * CONSTANTS["deepep-v1.intranode.hbm_share"])
    )
    assert hbm_us < combine.kernel_us < 1.1 * hbm_us
    assert combine.bottleneck.endswith("HBM")
