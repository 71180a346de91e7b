"""What the tests that hold for every library need to know about deepep-v1."""

from tests.libraries.rule_boundaries import (
    AFTER_1_2_1,
    AMPERE,
    EXPERTS_DIVIDE,
    GIB,
    NEEDS_IMEX,
    NO_NVFP4,
    NVL_RECV,
    NVL_SEND,
    NVLINK_CHECK,
    P2P_PAIRS,
    PCIE_CARDS,
    RDMA_CORE,
    RDMA_SEND,
    SMALL,
    TOKENS_FIT,
    V1_DISPATCH_LAUNCH,
    boundary,
    cluster,
)
from tests.libraries.small_jobs import (
    ALREADY_DRAINED,
    ALTERNATING_CALLS,
    LATER_BARRIER,
    PAIRED_CALLS,
    PIPELINE_DRAINED,
    SMALL_RDMA_RING,
    TWO_NODES,
)
from tests.libraries.token_counts import ProgramCase, all_by_nic, forwarded, per_rank, per_selection

PROGRAMS = {
    "v1-low-latency": ProgramCase({"mode": "low_latency"}, per_selection),
    "v1-rdma-only": ProgramCase(
        {"mode": "low_latency", "options": {"allow_nvlink_for_low_latency_mode": False}}, all_by_nic(per_selection)
    ),
    "v1-normal": ProgramCase({"mode": "normal"}, forwarded),
    "v1-pcie-path": ProgramCase(
        {"mode": "normal", "options": {"allow_nvlink_for_normal_mode": False}}, all_by_nic(per_rank)
    ),
    "v1-efa-patch": ProgramCase(
        {"mode": "low_latency", "network": "efa", "features": {"efa_patch": True}}, per_selection
    ),
}

SMALL_JOBS = {
    "v1-low-latency": TWO_NODES | ALTERNATING_CALLS,
    "v1-intranode": PAIRED_CALLS | {"mode": "normal", "ep": 2, "tokens": 8, "options": {"num_sms": 2}},
    "v1-pcie-path": PAIRED_CALLS
    | {"mode": "normal", "ep": 2, "tokens": 12}
    | {"options": {"num_sms": 2, "allow_nvlink_for_normal_mode": False, **SMALL_RDMA_RING}},
    "v1-internode": PAIRED_CALLS | {"mode": "normal", "ep": 16, "tokens": 1, "options": {"num_sms": 4}},
}

EQUIVALENT = {
    ("v1-low-latency",): {},
    ("v1-intranode", "v1-pcie-path", "v1-internode"): {
        "dispatch: barrier the NVLink barrier #1": LATER_BARRIER,
        "dispatch: barrier the NVLink barrier #2": LATER_BARRIER,
        "dispatch: barrier the rail barrier #1": LATER_BARRIER,
        "dispatch: flush #2": ALREADY_DRAINED,
        "combine: barrier the NVLink barrier #1": PIPELINE_DRAINED,
        "combine: reset the channel offsets #1": "only dispatch uses them, and it resets them itself",
        "combine: flush #2": ALREADY_DRAINED,
    },
}

