"""What the tests that hold for every library need to know about deepep-v2."""

from tests.libraries.rule_boundaries import (
    EXPERTS_DIVIDE,
    GIB,
    KNOWN_GPU,
    NEEDS_IMEX,
    NEEDS_SM90,
    NO_NVFP4,
    NO_NVLINK,
    NVLINK_CHECK,
    OWN_GPUS,
    RDMA_CORE,
    SMS_FIT,
    TOKENS_FIT,
    boundary,
    cluster,
)
from tests.libraries.small_jobs import PAIRED_CALLS, PIPELINE_DRAINED, RUNG_LATER, TWO_NODES
from tests.libraries.token_counts import ProgramCase, forwarded, per_rank

EFA = {"topology": "aws-p5en"}
UNORDERED = {"features": {"unordered_kernels": True}}
DIRECT = {"options": {"allow_hybrid_mode": False}}
V2_5 = {"version": "2.5.0"}
BONDS = cluster(nodes=2)
BONDS.graph["nic_names"] = tuple(f"mlx5_bond_{index}" for index in range(8))

PROGRAMS = {
    "v2-hybrid": ProgramCase({"mode": "normal"}, forwarded),
    "v2-direct": ProgramCase({"mode": "normal"} | DIRECT | V2_5, per_rank),
    "v2-efa-proxy": ProgramCase({"mode": "normal"} | EFA, forwarded),
    "v2-efa-unordered": ProgramCase({"mode": "normal"} | EFA | UNORDERED, forwarded),
}

SMALL_JOBS = {
    "v2-direct": PAIRED_CALLS | TWO_NODES | DIRECT | V2_5,
    "v2-hybrid": PAIRED_CALLS | TWO_NODES | {"tokens": 2},
    "v2-efa-unordered": PAIRED_CALLS | TWO_NODES | EFA | UNORDERED | {"tokens": 2},
    "v2-engram": {"mode": "engram", "ep": 2, "tokens": 4000, "calls": ["fetch"] * 2, "nccl": "2.32.3"}
    | {"options": {"num_qps": 1, "allow_hybrid_mode": False}, "features": {"ring_last_get": True}},
    "v2-engram-with-dump": {"mode": "engram", "ep": 2, "tokens": 100, "options": {"num_qps": 1}},
}

EQUIVALENT = {
    ("v2-direct",): {"dispatch: doorbell of signal the notify counts #1": RUNG_LATER},
    ("v2-hybrid", "v2-efa-unordered"): {"dispatch: barrier tag 7 #1": PIPELINE_DRAINED},
    ("v2-engram",): {},
    ("v2-engram-with-dump",): {},
}

