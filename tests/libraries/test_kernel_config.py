"""Chunk sizes, SM and QP counts and domain sizes, against upstream's own functions. hybrid-ep's are worked by hand."""

from dataclasses import astuple

import pytest

from epsim.libraries.deepep_v1.kernel_config import chunk_config
from epsim.libraries.deepep_v2 import kernel_config
from epsim.libraries.hybrid_ep.kernel_config import domain_size
from tests.helpers import job

CHUNK_OPTIONS = [f"num_max_{link}_chunked_{end}_tokens" for link in ("nvl", "rdma") for end in ("send", "recv")]


def test_v1_chunks_come_from_the_phase_then_both_phases_then_the_versions_table():
    def chunks_of_both_phases(**keys):
        resolved = job(mode="normal", ep=64, **keys)
        return [astuple(chunk_config(resolved, phase)) for phase in ("dispatch", "combine")]

    assert chunks_of_both_phases() == [(32, 288, 8, 128), (1, 288, 8, 128)]
    assert chunks_of_both_phases(version="1.2.1") == [(20, 288, 28, 140), (1, 288, 20, 140)]
    options = {CHUNK_OPTIONS[0]: 5, "combine": {CHUNK_OPTIONS[0]: 2, CHUNK_OPTIONS[3]: 65}}
    assert chunks_of_both_phases(options=options) == [(5, 288, 8, 128), (2, 288, 8, 72)]


@pytest.mark.parametrize(
    ("topology", "ep", "topk", "options", "num_sms", "num_qps"),
    [
        ("h100-ib", 8, 8, {}, 14, 129),
        ("b200-ib", 8, 8, {}, 24, 129),
        ("h100-ib", 16, 8, {}, 12, 129),
        ("h800-ib", 32, 8, {}, 6, 97),
        ("h100-ib", 64, 8, {}, 4, 65),
        ("h100-ib", 16, 8, {"allow_hybrid_mode": False}, 18, 9),
        ("h100-ib", 16, 6, {"prefer_overlap_with_compute": False}, 64, 129),
        ("h100-ib", 64, 8, {"num_sms": 0, "num_qps": 0}, 4, 65),
        ("h100-ib", 1, 8, {}, 132, 129),
    ],
)
def test_v2_sm_and_qp_counts(topology, ep, topk, options, num_sms, num_qps):
    chosen = job(library="deepep-v2", mode="normal", topology=topology, ep=ep, topk=topk, options=options).options
    assert (chosen.num_sms, chosen.num_qps) == (num_sms, num_qps)


def test_v2_tokens_and_channels():
    fp8, bf16 = (job(library="deepep-v2", ep=16, dispatch_dtype=dtype) for dtype in ("fp8", "bf16"))
    assert [kernel_config.dispatch_token_bytes(each) for each in (fp8, bf16)] == [7520, 14464]
    assert kernel_config.combine_token_bytes(fp8) == 14400
    # 227 KiB hold 16 combine tokens, but after 1536 bytes of counts only 15 BF16 dispatch tokens.
    assert [kernel_config.channels_per_sm(each) for each in (fp8, bf16)] == [8, 7]
    assert (
        kernel_config.channels_per_sm(job(library="deepep-v2", ep=16, options={"prefer_overlap_with_compute": False}))
        == 4
    )


@pytest.mark.parametrize(
    ("keys", "size", "num_sms"),
    [
        ({}, 16, 24),
        ({"imex_channel": False}, 4, 8),
        ({"env": {"USE_MNNVL": "false"}}, 4, 8),
        ({"env": {"USE_MNNVL": "0"}, "features": {"fabric_fallback": False}}, 16, 24),
        ({"env": {"NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN": "8"}}, 8, 8),
    ],
)
def test_hybrid_eps_domain_on_nvl72(keys, size, num_sms):
    resolved = job(library="hybrid-ep", topology="nvl72", ep=16, **keys)
    assert (domain_size(resolved), resolved.options.num_sms) == (size, num_sms)
