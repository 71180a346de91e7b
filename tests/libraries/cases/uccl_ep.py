"""What the tests that hold for every library need to know about uccl-ep."""

from tests.libraries.rule_boundaries import (
    EXPERTS_DIVIDE,
    GIB,
    NO_NVFP4,
    NVL_RECV,
    NVL_SEND,
    P2P_PAIRS,
    PCIE_CARDS,
    RDMA_CORE,
    RDMA_SEND,
    SMS_FIT,
    TOKENS_FIT,
    boundary,
    cluster,
)
from tests.libraries.small_jobs import ALTERNATING_CALLS, TWO_NODES
from tests.libraries.token_counts import ProgramCase, forwarded, per_selection

AMD, EFA = {"topology": "mi300x-roce"}, {"topology": "aws-p5en"}

PROGRAMS = {
    "uccl-low-latency-efa": ProgramCase({"mode": "low_latency", "network": "efa"}, per_selection),
    "uccl-normal-amd": ProgramCase({"mode": "normal", "options": {"num_sms": 8}, **AMD}, forwarded),
}

# The programs are DeepEP V1's, whose small jobs cover the steps of normal mode.
SMALL_JOBS = {"uccl-low-latency": TWO_NODES | ALTERNATING_CALLS | {"network": "efa"}}

EQUIVALENT = {
    ("uccl-low-latency",): dict.fromkeys(
        ("dispatch: doorbell of signal signals 0 #1", "combine: doorbell of signal signals 1 #1"),
        "the proxy rings the doorbell for every command",
    )
}

