"""The rings' bytes and times against hand arithmetic, the choice of protocol, and races across nodes."""

import numpy as np
import pytest

import epsim
from epsim.libraries.nccl_agrs.kernel_config import RingPlanner, allowed_protocols
from epsim.libraries.nccl_agrs.rings import find_hops
from epsim.libraries.shared.nccl_transport_channels import STEP_US
from tests.helpers import job, run, scenario
from tests.libraries.small_jobs import TINY_MODEL

AGRS = {"library": "nccl-agrs", "mode": "normal"}
BLOCK_BYTES = 4096 * 14336


def combine_us(**keys):
    return run(**AGRS | keys).phases["combine"].time_us


def efficiency(kind, **keys):
    resolved = job(**AGRS | keys)
    return resolved.constant(resolved.efficiency_constant(kind))


@pytest.mark.parametrize(("ep", "num_nics"), [(16, 1), (16, 4), (24, 2), (32, 2)])
def test_a_node_takes_in_all_other_blocks_once_over_all_its_nics(ep, num_nics):
    keys = {"ep": ep, "experts": 96, "groups": 1, "topk_groups": 1, "nics_per_node": num_nics}
    expected_us = (ep - 1) * BLOCK_BYTES / (num_nics * 50e3 * efficiency("network", **keys))
    assert combine_us(**keys, tokens=4096) == pytest.approx(expected_us, rel=0.02)


@pytest.mark.parametrize("ep", [16, 24, 40])
def test_each_rank_sends_and_receives_one_share_and_rings_stay_on_their_rails(ep):
    senders, receivers, shares = find_hops(job(**AGRS, ep=ep))
    assert np.bincount(senders, shares) == pytest.approx(1)
    assert np.bincount(receivers, shares) == pytest.approx(1)
    by_nic = senders // 8 != receivers // 8
    assert (senders[by_nic] % 8 == receivers[by_nic] % 8).all()
    assert np.bincount(senders[by_nic], shares[by_nic]) == pytest.approx(1 / 8)


@pytest.mark.parametrize("ep", [2, 8])
def test_on_a_mesh_the_rings_use_one_link_per_peer(ep):
    keys = {"topology": "mi300x-roce", "ep": ep}
    expected_us = BLOCK_BYTES / (64e3 * efficiency("nvlink", **keys))
    assert combine_us(**keys, tokens=4096) == pytest.approx(expected_us, rel=0.04)


def test_a_small_call_takes_one_step_per_rank():
    keys = {"topology": "nvl72", "tokens": 1, "model": None, "hidden": 128, "experts": 64, "topk": 1}
    step_us = job(**AGRS, **keys, ep=8).constant(STEP_US)
    assert combine_us(**keys, ep=64) - combine_us(**keys, ep=8) == pytest.approx(56 * step_us, rel=0.01)


def test_no_time_depends_on_the_routing():
    assert combine_us(ep=8, tokens=64, routing="skewed") == combine_us(ep=8, tokens=64, routing="balanced")


@pytest.mark.parametrize(("block_bytes", "name"), [(2**10, "LL"), (2**17, "LL128"), (2**26, "Simple")])
def test_a_larger_call_uses_a_protocol_with_fewer_flags(block_bytes, name):
    resolved = job(**AGRS, ep=16)
    assert RingPlanner(resolved, find_hops(resolved)).plan("all_gather", block_bytes).protocol.name == name


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ({"topology": "l20-pcie"}, ["LL", "Simple"]),
        ({"topology": "h100-no-nic", "ep": 16}, ["LL", "Simple"]),
        ({"env": {"NCCL_PROTO": "^LL"}}, ["LL128", "Simple"]),
        ({"env": {"NCCL_PROTO": "Simple;allgather:LL;allreduce:LL128"}}, ["LL"]),
    ],
)
def test_the_allowed_protocols(keys, names):
    assert [each.name for each in allowed_protocols(job(**AGRS | {"ep": 8} | keys), "all_gather")] == names


@pytest.mark.parametrize("value", ["Fast", "^LL,LL128,Simple"])
def test_a_list_without_a_protocol_is_bad_input(value):
    with pytest.raises(epsim.InputError, match="must allow one or more of LL, LL128 and Simple"):
        run(**AGRS, ep=8, env={"NCCL_PROTO": value})


def test_the_buffers_hold_every_ranks_tokens():
    # An FP8 token has 7168 values, 56 scales of 4 bytes, and 8 experts and weights of 4 bytes.
    assert run(**AGRS, ep=4, tokens=16, dispatch_dtype="fp8").buffer_bytes == 4 * 16 * (7168 + 224 + 64 + 14336)


@pytest.mark.parametrize(("topology", "mode"), [("aws-p5en", "max_len"), ("h100-ib", "sum_len")])
def test_rings_across_nodes_have_no_race(topology, mode):
    keys = {"topology": topology, "ep": 4, "gpus_per_node": 2, "nics_per_node": 2, "tokens": 8}
    stated = scenario(**AGRS | TINY_MODEL | keys, options={"dp_padding_mode": mode})
    assert epsim.explore(stated, schedules=5).outcome == "ok"
