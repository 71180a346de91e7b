"""What the libraries do on networks that lack a property, or whose NICs are uneven."""

import pytest

import epsim
from tests.helpers import fatal, run


@pytest.mark.parametrize(
    ("library", "cause"),
    [
        ("deepep-v1", "nic-lacks-ibgda"),
        ("deepep-v2", "gin-unavailable"),
        ("nccl-ep", "gin-unavailable"),
        ("hybrid-ep", "needs-connectx"),
    ],
)
def test_a_library_that_signals_by_atomics_does_not_run_without_them(library, cause):
    assert cause in fatal(run(library=library, ep=16, atomics=False))


def test_a_stripe_runs_at_the_rate_of_its_slowest_nic():
    graph = epsim.cluster_graph("aws-p5en", nodes=2)
    for ends in (("leaf1", "node1/nic1"), ("node1/nic1", "leaf1")):
        graph.edges[ends]["gbytes_s"] /= 4
    healthy, slow = (run(library="pplx", topology=each, ep=16, tokens=1024) for each in ("aws-p5en", graph))
    assert slow.phases["combine"].time_us > 3 * healthy.phases["combine"].time_us
    assert "NICs of different rates" in " ".join(slow.evidence_notes)


def test_a_fault_on_one_nic_of_a_stripe_is_refused_with_the_stripes_name():
    with pytest.raises(epsim.InputError, match=r"'node0/nic6-7'.* count as one"):
        run(
            library="pplx", topology="aws-p5en", ep=16, fault=[{"kind": "slow_link", "factor": 8, "link": "node0/nic1"}]
        )


@pytest.mark.parametrize("ep", [16, 24])
def test_each_nic_that_a_ring_loses_makes_it_slower(ep):
    results = (
        run(library="nccl-agrs", ep=ep, experts=48, groups=1, topk_groups=1, tokens=1024, nics_per_node=n)
        for n in range(8, 0, -1)
    )
    times_us = [result.phases["combine"].time_us for result in results]
    assert times_us == sorted(times_us)


def test_deepep_v2_allocates_65_qps_on_connectx_8_and_refuses_to_use_more():
    keys = {"library": "deepep-v2", "topology": "b300-ib", "ep": 16}
    assert [run(**keys, options={"num_qps": num_qps}).outcome for num_qps in (65, 66)] == ["ok", "abort"]
