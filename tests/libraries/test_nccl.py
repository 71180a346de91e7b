"""The all-to-all's times against hand arithmetic, its races across nodes, and its known hang."""

import pytest

import epsim
from epsim import libraries
from epsim.libraries.rule import check_all
from tests.helpers import job, run, scenario
from tests.libraries.small_jobs import PAIRED_CALLS, TINY_MODEL, TWO_NODES

# Each rank sends an equal part of its 4096 tokens of 8192 bytes to every rank.
BARE = {
    **{"library": "nccl", "model": None, "hidden": 4096, "experts": 16, "topk": 1, "routing": "balanced"},
    **{"mode": "normal", "tokens": 4096, "cached_handle": True, "options": {"permute": False}},
}
RANK_BYTES = 4096 * 8192


def dispatch_us(**keys):
    return run(**BARE | keys).phases["dispatch"].time_us


def efficiency(kind, **keys):
    resolved = job(**BARE | keys)
    return resolved.constant(resolved.efficiency_constant(kind))


def test_over_tcp_a_nodes_ranks_share_its_ethernet_port():
    keys = {"topology": "h100-no-nic", "ep": 16, "ethernet_gbit": 10}
    expected_us = 8 * RANK_BYTES / 2 / (1250 * efficiency("network", **keys))
    assert dispatch_us(**keys) == pytest.approx(expected_us, rel=0.01)


def test_without_p2p_all_traffic_shares_the_hosts_memory():
    keys = {"topology": "l40s-pcie", "ep": 8, "env": {"NCCL_P2P_DISABLE": "1"}, "shared_memory_gbytes_s": 10}
    assert dispatch_us(**keys) == pytest.approx(7 * RANK_BYTES / (10e3 * efficiency("host", **keys)), rel=0.01)


def test_pxn_keeps_traffic_off_an_oversubscribed_spine():
    keys = {"ep": 32, "oversubscription": 4, "tokens": 1024, "experts": 32}
    on_rails_us = RANK_BYTES / 4 * 3 / 4 / (50e3 * efficiency("network", **keys))
    assert on_rails_us < dispatch_us(**keys) < on_rails_us + 40
    # Seven eighths of the traffic then crosses uplinks with a quarter of the NICs' rate.
    assert dispatch_us(**keys, env={"NCCL_PXN_DISABLE": "1"}) > 3.5 * on_rails_us


def test_the_buffers_hold_a_row_per_selection_twice():
    assert run(library="nccl", ep=2, tokens=16).buffer_bytes == 2 * 16 * 8 * 14336


@pytest.mark.parametrize("topology", ["h100-ib", "aws-p5en"])
def test_relayed_tokens_have_no_race(topology):
    keys = TINY_MODEL | TWO_NODES | PAIRED_CALLS
    assert epsim.explore(scenario(library="nccl", topology=topology, **keys), schedules=5).outcome == "ok"


def test_an_unknown_p2p_level_is_bad_input():
    with pytest.raises(epsim.InputError, match="NCCL_P2P_LEVEL = 'NVLINK': expected one of LOC"):
        job(library="nccl", ep=8, env={"NCCL_P2P_LEVEL": "NVLINK"})


def test_a_stated_library_version_counts_as_nccls():
    resolved = job(library="nccl", version="2.26.2", topology="nvl72", ep=128)
    found = [finding.id for finding in check_all(libraries.find("nccl").rules, resolved)]
    assert found == ["proxy-hang-at-scale", "wide-all-to-all-hang"]


def test_rccl_is_extrapolated():
    result = run(library="nccl", topology="mi300x-roce", ep=8, tokens=16)
    assert (result.outcome, result.evidence) == ("ok", "extrapolated")
    assert any("RCCL" in note for note in result.evidence_notes)