BOUNDARIES = {
    ("Normal mode: config and arguments", ("mode", "normal")): [
        boundary("odd-sm-count", "num_sms", 20, 21),
        boundary("no-default-config", "ep", 64, 48),
        boundary("nvl-chunk-exceeds-ring", NVL_SEND, 255, 256),
        boundary("nvl-chunk-exceeds-ring", NVL_SEND, 1, 0),
        boundary("rdma-chunk-exceeds-half-ring", RDMA_SEND, 64, 65),
        boundary("rdma-chunk-exceeds-half-ring", RDMA_SEND, 1, 0),
        boundary("rdma-chunk-exceeds-half-ring", RDMA_SEND, 64, 128),
        boundary("token-not-multiple-of-16-bytes", "hidden", 2056, 2052),
        SMS_FIT,
        boundary("topk-too-large", "topk", 32, 33),
        boundary("topk-too-large", "topk", 64, 65, **AMD),
        boundary("stale-tail-over-xgmi", "UCCL_EP_ENABLE_AGGRESSIVE_ATOMIC", 1, 0, **AMD),
    ],
    ("Buffer", ("mode", "normal")): [
        boundary("out-of-gpu-memory", "num_nvl_bytes", 79 * GIB, 80 * GIB),
        boundary("peer-needs-rdma", "ep", 8, 16, nics_per_node=0),
        boundary("peer-needs-rdma", "network", "efa", "tcp", ep=16, mode="low_latency"),
        boundary("pcie-gpu-limit", "ep", 2, 4, topology=PCIE_CARDS),
        boundary("rdma-bytes-invalid", "num_rdma_bytes", GIB + 128, GIB + 64),
        boundary("rdma-bytes-invalid", "gpu", "mi300x", "h100", ep=16, num_rdma_bytes=2 * GIB),
        boundary("too-many-ranks", "ep", 160, 168),
        boundary("ranks-not-multiple-of-8", "ep", 7, 9),
        boundary("ranks-not-multiple-of-8", "ep", 12, 10, mode="low_latency", gpus_per_node=4),
        boundary("ipc-handle-across-hosts", "gpus_per_node", 8, 4),
        boundary("no-peer-access", "ep", 2, 4, topology=P2P_PAIRS),
        boundary("nvlink-check-skipped", "topology", "mi300x-roce", "l20-pcie"),
        boundary("shared-memory-too-small", "topology", cluster(shared_memory_kib=192), cluster(shared_memory_kib=191)),
        NO_NVFP4,
        EXPERTS_DIVIDE,
        boundary("ampere-build-incomplete", "ep", 8, 16, topology="a100-ib"),
        boundary("ampere-build-incomplete", "dispatch_dtype", None, "fp8", topology="a100-ib", mode="low_latency"),
    ],
    ("Low-latency mode", ("mode", "low_latency")): [
        TOKENS_FIT,
        boundary("slots-not-multiple-of-4", "max_tokens", 130, 129, ep=2),
        boundary("fp8-hidden-not-multiple-of-512", "hidden", 2560, 2304, dispatch_dtype="fp8"),
        # Two of each area: 2 x (1024 + 256 x 128 x 14336 + 256 x 128 x 14352) bytes.
        boundary("buffer-too-small", "num_rdma_bytes", 1880098816, 1880098815),
        boundary("too-few-warps", "max_topk", 15, 16, **AMD),
        boundary("amd-needs-older-build", "max_topk", 9, None, **AMD),
        boundary("topk-too-large", "topk", 16, 17),
        boundary("unsupported-hidden", "hidden", 2560, 3072),
        boundary("too-few-experts", "experts", 2, 1, ep=1, topk=1),
        boundary("expert-overflows-command", "experts", 1024, 1040, ep=16),
        boundary("expert-overflows-immediate", "experts", 512, 528, ep=16, has_10_bit_expert_index=False, **EFA),
        boundary("rank-overflows-immediate", "ep", 64, 72, **EFA),
        boundary("rank-overflows-command", "ep", 256, 264),
    ],
    ("Normal mode: intranode", ("mode", "normal")): [
        boundary("too-many-local-experts", "experts", 1024, 1032),
        boundary("unsupported-ranks", "ep", 4, 6),
        # Combine's rings take 12 x 8 x (8 + 256 x (14336 + 4 + 32)) bytes.
        boundary("buffer-too-small", "num_nvl_bytes", 353207040, 353207039),
        boundary("token-exceeds-tma-buffer", "dispatch_dtype", "fp8", "bf16", hidden=8192),
    ],
    ("Normal mode: internode", ("mode", "normal"), ("ep", 16)): [
        boundary("buffer-too-small", "num_nvl_bytes", GIB, GIB // 8),
        boundary("buffer-too-small", "num_nvl_bytes", GIB, GIB // 4),
        boundary("unsupported-node-count", "ep", 128, 144),
        boundary("too-many-experts-per-node", "experts", 1024, 1040),
        boundary("token-exceeds-tma-buffer", "has_large_tma_buffer", True, False, hidden=8192),
        boundary("token-reaches-too-many-nodes", "topk_groups", 8, 9, ep=128, groups=16, topk=16, tokens=16),
        # Combine's rings take 12 x 2 x (144 + 2 x 132 x 14384) bytes.
        boundary("rdma-buffer-too-small", "num_rdma_bytes", 91140480, 91140479),
        boundary("sender-lock-livelock", "tokens", 384, 385, yields_in_sender_lock=False, **EFA),
        boundary("too-many-writes-in-flight", "UCCL_IB_MAX_INFLIGHT_NORMAL", None, 2, topology="mi355x-roce"),
        boundary("combine-ring-not-divisible", NVL_RECV, 288, 289),
        boundary("combine-chunk-exceeds-ring-part", NVL_SEND, 143, 144),
        boundary("combine-chunk-exceeds-ring-part", NVL_SEND, 143, 145),
        boundary("too-few-sms", "num_sms", 4, 2),
        boundary("combine-rdma-chunk-too-small", RDMA_SEND, 8, 7),
        boundary("hidden-not-multiple-of-256", "hidden", 3072, 2880),
    ],
    ("rdma-core",): RDMA_CORE,
    ("Known bugs", ("version", "0.1.1"), ("ep", 16)): [
        boundary("amd-tail-not-drained", "UCCL_EP_ENABLE_AGGRESSIVE_ATOMIC", 1, None, mode="normal", **AMD),
        boundary("two-nearest-efa-nics", "topology", "aws-p5en", "aws-p6-b300"),
        boundary("two-nearest-efa-nics", "version", None, "0.1.1", topology="aws-p6-b300"),
        boundary("posts-unsupported-atomics", "atomics", True, False),
    ],
    ("Older builds", ("ep", 16)): [
        boundary("beyond-release-limits", "topk", 9, 10, version="0.1.1"),
        boundary("beyond-release-limits", "max_topk", 16, None, version="0.1.1", topk=10),
        boundary("sender-lock-fix-assumed", "version", "0.1.1", None, mode="normal", **EFA),
        boundary("sender-lock-fix-assumed", "tokens", 384, 385, mode="normal", **EFA),
    ],
}
