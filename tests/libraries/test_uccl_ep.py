"""UCCL-EP's sizes, limits and log lines, and the proxy of DeepEP V1's patch for EFA."""

import pytest

import epsim
from epsim.backends.sim.predict import predict
from epsim.libraries.deepep_v1 import transport
from epsim.libraries.uccl_ep import dispatch_combine
from epsim.studies.diagnose import diagnose
from tests.helpers import job, run, scenario
from tests.libraries.small_jobs import PAIRED_CALLS, TINY_MODEL

UCCL = {"library": "uccl-ep"}
TWO_GPUS = TINY_MODEL | {"ep": 2, "gpus_per_node": 1, "nics_per_node": 1}
TWO_GPUS |= {"mode": "low_latency", "tokens": 1024, "routing": "balanced"}
"""Each of a rank's 1024 tokens goes once to the other rank."""


def combine_us(resolved):
    return predict(resolved).phases["combine"].kernel_us


def test_the_low_latency_hint_has_no_room_for_scales_in_combine():
    # Two signal areas, two send areas of 2H per slot and two receive areas of 2H + 16, and 128 bytes more.
    expected = 2 * (1024 + 256 * 128 * 14336 + 256 * 128 * 14352) + 128
    assert job(**UCCL, ep=16, tokens=128).options.num_rdma_bytes == expected


@pytest.mark.parametrize(("network", "ring_tokens"), [("infiniband", 140), ("efa", 520)])
def test_efa_has_larger_rdma_rings(network, ring_tokens):
    # Dispatch's ring is whole chunks of 20, and a slot has 14336 + 128 x 16 + 8 + 16 bytes.
    options = job(**UCCL, mode="normal", ep=16, network=network).options
    assert options.num_rdma_bytes == pytest.approx(12 * 2 * (144 + 2 * ring_tokens * 16408), abs=127)


def test_one_write_in_flight_takes_a_round_trip_per_token():
    # 8 local experts have 8 FIFOs. A round trip under one leaf takes 2 x 2.8 us, besides the proxy's times.
    resolved = job(**UCCL, **TWO_GPUS, env={"UCCL_IB_MAX_INFLIGHT_LOW_LATENCY": "1"})
    slot_us = 5.6 + resolved.constant(dispatch_combine.LATENCY_US) + resolved.constant(dispatch_combine.COMMAND_US)
    assert combine_us(resolved) == pytest.approx(1024 / 8 * slot_us, rel=0.1)


def test_the_efa_patch_sends_every_token_through_one_thread():
    resolved = job(**TWO_GPUS | {"tokens": 4096}, network="efa", features={"efa_patch": True})
    assert combine_us(resolved) == pytest.approx(4096 * resolved.constant(transport.COMMAND_US), rel=0.1)


def test_no_writes_in_flight_is_bad_input():
    with pytest.raises(epsim.InputError, match="UCCL_IB_MAX_INFLIGHT_BYTES = '0': the proxy would never send"):
        run(**UCCL, ep=16, env={"UCCL_IB_MAX_INFLIGHT_BYTES": "0"})


def test_a_fit_sees_the_constants_of_v1s_kernels():
    resolved = job(**UCCL, topology="mi300x-roce", mode="normal", ep=16, tokens=16)
    predict(resolved)
    assert {"uccl-ep.command_us", "deepep-v1.internode.sm_rate_multiple.cdna"} <= resolved.constants_used.keys()


def test_normal_mode_on_efa_has_no_race():
    keys = TINY_MODEL | PAIRED_CALLS | {"mode": "normal", "ep": 16, "tokens": 1, "options": {"num_sms": 4}}
    assert epsim.explore(scenario(**UCCL, **keys, network="efa"), schedules=2).outcome == "ok"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("CQE ERROR wr_id=7 status=12(transport retry counter exceeded) opcode=0 byte_len=0", "uccl-write-failed"),
        ("[ERROR] Remote write OOB: addr=0x7f00 len=115072 (base=0x7e00, size=1000000000)", "rdma-buffer-too-small"),
        ("[RDMA ERROR] my_rank=64 exceeds 6-bit limit (max 63)", "rank-overflows-immediate"),
    ],
)
def test_its_log_lines_are_recognised(tmp_path, line, cause):
    (log := tmp_path / "run.log").write_text(line + "\n")
    assert cause in [found.id for found in diagnose([log]).causes]


def test_its_own_timeout_names_the_waiting_rank_and_the_awaited_rank(tmp_path):
    line = "EP sender head-wait timeout: ch:3 rdma:1 nvl:2 lane:0 cached_head:0 live_head:0 tail_idx:128 recv_cap:128"
    (log := tmp_path / "run.log").write_text(line + "\n")
    diagnosis = diagnose([log])
    assert (diagnosis.complaining_ranks, diagnosis.silent_ranks) == ((10,), (2,))