BOUNDARIES = {
    ("Import and buffer",): [
        NEEDS_SM90,
        KNOWN_GPU,
        *OWN_GPUS,
        boundary("nccl-too-old", "nccl", "2.30.4", "2.30.3"),
        boundary("nccl-too-old", "nccl", "2.32.3", "2.32.2", **V2_5),
        boundary("nvcc-too-old", "nvcc_version", "13.1", "13.0", **V2_5),
        boundary("torch-too-old", "torch", "2.10.0", "2.9.1"),
        *NVLINK_CHECK,
        NEEDS_IMEX,
        boundary("buffer-not-aligned", "num_bytes", GIB, GIB + 2**20),
        boundary("buffer-not-aligned", "num_bytes", 2**21, 0),
        boundary(
            "gin-unavailable", "allow_hybrid_mode", True, False, topology=cluster(nodes=2, without=["spine"]), ep=16
        ),
        boundary("gin-unavailable", "EP_DISABLE_GIN", None, 0, nics_per_node=0),
        boundary("nccl-turns-gin-off", "ep", 1, 2, NCCL_GIN_ENABLE=0),
        boundary("nccl-turns-gin-off", "NCCL_IB_DISABLE", 0, 1),
        boundary("gin-unavailable", "gpudirect_rdma", True, False, ep=16),
        boundary("nccl-turns-gin-off", "version", "2.1.0", "2.5.0", ep=1, NCCL_GIN_ENABLE=0),
        boundary("nccl-turns-gin-off", "topology", "aws-p5en", "h100-ib", ep=16, NCCL_IB_DISABLE=1),
        boundary("nccl-too-old-for-efa", "nccl", "2.31.2", "2.30.7", ep=16, **EFA),
        boundary("gin-type-unavailable", "topology", "aws-p5en", "aws-p5", ep=16, NCCL_GIN_TYPE=5),
        boundary("gin-type-unavailable", "NCCL_GIN_TYPE", 2, 3, ep=16, **EFA),
        boundary("gdaki-unavailable", "NCCL_GIN_TYPE", 3, 2, **V2_5),
        boundary("gdaki-unavailable", "unordered_kernels", True, False, ep=16, **EFA, **V2_5),
        boundary("gin-lacks-strong-signals", "NCCL_SYM_GIN_KERNELS_ENABLE", 0, 1, ep=16, NCCL_GIN_TYPE=5, **EFA),
        boundary("gin-disabled", "ep", 8, 16, EP_DISABLE_GIN=1),
        boundary("gin-disabled", "mode", "normal", "engram", EP_DISABLE_GIN=1),
        boundary("gin-backend-not-gdaki", "NCCL_GIN_TYPE", 3, 2, ep=16),
        boundary("gin-backend-not-gdaki", "unordered_kernels", True, False, ep=16, **EFA),
        boundary("too-many-qps", "num_allocated_qps", 1024, 1025, **V2_5),
        boundary("nccl-build-runtime-mismatch", "built_with_nccl", "2.31.0", "2.30.7", nccl="2.32.3"),
        boundary("unequal-domains", "ep", 16, 12),
        boundary("windows-disabled", "NCCL_WIN_ENABLE", 1, 0),
        # Combine writes 128 rows and reads 672. At 14336 bytes each, that is 11468800.
        boundary("out-of-gpu-memory", "num_bytes", 80 * GIB - 11468800, 80 * GIB - 11468799),
        boundary("too-many-ranks", "ep", 1024, 1032, ranks_per_gpu=8),
        boundary("nvcc-too-old", "nvcc_version", "12.10", "12.2"),
    ],
    ("Every call",): [
        boundary("too-few-qps", "num_qps", 17, 18, num_allocated_qps=17),
        NO_NVFP4,
        TOKENS_FIT,
        boundary("buffer-too-small", "num_bytes", 14400 * 128 * 8, 14400 * 128 * 8 - 1),
        boundary("buffer-too-small", "tokens", 8192, 8193, mode="engram", hidden=128, num_bytes=2**21),
    ],
    ("Engram fetch in 2.5", ("mode", "engram"), ("version", "2.5.0"), ("hidden", 128)): [
        boundary("nccl-too-old-for-import", "nccl", "2.32.3", "2.31.2"),
        boundary("entry-not-multiple-of-64-bytes", "hidden", 96, 112),
        boundary("too-many-engram-qps", "num_qps", 256, 257),
        # Four SMs have 128 warps, for 8 peers.
        boundary("too-few-engram-warps", "num_qps", 16, 17, topology=cluster(num_sms=4)),
    ],
    ("Dispatch and combine",): [
        EXPERTS_DIVIDE,
        boundary("cpu-sync-with-cached-handle", "do_cpu_sync", None, True, cached_handle=True),
        boundary("padding-without-expand", "do_expand", None, False, do_zero_padding=True),
        SMS_FIT,
        boundary("token-not-multiple-of-32-bytes", "dispatch_dtype", "bf16", "fp8", hidden=1040),
        boundary("too-many-experts", "experts", 2048, 2056),
        boundary("too-many-local-experts", "experts", 512, 514, ep=2),
        boundary("too-many-local-experts", "experts", 1024, 1026, ep=2, **V2_5),
        boundary("topk-too-large", "topk", 32, 33),
        boundary("token-exceeds-shared-memory", "ep", 8, 16, hidden=65536),
        boundary("hidden-not-multiple-of-256", "hidden", 2816, 2880),
    ],
    # A block has 4 notify warps, and 15 that each stage a BF16 token.
    ("Direct kernels", ("allow_hybrid_mode", False)): [
        boundary("too-few-threads", "ep", 608, 616, dispatch_dtype="bf16", ranks_per_gpu=8),
    ],
    ("Hybrid kernels", ("ep", 16)): [
        boundary("link-speed-unknown", "num_sms", None, 0, topology=NO_NVLINK),
        boundary("link-speed-unknown", "num_sms", 12, 0, **EFA),
        boundary("bond-misleads-sm-estimate", "ports_per_nic", 1, 2),
        boundary("bond-misleads-sm-estimate", "topology", "h100-ib", BONDS),
        boundary("too-many-hybrid-sms", "num_sms", 160, 161),
        boundary("too-many-domains", "ep", 256, 264),
        ("domain-too-large", {}, {"ep": 128, "gpus_per_node": 64}, {"ep": 144, "topology": "nvl72"}),
        boundary("too-few-sms", "num_sms", 2, 1),
        boundary("too-few-sms", "num_sms", 2, 1, **V2_5),
    ],
    ("rdma-core",): RDMA_CORE,
    ("Known bugs",): [
        boundary("direct-barrier-not-fenced", "ep", 8, 16, allow_hybrid_mode=False),
        boundary("direct-barrier-not-fenced", "gpus_per_node", 1, 2, allow_hybrid_mode=False),
        boundary("direct-barrier-not-fenced", "version", "2.5.0", "2.1.0", allow_hybrid_mode=False, ep=16),
        boundary("zero-padding-does-not-compile", "nvcc_version", "13.1", "13.0", do_zero_padding=True, gpu="b200"),
        boundary("zero-padding-does-not-compile", "gpu", "h100", "b200", do_zero_padding=True),
    ],
}
