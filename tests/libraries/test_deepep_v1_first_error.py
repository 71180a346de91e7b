"""The first error that DeepEP 567632d prints for a job. Each expected condition is at the cited line of its source."""

import pytest

from epsim.backends.signature_match import prints_signature
from epsim.libraries import find
from epsim.libraries.rule import check_all
from tests.libraries.rule_boundaries import AFTER_1_2_1, NVL_RECV, NVL_SEND, RDMA_SEND
from tests.libraries.test_rules import build_job

NORMAL, INTERNODE, LOW_LATENCY = (
    {"mode": "normal", "ep": 8},
    {"mode": "normal", "ep": 16},
    {"mode": "low_latency", "ep": 8},
)


def host(where, condition):
    return [f"RuntimeError: Failed: Assertion error /src/csrc/{where} '{condition}'"]


def device(where, condition):
    return [f"Assertion failed: /src/csrc/kernels/{where}, condition: {condition}"]


CASES = [
    (NORMAL | {NVL_SEND: 0}, host("config.hpp:41", f"{NVL_SEND} > 0 and {NVL_RECV} > 0")),
    (NORMAL | {RDMA_SEND: 128}, host("config.hpp:47", f"{RDMA_SEND} < num_max_rdma_chunked_recv_tokens")),
    (NORMAL | {RDMA_SEND: 65}, host("config.hpp:49", f"{RDMA_SEND} <= num_max_rdma_chunked_recv_tokens / 2")),
    (NORMAL | {"ep": 3}, ["AssertionError: Unsupported number of EP ranks: 3"]),  # buffer.py:259
    (
        NORMAL | {"num_nvl_bytes": 2**35},
        host("deep_ep.cpp:156", "num_nvl_bytes / sizeof(int4) < std::numeric_limits<int>::max()"),
    ),
    (
        NORMAL | {"num_nvl_bytes": 0},
        host("deep_ep.cpp:605", "num_ranks * (num_ranks + num_local_experts) * sizeof(int) <= num_nvl_bytes"),
    ),
    # The host refuses the job before the kernel can check top-k.
    (
        NORMAL | {"experts": 1032, "topk": 33, "groups": 1, "topk_groups": 1},
        host("intranode.cu:154", "num_experts / num_ranks <= kNumThreads and num_ranks <= kNumThreads"),
    ),
    (INTERNODE | {"num_sms": 2, NVL_RECV: 289}, host("deep_ep.cpp:1389", f"config.{NVL_RECV} % num_rdma_ranks == 0")),
    (INTERNODE | {NVL_SEND: 145}, host("deep_ep.cpp:1390", f"config.{NVL_SEND} <= config.{NVL_RECV} / num_rdma_ranks")),
    (
        INTERNODE | {NVL_SEND: 144},
        host("internode.cu:2364", f"{NVL_RECV} / num_rdma_ranks > std::max({RDMA_SEND}, {NVL_SEND})"),
    ),
    (
        INTERNODE | {NVL_SEND: 133},
        host("internode.cu:2366", f"{NVL_RECV} / num_rdma_ranks - num_warps_per_forwarder >= {NVL_SEND}"),
    ),
    (
        INTERNODE | {"hidden": 8192, "dispatch_dtype": "bf16"},
        device("internode.cu:573", "num_bytes_per_token + sizeof(uint64_t) <= kNumTMABytesPerWarp"),
    ),
    (
        INTERNODE | {"hidden": 8192, "dispatch_dtype": "fp8"},
        device("internode.cu:1811", "num_bytes_per_token + sizeof(uint64_t) <= kNumTMABytesPerSenderWarp"),
    ),
    (
        LOW_LATENCY | {"max_tokens": 512, "NVSHMEM_QP_DEPTH": 1024},  # buffer.py:602
        ["    assert self.nvshmem_qp_depth >= (num_max_dispatch_tokens_per_rank + 1) * 2", "AssertionError"],
    ),
    (
        LOW_LATENCY | {"low_latency_mode": False},
        host("deep_ep.cpp:161", "num_ranks > NUM_MAX_NVL_PEERS or low_latency_mode"),
    ),
    (
        LOW_LATENCY | {"low_latency_mode": False, "num_rdma_bytes": 0},  # buffer.py:113 sets it only with NVSHMEM.
        ["AttributeError: 'Buffer' object has no attribute 'nvshmem_qp_depth'"],
    ),
    (
        LOW_LATENCY | {"async_finish": True, "return_recv_hook": True},
        host("deep_ep.cpp:1583", "not(async and return_recv_hook)"),
    ),
    (LOW_LATENCY | {"use_ue8m0": True, "round_scale": False}, host("deep_ep.cpp:1607", "round_scale")),
    (
        LOW_LATENCY | {"use_ue8m0": True, "round_scale": False, "dispatch_dtype": "bf16"},
        host("internode_ll.cu:511", 'round_scale and "UE8M0 SF requires `round_scale=True`"'),
    ),
    # The kernel checks its QPs while it sends, and its warp groups only when it receives.
    (
        LOW_LATENCY | {"experts": 1856, "tokens": 4, "num_qps_per_rank": 1},
        device("internode_ll.cu:285", "ibgda_get_state()->num_rc_per_pe >= num_local_experts"),
    ),
]


@pytest.mark.parametrize(("keys", "printed"), CASES)
def test_the_first_finding_has_the_line_that_is_printed_and_no_other_cases_line(keys, printed):
    first = check_all(find("deepep-v1").rules, build_job("deepep-v1", AFTER_1_2_1 | keys))[0]
    assert [lines for _, lines in CASES if prints_signature(first.signature, lines)] == [printed]
