"""DeepEP V2's versions, GIN backends and settings across nodes, and the time of a call from an idle GPU."""

import pytest

import epsim
from epsim.backends.sim import idle_start
from epsim.libraries.shared import nccl_gin
from tests.helpers import fatal, job, run, scenario
from tests.libraries.small_jobs import TINY_MODEL, TWO_NODES

V2 = {"library": "deepep-v2", "mode": "normal", "ep": 16}
UNORDERED = {"features": {"unordered_kernels": True}}


@pytest.mark.parametrize(
    ("keys", "backend"),
    [
        ({}, "gdaki"),
        ({"env": {"NCCL_GIN_TYPE": "-1"}}, "gdaki"),
        ({"env": {"NCCL_GIN_TYPE": "2"}}, "proxy"),
        ({"env": {"NCCL_GIN_TYPE": "5"}}, None),
        ({"mlx5_queues": False}, "proxy"),
        ({"network": "tcp"}, None),
        ({"topology": "aws-p5en"}, "proxy"),
        ({"topology": "aws-p5en", "nccl": "2.30.7"}, None),
        ({"topology": "aws-p5en", **UNORDERED}, "efa-gda"),
        ({"topology": "aws-p5", **UNORDERED}, "proxy"),
    ],
)
def test_the_gin_backend_follows_the_nics_and_the_settings(keys, backend):
    assert nccl_gin.backend(job(**V2 | keys)) == backend


@pytest.mark.parametrize(("ep", "num_sms"), [(8, 16), (16, 16), (32, 8), (64, 8)])
def test_2_5_estimates_more_sms(ep, num_sms):
    # At ep 16, a token reaches 6.52 ranks and 1.99 nodes. The NIC allows 50 / (0.996 / 6.52) = 327 GB/s, at which
    # combine stores (2.99 / 6.52 + 7/8) x 327 = 437 GB/s. That needs 1.3 x 437 / 45 = 12.6 SMs, rounded up to 16.
    resolved = job(**V2 | {"ep": ep}, version="2.5.0")
    assert (resolved.options.num_sms, resolved.warnings) == (num_sms, ())


def test_a_bond_is_no_problem_once_the_sms_are_stated():
    bond = V2 | {"ports_per_nic": 2, "tokens": 8}
    # Half the rate needs 1.25 x 1.306 x 164 / 50 = 5.3 SMs, and the whole rate 10.7.
    assert "takes 6 SMs for 200 Gb/s, and not 12" in run(**bond).findings[0].message
    assert not run(**bond, options={"num_sms": 6}).findings


@pytest.mark.parametrize(
    ("keys", "num_qps"), [({}, 129), ({"topology": "b300-ib"}, 65), ({"topology": "aws-p6-b300", **UNORDERED}, 11)]
)
def test_the_allocated_qps_depend_on_the_nic(keys, num_qps):
    assert job(**V2 | keys).options.num_allocated_qps == num_qps


@pytest.mark.parametrize("version", ["2.1.0", "2.5.0"])
def test_one_efa_node_needs_no_gin(version):
    assert run(**V2 | {"ep": 8}, topology="aws-p5", version=version, tokens=8).findings == ()


def test_all_four_nics_of_a_p5_gpu_carry_tokens():
    keys = V2 | UNORDERED | {"topology": "aws-p5", "tokens": 2048, "routing": "uniform"}
    resolved = job(**keys)
    # Nearly every token goes to the other node, as 7168 + 224 + 128 bytes, over 4 x 12.5 GB/s.
    wire_us = 2048 * 7520 / (50e3 * resolved.constant(resolved.efficiency_constant("network")))
    assert wire_us < run(**keys).phases["dispatch"].kernel_us < 2 * wire_us


@pytest.mark.parametrize(("is_hybrid", "requests"), [(True, 4096 * 0.996 * 7 / 6), (False, 4096 * 6.52 / 2)])
@pytest.mark.parametrize("threads", [1, 2])
def test_upstream_costs_the_proxy_one_request_per_token(is_hybrid, requests, threads):
    env = {"NCCL_GIN_TYPE": "2", "NCCL_GIN_PROXY_NTHREADS": str(threads)}
    keys = V2 | {"env": env, "tokens": 4096, "hidden": 512, "routing": "uniform"}
    keys["options"] = {"allow_hybrid_mode": is_hybrid}
    busy_us = requests * job(**keys).constant(nccl_gin.PROXY_COMMAND_US) / threads
    assert run(**keys).phases["dispatch"].kernel_us == pytest.approx(busy_us, rel=0.15)


def test_without_the_fence_only_exploring_finds_the_race_and_names_the_fix():
    keys = V2 | TINY_MODEL | TWO_NODES | {"options": {"allow_hybrid_mode": False}}
    assert run(**keys).outcome == "ok"
    assert "fences_direct_barrier" in epsim.explore(scenario(**keys), schedules=2).findings[0].fix
    without_nvlink = keys | {"gpus_per_node": 1, "nics_per_node": 1}
    assert epsim.explore(scenario(**without_nvlink), schedules=2).outcome == "ok"


@pytest.mark.parametrize("keys", [{"topology": "aws-p5en"}, {"network": "tcp"}, {"mlx5_queues": False}])
def test_hybrid_ep_crosses_nodes_only_on_connectx(keys):
    assert "needs-connectx" in fatal(run(library="hybrid-ep", ep=16, **keys))
    assert run(library="hybrid-ep", ep=8, tokens=8, **keys).outcome == "ok"


def test_from_an_idle_gpu_the_host_makes_its_call_while_a_small_cast_runs():
    keys = V2 | {"ep": 8, "tokens": 8}
    idle, queued, resolved = run(**keys, from_idle_gpu=True).phases, run(**keys).phases, job(**keys)
    host_us = {phase: resolved.constant(constant) for phase, constant in idle_start.HOST_US.items()}
    host_us["dispatch"] += resolved.constant(idle_start.CAST_CALL_US)
    for phase, expected_us in host_us.items():
        assert idle[phase].time_us - queued[phase].time_us == pytest.approx(expected_us, abs=5)


def test_hybrid_kernels_without_a_channel_are_refused_if_their_rule_is_switched_off():
    with pytest.raises(epsim.InputError, match="unless two tokens fit shared memory"):
        run(**V2, hidden=65536, tokens=1, unchecked=["token-exceeds-shared-memory"])
