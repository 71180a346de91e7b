"""NCCL EP's buffer sizes and times against hand arithmetic, and what its own options and backends change."""

import pytest

import epsim
from epsim.job.time_model_constants import EFFICIENCY
from epsim.libraries.hybrid_ep.dispatch_combine import SM_RATE
from epsim.libraries.nccl_ep import LIBRARY
from epsim.libraries.nccl_ep.log_patterns import LOG_PATTERNS
from epsim.libraries.nccl_ep.normal_dispatch_combine import EMPTY_TOKEN_US
from epsim.libraries.shared.nccl_gin import PROXY_COMMAND_US
from tests import helpers

TINY = {"model": None, "hidden": 2048, "experts": 4, "topk": 2, "tokens": 2, "ep": 2, "mode": "low_latency"}
TWO_GPUS_ON_EFA = {"topology": "aws-p5en", "gpus_per_node": 1, "nics_per_node": 2, "ep": 2}


def job(**keys):
    return helpers.job(library="nccl-ep", **keys)


def run(**keys):
    return helpers.run(library="nccl-ep", **keys)


def kernel_us(phase, **keys):
    return run(mode="normal", cached_handle=True, calls=[phase], **keys).phases[phase].kernel_us


@pytest.mark.parametrize(
    ("layout", "set_bytes"),
    [
        # Combine needs more: a send slot per expert and 8 receive slots, each with 56 scales.
        ("expert_major", (256 + 8) * 128 * (14336 + 224)),
        # At 16 ranks, combine's 16 + 8 slots are still more than dispatch's 16 + 1.
        ("rank_major", (16 + 8) * 128 * (14336 + 224)),
    ],
)
def test_the_low_latency_buffer_has_two_sets(layout, set_bytes):
    resolved = job(mode="low_latency", ep=16, options={"layout": layout})
    assert LIBRARY.buffer_bytes(resolved) == 2 * (set_bytes + 4 * 256)


@pytest.mark.parametrize(("version", "combine_slots"), [("0.1.0", 8192), ("0.2.0", 1024)])
def test_the_first_release_sizes_combines_gin_buffer_for_8192_tokens(version, combine_slots):
    entry = 14336 + 4 * 128
    nvlink, routing_maps = 2 * 16 * 1024 * entry, 16 * 1024 * 32
    gin = 1024 * (14336 + 4 * 256 + 4) + 2 * 1024 * (entry + 224) + 2 * combine_slots * entry
    assert LIBRARY.buffer_bytes(job(mode="normal", ep=16, tokens=1024, version=version)) == nvlink + gin + routing_maps


def test_rank_major_combine_returns_a_token_once_per_rank():
    # Every token selects both experts of the other node, so expert-major sends two results and rank-major one.
    keys = TINY | {"topk": 4, "tokens": 512, "gpus_per_node": 1, "nics_per_node": 1}
    expert_major, rank_major = (
        run(**keys, options={"layout": layout}).phases["combine"].kernel_us for layout in ("expert_major", "rank_major")
    )
    nic_bytes_per_us = 50e3 * job(**keys).constant(EFFICIENCY["network"])
    assert expert_major - rank_major == pytest.approx(512 * 4096 / nic_bytes_per_us, rel=0.1)


def test_one_sm_dispatches_a_batch_of_one_chunk():
    # Every token goes to both ranks, with 4 probabilities.
    keys = {"model": None, "hidden": 7168, "experts": 4, "topk": 4, "ep": 2}
    one_chunk_us = 64 * 2 * (14336 + 16) / (job(**keys).constant(SM_RATE["dispatch"]) * 1e3)
    half, one, four = (kernel_us("dispatch", tokens=tokens, **keys) for tokens in (32, 64, 256))
    assert one - half == pytest.approx(one_chunk_us / 2, rel=0.02)
    assert four == pytest.approx(one, rel=0.02)


def test_unused_token_slots_take_time():
    full, padded = (kernel_us("dispatch", ep=16, tokens=64, max_tokens=slots) for slots in (64, 8192))
    slot_us = job().constant(EMPTY_TOKEN_US["dispatch"])
    assert padded - full == pytest.approx(2 * (8192 - 64) / 16 * slot_us, rel=0.01)


@pytest.mark.parametrize("threads", [1, 2])
def test_the_proxy_posts_two_puts_per_token_and_a_signal_per_chunk(threads):
    keys = TWO_GPUS_ON_EFA | {"model": None, "hidden": 256, "experts": 8, "topk": 8, "nic_million_messages_s": 100}
    keys["env"] = {"NCCL_GIN_PROXY_NTHREADS": str(threads)}
    extra_us = kernel_us("dispatch", tokens=8192, **keys) - kernel_us("dispatch", tokens=4096, **keys)
    assert extra_us == pytest.approx((2 * 4096 + 64) * job().constant(PROXY_COMMAND_US) / threads, rel=0.02)


@pytest.mark.parametrize("mode", ["low_latency", "normal"])
def test_on_efa_only_the_proxy_keeps_a_signal_behind_its_data(mode):
    def outcome(gin_type):
        keys = TINY | TWO_GPUS_ON_EFA | {"mode": mode, "experts": 8, "env": {"NCCL_GIN_TYPE": gin_type}}
        return epsim.explore(helpers.scenario(library="nccl-ep", **keys), schedules=5).outcome

    assert (outcome("2"), outcome("5")) == ("ok", "corrupt")


def test_a_send_only_call_receives_when_it_is_completed():
    calls = ["dispatch", "dispatch_complete", "combine", "combine_complete"]
    assert run(**TINY, options={"send_only": True}, calls=calls).outcome == "ok"


def test_a_dead_rank_times_out_with_a_line_that_names_it_unless_it_is_masked():
    keys = TINY | {"fault": [{"kind": "kill_rank", "rank": 1}], "env": {"NCCL_EP_TIMEOUT_MS": "500"}}
    result = run(**keys)
    line = "Warning: NCCL EP timeout for dispatch receive, rank 0, local_expert_idx 0, src_rank 1"
    assert result.outcome == "timeout"
    assert line in [finding.signature for finding in result.findings]
    parsed = LOG_PATTERNS.timeouts[0].parse(line)
    assert (parsed.waiting_rank, parsed.awaited_rank) == (0, 1)
    assert run(**keys, options={"enable_mask": True}).outcome == "ok"
