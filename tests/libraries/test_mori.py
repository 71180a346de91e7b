"""MORI-EP's defaults, buffer sizes, times and overflows."""

import pytest

import epsim
from epsim.job.time_model_constants import LAUNCH_US
from epsim.libraries.mori import LIBRARY, buffer_sizes
from epsim.libraries.mori.intranode_dispatch_combine import START_US
from tests.helpers import fatal, job, run, scenario
from tests.libraries.cases import SMALL_JOBS
from tests.libraries.small_jobs import TWO_NODES

MORI = {"library": "mori", "topology": "mi355x-roce"}
GIB = 2**30


def payload_gbytes_s(resolved, kind, nominal_gbytes_s):
    return nominal_gbytes_s * resolved.constant(resolved.efficiency_constant(kind))


@pytest.mark.parametrize(
    ("ep", "mode", "kernel_type"),
    [
        (8, "normal", "IntraNode"),
        (8, "low_latency", "IntraNode"),
        (16, "normal", "InterNodeV1"),
        (16, "low_latency", "InterNodeV1LL"),
    ],
)
def test_the_kernels_follow_the_mode_and_the_nodes(ep, mode, kernel_type):
    assert job(**MORI, ep=ep, mode=mode).options.kernel_type == kernel_type


def test_the_heap_holds_the_internode_buffers():
    resolved, received = job(**MORI, ep=32, mode="normal"), 32 * 4096
    slot_bytes = 14336 + 224 + 32 + 32 + 4
    tokens_bytes = (received + 13 * 4096) * slot_bytes + (received + 4096) * 14336
    map_bytes = received * 8 * 4
    assert buffer_sizes.symmetric_bytes(resolved) == tokens_bytes + received * (5 * 32 + 2 * 224) + map_bytes
    assert LIBRARY.buffer_bytes(resolved) == 5 * GIB + 5 * map_bytes


@pytest.mark.parametrize(("text", "size_bytes"), [("6G", 6 * GIB), ("512MiB", 2**29), ("8kb", 8192), ("1000", 1000)])
def test_the_heap_size_has_binary_units(text, size_bytes):
    assert buffer_sizes.static_heap_bytes(job(**MORI, ep=8, env={"MORI_SHMEM_HEAP_SIZE": text})) == size_bytes


def test_a_heap_size_that_is_no_size_is_bad_input():
    with pytest.raises(epsim.InputError, match="MORI_SHMEM_HEAP_SIZE = 'large'"):
        run(**MORI, ep=8, env={"MORI_SHMEM_HEAP_SIZE": "large"})


def test_a_zero_copy_combine_takes_a_barrier_a_read_and_one_links_time():
    keys = MORI | {"ep": 2, "tokens": 1024, "routing": "balanced", "options": {"use_external_inp_buf": False}}
    resolved = job(**keys)
    link_us = 1024 * 14336 / payload_gbytes_s(resolved, "nvlink", 76.5) / 1e3
    fixed_us = resolved.constant(LAUNCH_US) + resolved.constant(START_US) + 3 * 3.33
    assert run(**keys).phases["combine"].time_us == pytest.approx(fixed_us + link_us, rel=0.01)


def test_over_slow_nics_low_latency_pays_for_the_tokens_that_a_node_does_not_need():
    keys = MORI | TWO_NODES | {"tokens": 256, "topk": 1, "nic_gbit": 1}
    nic_us = 256 * (7168 + 224 + 8 + 4) / payload_gbytes_s(job(**keys), "network", 1 / 8) / 1e3
    whole, needed = (run(**keys, mode=mode).phases["dispatch"].time_us for mode in ("low_latency", "normal"))
    assert whole == pytest.approx(nic_us, rel=0.02)
    # With top-1, half of the tokens go to the other node, and the busiest rank sends a few more.
    assert 0.5 < needed / nic_us < 0.6


@pytest.mark.parametrize("ep", [2, 4])
def test_one_token_above_the_limit_is_out_of_bounds(ep):
    keys = MORI | TWO_NODES | {"ep": ep, "max_tokens": 4, "features": {"asserts_receive_fits": False}}
    assert run(**keys | {"tokens": 4}).outcome == "ok"
    assert fatal(run(**keys | {"tokens": 5}))[0] == "out-of-bounds"


def test_a_cap_on_received_tokens_is_too_small_for_a_push_but_not_for_zero_copy():
    # Rank 1 pushes to the rows from 256 on, and the cap leaves room for about 16.
    pushed, read = (
        run(**MORI, ep=2, tokens=4, options={"max_total_recv_tokens": 16, "use_external_inp_buf": is_external})
        for is_external in (True, False)
    )
    assert (fatal(pushed), fatal(read)) == (["out-of-bounds"], [])


def test_a_small_limit_that_the_batch_fits_warns_of_the_reported_corruption():
    result = run(**MORI, ep=8, tokens=32, max_tokens=32)
    assert (result.outcome, [finding.id for finding in result.findings]) == ("ok", ["small-max-tokens"])


@pytest.mark.parametrize("kernel_type", ["InterNodeV1", "InterNodeV1LL"])
def test_several_batches_of_chunks_have_no_race(kernel_type):
    options = {"kernel_type": kernel_type, "rdma_block_num": 8}
    keys = SMALL_JOBS["mori-internode"] | {"tokens": 65, "options": options}
    assert epsim.explore(scenario(**keys), schedules=2).outcome == "ok"
