"""Buffer sizes, against values from compiling and running upstream's own functions. hybrid-ep's are worked by hand."""

import pytest

from epsim import libraries
from epsim.libraries.deepep_v1 import buffer_sizes as v1
from epsim.libraries.deepep_v2 import buffer_sizes as v2
from tests.helpers import job

CHUNK_OPTIONS = [f"num_max_{link}_chunked_{end}_tokens" for link in ("nvl", "rdma") for end in ("send", "recv")]


def buffer_bytes(**keys):
    resolved = job(**keys)
    return libraries.find(resolved.stack.library).buffer_bytes(resolved)


def v1_normal_job(config, options=None, **keys):
    stated = dict(zip(["num_sms", *CHUNK_OPTIONS], config, strict=True))
    return job(mode="normal", options=stated | (options or {}), **keys)


@pytest.mark.parametrize(
    ("config", "hidden", "ep", "nvl", "rdma"),
    [
        ((20, 6, 256, 6, 128), 7168, 8, 335709824, 0),
        ((20, 24, 256, 6, 128), 4096, 2, 52470272, 0),
        ((20, 36, 288, 20, 128), 7168, 16, 377673984, 91887744),
        ((20, 32, 288, 8, 128), 7168, 64, 377677824, 336047360),
        ((24, 20, 560, 12, 128), 7168, 128, 881247360, 831716352),
        ((20, 28, 720, 12, 128), 7168, 160, 944193024, 866371200),
    ],
)
def test_v1_normal_size_hints(config, hidden, ep, nvl, rdma):
    resolved = v1_normal_job(config, hidden=hidden, ep=ep)
    assert (resolved.options.num_nvl_bytes, resolved.options.num_rdma_bytes) == (nvl, rdma)
    assert v1.buffer_bytes(resolved) == nvl + rdma


def test_v1_nvl_hint_follows_the_build():
    assert buffer_bytes(mode="normal", ep=8, features={"built_with_nvshmem": False}) == 335545984
    # 512 bytes less in each of 10 x 8 x 256 slots.
    assert buffer_bytes(mode="normal", ep=8, env={"EP_NUM_TOPK_IDX_BITS": "32"}) == 335709824 - 512 * 20480


@pytest.mark.parametrize(
    ("num_sms", "rdma_send", "hidden", "ep", "hint"),
    [(24, 16, 7168, 8, 403047936), (24, 16, 7168, 16, 806095872), (20, 6, 4096, 4, 108304000)],
)
def test_v1_pcie_size_hint(num_sms, rdma_send, hidden, ep, hint):
    resolved = v1_normal_job(
        (num_sms, 6, 256, rdma_send, 128), {"allow_nvlink_for_normal_mode": False}, hidden=hidden, ep=ep
    )
    assert v1.buffer_bytes(resolved) == hint


@pytest.mark.parametrize(
    ("keys", "dispatch", "combine"),
    [
        ({"ep": 16}, 7472, 14384),
        ({"ep": 16, "dispatch_dtype": "bf16"}, 14416, 14384),
        ({"ep": 8}, 7168 + 4 + 12 * 8 + 4 * 56, 14336 + 4 + 4 * 8),
        ({"ep": 8, "options": {"allow_nvlink_for_normal_mode": False}}, 7168 + 4 * 56 + 8 * 8, 14336 + 4 * 8),
    ],
)
def test_v1_wire_tokens(keys, dispatch, combine):
    resolved = job(mode="normal", **keys)
    assert [v1.wire_token_bytes(resolved, phase) for phase in ("dispatch", "combine")] == [dispatch, combine]


@pytest.mark.parametrize(
    ("topology", "ep", "tokens", "hidden", "topk", "dtype", "options", "hint"),
    [
        ("h100-ib", 8, 4096, 7168, 8, "bf16", {}, 473956352),
        ("h100-ib", 8, 4096, 4096, 32, "bf16", {}, 283115520),
        ("nvl72", 72, 128, 7168, 8, "fp8", {}, 75497472),
        ("h100-ib", 16, 4096, 7168, 8, "fp8", {}, 1218445312),
        ("h100-ib", 32, 8192, 7168, 8, "bf16", {}, 4794089472),
        ("h100-ib", 16, 4096, 7168, 6, "bf16", {"allow_hybrid_mode": False}, 1298137088),
        ("h100-ib", 16, 4096, 7168, 8, "bf16", {"allow_multiple_reduction": False}, 2654994432),
    ],
)
def test_v2_size_hint(topology, ep, tokens, hidden, topk, dtype, options, hint):
    shape = {"ep": ep, "tokens": tokens, "hidden": hidden, "topk": topk, "dispatch_dtype": dtype}
    assert buffer_bytes(library="deepep-v2", topology=topology, options=options, **shape) == hint


@pytest.mark.parametrize(
    ("entries", "hidden", "gets", "dtype", "gpu", "cpu"),
    [
        (524288, 128, 12288, "bf16", 4194304, 134217728),
        (524288, 128, 12288, "fp8", 2097152, 67108864),
        (1000000, 200, 4096, "bf16", 2097152, 417333248),
    ],
)
def test_engram_sizes(entries, hidden, gets, dtype, gpu, cpu):
    resolved = job(mode="engram", ep=2, hidden=hidden, tokens=gets, dispatch_dtype=dtype)
    assert (v2.buffer_bytes(resolved), v2.engram_bytes(resolved.workload.hidden_bytes, entries)) == (gpu, cpu)


@pytest.mark.parametrize(
    ("topology", "ep", "tokens", "hidden", "experts", "combine", "probabilities", "scales"),
    [
        ("h100-ib", 8, 4096, 7168, 256, 469762048, 33554432, 7340032),
        ("nvl72", 72, 4096, 7168, 288, 4227858432, 339738624, 66060288),
        ("h100-ib", 32, 100, 4096, 256, 134217728, 4194304, 2097152),
    ],
)
def test_hybrid_ep_buffers(topology, ep, tokens, hidden, experts, combine, probabilities, scales):
    size = buffer_bytes(library="hybrid-ep", topology=topology, ep=ep, tokens=tokens, hidden=hidden, experts=experts)
    assert size == combine + probabilities + scales