BOUNDARIES = {
    ("Build", ("mode", "normal")): [
        boundary("v1-removed", "version", "2.4.9", "2.5.0"),
        boundary("no-ampere-build", "version", "1.2.1", "2.1.0", **AMPERE),
        boundary("nvshmem-required", "version", "1.2.1", "2.1.0", built_with_nvshmem=False),
        boundary("ampere-build-with-nvshmem", "built_with_nvshmem", False, True, DISABLE_SM90_FEATURES=1),
        boundary("aggressive-ptx-off-hopper", "gpu", "h100", "b200", DISABLE_AGGRESSIVE_PTX_INSTRS=0),
        boundary("nvshmem-header-moved", "nvshmem", "3.8.0", "3.10.0"),
        boundary("needs-sm90", "built_with_sm90", False, True, gpu="l20"),
    ],
    ("Normal mode: config and size hints", ("mode", "normal")): [
        boundary("odd-sm-count", "num_sms", 20, 21),
        boundary("no-default-config", "version", "2.1.0", "1.2.1", ep=48),
        boundary("no-default-config", NVL_SEND, 8, None, ep=40),
        boundary("nvl-chunk-exceeds-ring", NVL_SEND, 255, 256),
        boundary("nvl-chunk-exceeds-ring", NVL_SEND, 1, 0),
        boundary("rdma-chunk-exceeds-half-ring", RDMA_SEND, 64, 65),
        boundary("rdma-chunk-exceeds-half-ring", RDMA_SEND, 1, 0),
        boundary("rdma-chunk-exceeds-half-ring", RDMA_SEND, 64, 128),
        boundary("caller-refuses-internode", "ep", 8, 16, **AMPERE),
        boundary("rdma-hint-without-nvshmem", "caller_checks_sm90", True, False, **AMPERE),
        boundary("sm90-check-misses-build", "built_with_sm90", False, True, built_with_nvshmem=False),
    ],
    ("The check for NVLink, which the PCIe path skips", ("mode", "normal")): [
        *NVLINK_CHECK,
        boundary("pcie-gpu-limit", "allow_nvlink_for_normal_mode", False, True, topology=PCIE_CARDS),
        boundary("nvlink-check-skipped", "topology", "a100-ib", "l20-pcie"),
    ],
    ("Buffer", ("mode", "normal")): [
        boundary("deterministic-fill", "fills_new_tensors", False, True),
        boundary("deterministic-fill", "version", "1.2.1", "2.1.0", fills_new_tensors=True),
        boundary("shrink-unknown", "version", "2.1.0", "1.2.1", enable_shrink=True),
        boundary("use-fabric-unknown", "version", "2.1.0", "1.2.1", use_fabric=True),
        boundary("nvl-bytes-invalid", "num_nvl_bytes", GIB + 128, GIB + 64),
        boundary("nvl-bytes-invalid", "num_nvl_bytes", 2 * GIB - 128, 2 * GIB, ep=16),
        boundary("nvl-bytes-invalid", "ep", 8, 16, num_nvl_bytes=2 * GIB),
        boundary("rdma-bytes-invalid", "num_rdma_bytes", 2 * GIB - 128, 2 * GIB, ep=16),
        boundary("rdma-bytes-invalid", "low_latency_mode", True, False, ep=16, num_rdma_bytes=2 * GIB),
        boundary("buffer-too-large", "num_rdma_bytes", 32 * GIB - 128, 32 * GIB, mode="low_latency"),
        boundary("buffer-too-large", "version", "1.2.1", "2.1.0", num_nvl_bytes=32 * GIB),
        boundary("buffer-too-large", "has_hidden_3072", False, True, version="1.2.1", num_nvl_bytes=32 * GIB),
        boundary("channel-too-large", "num_nvl_bytes", 16 * GIB - 128, 16 * GIB, topology=cluster(num_sms=16)),
        boundary("too-many-ranks", "ep", 160, 168),
        boundary("too-many-ranks", "mode", "low_latency", "normal", ep=168),
        boundary("ranks-not-multiple-of-8", "ep", 7, 9),
        boundary("rdma-buffer-on-one-node", "ep", 16, 8, num_rdma_bytes=GIB),
        boundary("rdma-buffer-on-one-node", "low_latency_mode", True, False, mode="low_latency"),
        boundary("too-many-visible-gpus", "gpus_per_node", 8, 9, allow_mnnvl=True),
        boundary("too-many-visible-gpus", "CUDA_VISIBLE_DEVICES", "0,1", "", ep=2, gpus_per_node=9, allow_mnnvl=True),
        boundary("fabric-not-permitted", "imex_channel", True, False, allow_mnnvl=True),
        boundary("fabric-not-permitted", "imex_channel", True, False, allow_mnnvl=True, **AFTER_1_2_1),
        # Combine writes 4096 rows and reads 8 x 4096 x (1 - (7/8)^8) = 21509. At 14336 bytes each, that is 367073280.
        boundary("out-of-gpu-memory", "num_nvl_bytes", 10 * GIB - 367073280, 10 * GIB - 367073279, ranks_per_gpu=8),
        # Combine writes 128 rows and reads 256 x 128, which take 471597056 bytes.
        boundary("out-of-gpu-memory", "num_rdma_bytes", 80 * GIB - 471597056, 80 * GIB - 471597055, mode="low_latency"),
        boundary("ipc-handle-across-hosts", "use_fabric", True, False, topology="nvl72"),
        boundary("ipc-handle-across-hosts", "gpus_per_node", 8, 4),
        boundary("nvl-buffer-would-fail", "use_fabric", True, False, topology="nvl72", mode="low_latency"),
        boundary("no-peer-access", "ep", 2, 4, topology=P2P_PAIRS),
        boundary("needs-nvshmem", "mode", "normal", "low_latency", **AMPERE),
    ],
    ("NVSHMEM initialisation", ("ep", 16)): [
        NEEDS_IMEX,
        *RDMA_CORE,
        boundary("peermem-not-detected", "ep", 8, 16, gpudirect_rdma=False),
        boundary("peer-needs-rdma", "ep", 8, 16, nics_per_node=0),
        boundary("peer-needs-rdma", "nics_per_node", 1, 0, mode="normal"),
        boundary("peer-needs-rdma", "allow_nvlink_for_normal_mode", True, False, mode="normal", ep=8, nics_per_node=0),
        boundary("qp-depth-out-of-range", "NVSHMEM_QP_DEPTH", 32768, 32769),
        boundary("qp-depth-out-of-range", "NVSHMEM_QP_DEPTH", 65, 64),
        boundary("efa-patch-wrong-base", "nvshmem", "3.7.0", "3.6.5", efa_patch=True),
        boundary("efa-patch-wrong-base", "version", "1.2.1", "2.1.0", efa_patch=True),
        boundary("nic-lacks-ibgda", "ep", 8, 16, topology="aws-p5en"),
        boundary("nic-lacks-ibgda", "topology", "h100-ib", "mi355x-roce", mode="normal", gpu="h100"),
        boundary("nic-lacks-ibgda", "NVSHMEM_REMOTE_TRANSPORT", None, "ibrc", topology="aws-p5", efa_patch=True),
        boundary("libfabric-retries-exhausted", "ep", 64, 128, topology="aws-p5en", efa_patch=True),
    ],
    ("Any kernel launch", ("mode", "normal")): [
        boundary("built-for-wrong-arch", "TORCH_CUDA_ARCH_LIST", "9.0;10.0", "9.0", gpu="b300"),
        boundary("built-for-wrong-arch", "TORCH_CUDA_ARCH_LIST", "9.0+PTX", "10.3", gpu="b200"),
        boundary("shared-memory-too-small", "num_sms", 56, 58, ep=16),
        boundary("shared-memory-too-small", "topology", cluster(shared_memory_kib=192), cluster(shared_memory_kib=191)),
        NO_NVFP4,
        boundary("unsupported-dtype", "sglang_wheel", True, False, dispatch_dtype="nvfp4", mode="low_latency"),
        boundary("unsupported-dtype", "mode", "low_latency", "normal", dispatch_dtype="nvfp4", sglang_wheel=True),
        boundary("fp8-in-ampere-build", "dispatch_dtype", None, "fp8", **AMPERE),
    ],
    ("Low-latency mode", ("mode", "low_latency")): [
        boundary("qp-depth-too-small", "max_tokens", 511, 512, NVSHMEM_QP_DEPTH=1024),
        boundary("qp-depth-too-small", "version", "1.2.1", "2.1.0", NVSHMEM_QP_DEPTH=256),
        boundary("qp-depth-too-small", "has_hidden_3072", False, True, version="1.2.1", NVSHMEM_QP_DEPTH=256),
        boundary("not-a-low-latency-buffer", "low_latency_mode", True, False),
        boundary("not-a-low-latency-buffer", "low_latency_mode", True, False, ep=16),
        boundary("hidden-not-multiple-of-128", "hidden", 2944, 2880),
        TOKENS_FIT,
        EXPERTS_DIVIDE,
        boundary("buffer-too-small", "num_rdma_bytes", 1908410496 - 128, 1908410496 - 256),
        boundary("async-with-hook", "async_finish", False, True, return_recv_hook=True),
        boundary("slots-not-multiple-of-4", "max_tokens", None, 3, tokens=3, ep=2),
        boundary("fp8-hidden-not-multiple-of-512", "dispatch_dtype", "bf16", "fp8", hidden=2304),
        boundary("ue8m0-without-rounding", "round_scale", None, False, use_ue8m0=True),
        boundary("ue8m0-without-rounding", "round_scale", None, False, use_ue8m0=True, dispatch_dtype="bf16"),
        boundary("no-warp-for-expert", "experts", 32 * 132, 32 * 132 + 8, **SMALL),
        boundary("topk-too-large", "topk", 11, 12),
        boundary("topk-too-large", "topk", 16, 17, sglang_wheel=True),
        boundary("unsupported-hidden", "sglang_wheel", True, False, hidden=3584),
        boundary("unsupported-hidden", "version", "2.1.0", "1.2.1", hidden=3072),
        boundary("cooperative-grid-exceeds-sms", "experts", 234, 236, ep=2, gpu="h20", fits_grid_to_sms=False),
        boundary("too-many-experts-per-sm", "experts", 1848, 1856, **SMALL),
        boundary("too-few-experts", "experts", 2, 1, ep=1, topk=1),
        boundary("qp-check-without-rdma", "nvshmem", "3.5.21", "3.6.5", nics_per_node=0),
        boundary("too-few-qps", "num_qps_per_rank", 32, 31),
        boundary("zero-copy-with-logfmt", "zero_copy", False, True, use_logfmt=True),
    ],
    ("Normal mode: every path", ("mode", "normal")): [
        boundary("token-not-multiple-of-16-bytes", "dispatch_dtype", "bf16", "fp8", hidden=1032),
        EXPERTS_DIVIDE,
        boundary("too-many-local-experts", "experts", 8 * 1024, 8 * 1025),
    ],
    ("Normal mode: intranode", ("mode", "normal")): [
        *V1_DISPATCH_LAUNCH,
        boundary("buffer-too-small", "num_nvl_bytes", GIB, 0),
        boundary("too-many-local-experts", "experts", 8 * 128, 8 * 129),
        boundary("unsupported-ranks", "ep", 4, 6),
        # Dispatch takes 4 x 64 + 16 x 80 + 80 x 256 x (7168 + 4 + 96 + 224) bytes.
        boundary("buffer-too-small", "num_nvl_bytes", 153437696, 153437695),
        # Combine takes 8 x 80 + 80 x 256 x (14336 + 4 + 32) bytes.
        boundary("combine-buffer-too-small", "num_nvl_bytes", 294339200, 294339199),
        boundary("token-exceeds-tma-buffer", "hidden", 8176, 8192, dispatch_dtype="bf16"),
        boundary("token-exceeds-tma-buffer", "gpu", "a100", "h100", hidden=1032, dispatch_dtype="bf16"),
    ],
    ("Normal mode: internode", ("mode", "normal"), ("ep", 16)): [
        boundary("worst-tokens-across-nodes", "ep", 8, 16, num_worst_tokens=1),
        boundary("worst-tokens-across-nodes", "has_use_fabric", True, False, version="1.2.1", num_worst_tokens=1),
        # A rank receives 16 x 16 x (1 - (15/16)^8) = 103 tokens, and a node has 288 / 2 slots.
        boundary("combine-sends-padding", "num_worst_tokens", 103 + 144, 103 + 145, tokens=16, **AFTER_1_2_1),
        *V1_DISPATCH_LAUNCH,
        # By get_rdma_clean_meta and get_nvl_clean_meta in internode.cu, combine's ring buffers take
        # 10 x 2 x 2 x (80 + 132 x 14384) and 10 x 8 x (24 + 288 x 14384) bytes. Dispatch's are smaller.
        boundary("rdma-buffer-overrun", "num_rdma_bytes", 75950720, 75950719),
        boundary("buffer-too-small", "num_nvl_bytes", 331409280, 331409279),
        # In BF16, dispatch's are the larger: 10 x 2 x 2 x (80 + 140 x 14416) and 10 x 8 x (24 + 288 x 14416) bytes.
        boundary("rdma-buffer-overrun", "num_rdma_bytes", 80732800, 80732799, dispatch_dtype="bf16"),
        boundary("buffer-too-small", "num_nvl_bytes", 332146560, 332146559, dispatch_dtype="bf16"),
        # With rings of 1,200 slots, combine takes 690 MB, which is within the two steps of the heap but not the first.
        boundary("rdma-buffer-too-small", "num_rdma_bytes", 2**29 + 128, 2**29, num_max_rdma_chunked_recv_tokens=1200),
        # Combine's hint is 10 x 2 x (144 + 2 x ring x 16408) bytes, and its ring is whole chunks of 12.
        boundary(
            "buffer-exceeds-int32",
            "num_max_rdma_chunked_recv_tokens",
            3264,
            3265,
            num_rdma_bytes=2 * GIB,
            low_latency_mode=True,
        ),
        boundary("unsupported-node-count", "version", "2.1.0", "1.2.1", ep=24),
        boundary("unsupported-node-count", "has_hidden_3072", True, False, version="1.2.1", ep=24),
        boundary("too-many-experts-per-node", "experts", 1024, 1040),
        boundary("too-few-qps", "num_qps_per_rank", 10, 11),
        boundary("too-few-qps", "num_qps_per_rank", 20, 19),
        boundary("token-exceeds-tma-buffer", "hidden", 7936, 8192),
        boundary("token-exceeds-tma-buffer", "hidden", 7936, 8192, dispatch_dtype="bf16"),
        boundary("token-reaches-too-many-nodes", "topk_groups", 8, 9, ep=128, groups=16, topk=16, tokens=16),
        boundary("too-few-sms", "num_sms", 4, 2),
        boundary("combine-ring-not-divisible", NVL_RECV, 288, 289),
        boundary("combine-chunk-exceeds-ring-part", RDMA_SEND, 35, 36, ep=64),
        boundary("combine-chunk-exceeds-ring-part", NVL_SEND, 143, 145),
        boundary("combine-ring-part-too-small", NVL_SEND, 132, 133),
        boundary("combine-rdma-chunk-too-small", RDMA_SEND, 12, 11),
        boundary("hidden-not-multiple-of-256", "hidden", 3072, 2880),
        boundary("hidden-not-multiple-of-256", "hidden", 3072, 2944, dispatch_dtype="fp8"),
    ],
    ("Normal mode: the PCIe path", ("mode", "normal"), ("allow_nvlink_for_normal_mode", False)): [
        # Combine's ring buffers take 10 x 8 x (16 + 2 x 132 x 14368) bytes.
        boundary("rdma-buffer-too-small", "num_rdma_bytes", 303453440, 303453439),
        boundary("rdma-buffer-overrun", "num_rdma_bytes", 2**28, 2**20, num_max_rdma_chunked_recv_tokens=60),
        # Combine's hint is 10 x 8 x (16 + 2 x ring x 16400) bytes, and its ring is whole chunks of 6.
        boundary("buffer-exceeds-int32", "num_max_rdma_chunked_recv_tokens", 816, 817, num_rdma_bytes=2 * GIB),
        boundary("unsupported-ranks", "ep", 16, 32),
        *V1_DISPATCH_LAUNCH,
        boundary("too-few-qps", "num_qps_per_rank", 10, 9),
        boundary("token-reaches-too-many-ranks", "topk", 8, 9, ep=16, routing="balanced", tokens=16),
    ],
    ("Known bugs of NVSHMEM", ("network", "roce")): [
        boundary("nvshmem-ah-uninitialised", "nvshmem", "3.5.19", "3.4.5"),
        boundary("nvshmem-ah-uninitialised", "network", "infiniband", "roce"),
        boundary("nvshmem-ah-uninitialised", "ep", 8, 16, mode="normal"),
        boundary("nvshmem-ah-uninitialised", "nvshmem_clears_ah_attr", True, None, nvshmem="3.4.5"),
    ],
    ("Known bugs", ("version", "1.2.1")): [
        boundary("combine-stage-not-fenced", "tokens", 256, 257),
        boundary("combine-stage-not-fenced", "version", "2.1.0", "2.0.0", tokens=257),
        # Combine's tokens take 10 channels x 8 ranks x 14336 bytes per slot, which passes 2 GiB at 1873 slots.
        boundary("buffer-offset-overflows", NVL_RECV, 1872, 1873, mode="normal"),
        boundary("buffer-offset-overflows", "num_rdma_bytes", 32 * GIB - 128, 32 * GIB),
        boundary("buffer-offset-overflows", "has_hidden_3072", True, False, num_rdma_bytes=32 * GIB),
    ],
}
