"""For every rule, a job on each side of it: `(finding, what both state, what holds, what breaks)`.

A key that is no key of a scenario's tables is an option, a feature or, in capitals, an environment variable.
`None` leaves a key out. Rows are grouped by their rules' stage, with the keys that get a job to it.
"""

import epsim

GIB = 2**30
NVL_SEND, NVL_RECV = "num_max_nvl_chunked_send_tokens", "num_max_nvl_chunked_recv_tokens"
RDMA_SEND = "num_max_rdma_chunked_send_tokens"
DOMAIN = "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"


def cluster(preset="h100-ib", nodes=1, *, without=(), **gpu):
    """A preset with some of its GPU's figures changed, and some kinds of device taken out."""
    graph = epsim.cluster_graph(preset, nodes=nodes)
    graph.graph["gpu"] = graph.graph["gpu"].model_copy(update=gpu)
    graph.remove_nodes_from([name for name, kind in graph.nodes(data="kind") if kind in without])
    return graph


def edge(finding, key, holds, breaks, **both):
    return finding, both, {key: holds}, {key: breaks}


PCIE_CARDS, BRIDGELESS = cluster(name="NVIDIA H100 PCIE"), cluster(name="NVIDIA H100 PCIE", without=["nvswitch"])
NO_NVLINK = cluster(nodes=2, without=["nvswitch"])
ISLANDS = cluster(without=["nvswitch", "socket"])
"""Peer access only between the two GPUs of a PCIe switch."""
AMPERE = {"topology": "a100-ib"}
SMALL = {"hidden": 2048, "tokens": 4}

NVLINK_CHECK = [
    edge("pcie-gpu-limit", "ep", 2, 4, topology=PCIE_CARDS),
    edge("pcie-pair-without-nvlink", "topology", PCIE_CARDS, BRIDGELESS, ep=2),
]
EXPERTS_DIVIDE = edge("experts-not-divisible", "experts", 256, 257)
TOKENS_FIT = edge("tokens-exceed-max", "tokens", 128, 129, max_tokens=128)
NO_NVFP4 = edge("unsupported-dtype", "dispatch_dtype", "fp8", "nvfp4")
NEEDS_IMEX = edge("mnnvl-without-imex", "imex_channel", True, False, topology="nvl72")
NEEDS_SM90 = edge("needs-sm90", "gpu", "h20", "l20")
SMS_EXIST = edge("too-many-sms", "num_sms", 132, 134)

V1 = {
    ("Build", ("mode", "normal")): [
        edge("no-ampere-build", "version", "1.2.1", "2.1.0", **AMPERE),
        edge("nvshmem-required", "version", "1.2.1", "2.1.0", built_with_nvshmem=False),
        edge("ampere-build-with-nvshmem", "built_with_nvshmem", False, True, DISABLE_SM90_FEATURES=1),
        edge("aggressive-ptx-off-hopper", "gpu", "h100", "b200", DISABLE_AGGRESSIVE_PTX_INSTRS=0),
        edge("nvshmem-header-moved", "nvshmem", "3.8.0", "3.10.0"),
        edge("needs-sm90", "built_with_sm90", False, True, gpu="l20"),
    ],
    ("Normal mode: config and size hints", ("mode", "normal")): [
        edge("odd-sm-count", "num_sms", 20, 21),
        edge("no-default-config", "version", "2.1.0", "1.2.1", ep=48),
        edge("no-default-config", NVL_SEND, 8, None, ep=40),
        edge("nvl-chunk-exceeds-ring", NVL_SEND, 255, 256),
        edge("nvl-chunk-exceeds-ring", NVL_SEND, 1, 0),
        edge("rdma-chunk-exceeds-half-ring", RDMA_SEND, 64, 65),
        edge("rdma-chunk-exceeds-half-ring", RDMA_SEND, 1, 0),
        edge("caller-refuses-internode", "ep", 8, 16, **AMPERE),
        edge("rdma-hint-without-nvshmem", "caller_checks_sm90", True, False, **AMPERE),
        edge("sm90-check-misses-build", "built_with_sm90", False, True, built_with_nvshmem=False),
    ],
    ("The check for NVLink, which the PCIe path skips", ("mode", "normal")): [
        *NVLINK_CHECK,
        edge("pcie-gpu-limit", "allow_nvlink_for_normal_mode", False, True, topology=PCIE_CARDS),
        edge("nvlink-check-skipped", "topology", "a100-ib", "l20-pcie"),
    ],
    ("Buffer", ("mode", "normal")): [
        edge("deterministic-fill", "fills_new_tensors", False, True),
        edge("deterministic-fill", "version", "1.2.1", "2.1.0", fills_new_tensors=True),
        edge("shrink-unknown", "version", "2.1.0", "1.2.1", enable_shrink=True),
        edge("use-fabric-unknown", "version", "2.1.0", "1.2.1", use_fabric=True),
        edge("nvl-bytes-invalid", "num_nvl_bytes", GIB + 128, GIB + 64),
        edge("nvl-bytes-invalid", "num_nvl_bytes", 2 * GIB - 128, 2 * GIB, ep=16),
        edge("nvl-bytes-invalid", "ep", 8, 16, num_nvl_bytes=2 * GIB),
        edge("rdma-bytes-invalid", "num_rdma_bytes", 2 * GIB - 128, 2 * GIB, ep=16),
        edge("rdma-bytes-invalid", "low_latency_mode", True, False, ep=16, num_rdma_bytes=2 * GIB),
        edge("buffer-too-large", "num_rdma_bytes", 32 * GIB - 128, 32 * GIB, mode="low_latency"),
        edge("buffer-too-large", "version", "1.2.1", "2.1.0", num_nvl_bytes=32 * GIB),
        edge("channel-too-large", "num_nvl_bytes", 16 * GIB - 128, 16 * GIB, topology=cluster(num_sms=16)),
        edge("too-many-ranks", "ep", 160, 168),
        edge("too-many-ranks", "mode", "low_latency", "normal", ep=168),
        edge("ranks-not-multiple-of-8", "ep", 7, 9),
        edge("rdma-buffer-on-one-node", "ep", 16, 8, num_rdma_bytes=GIB),
        edge("too-many-visible-gpus", "gpus_per_node", 8, 9, allow_mnnvl=True),
        edge("too-many-visible-gpus", "CUDA_VISIBLE_DEVICES", "0,1", "", ep=2, gpus_per_node=9, allow_mnnvl=True),
        edge("fabric-not-permitted", "imex_channel", True, False, allow_mnnvl=True),
        # 4096 tokens out, and 8 x 4096 x (1 - (7/8)^8) = 21509 in, of 14336 bytes: 367073280.
        edge("out-of-gpu-memory", "num_nvl_bytes", 10 * GIB - 367073280, 10 * GIB - 367073279, ranks_per_gpu=8),
        # 128 tokens out, and 256 x 128 slots in: 471597056.
        edge("out-of-gpu-memory", "num_rdma_bytes", 80 * GIB - 471597056, 80 * GIB - 471597055, mode="low_latency"),
        edge("ipc-handle-across-hosts", "use_fabric", True, False, topology="nvl72"),
        edge("ipc-handle-across-hosts", "gpus_per_node", 8, 4),
        edge("nvl-buffer-would-fail", "use_fabric", True, False, topology="nvl72", mode="low_latency"),
        edge("no-peer-access", "ep", 2, 4, topology=ISLANDS),
        edge("needs-nvshmem", "mode", "normal", "low_latency", **AMPERE),
    ],
    ("NVSHMEM's start", ("ep", 16)): [
        NEEDS_IMEX,
        edge("peermem-not-detected", "ep", 8, 16, gpudirect_rdma=False),
        edge("peer-needs-rdma", "ep", 8, 16, nics_per_node=0),
        edge("peer-needs-rdma", "nics_per_node", 1, 0, mode="normal"),
        edge("peer-needs-rdma", "allow_nvlink_for_normal_mode", True, False, mode="normal", ep=8, nics_per_node=0),
        edge("qp-depth-out-of-range", "NVSHMEM_QP_DEPTH", 32768, 32769),
        edge("qp-depth-out-of-range", "NVSHMEM_QP_DEPTH", 65, 64),
    ],
    ("Any kernel launch", ("mode", "normal")): [
        edge("built-for-wrong-arch", "TORCH_CUDA_ARCH_LIST", "9.0;10.0", "9.0", gpu="b300"),
        edge("built-for-wrong-arch", "TORCH_CUDA_ARCH_LIST", "9.0+PTX", "10.3", gpu="b200"),
        edge("shared-memory-too-small", "num_sms", 56, 58, ep=16),
        edge("shared-memory-too-small", "topology", cluster(shared_memory_kib=192), cluster(shared_memory_kib=191)),
        NO_NVFP4,
        edge("fp8-in-ampere-build", "dispatch_dtype", None, "fp8", **AMPERE),
    ],
    ("Low-latency mode", ("mode", "low_latency")): [
        edge("qp-depth-too-small", "max_tokens", 511, 512, NVSHMEM_QP_DEPTH=1024),
        edge("qp-depth-too-small", "version", "1.2.1", "2.1.0", NVSHMEM_QP_DEPTH=256),
        edge("not-a-low-latency-buffer", "low_latency_mode", True, False),
        edge("hidden-not-multiple-of-128", "hidden", 2944, 2880),
        TOKENS_FIT,
        EXPERTS_DIVIDE,
        edge("buffer-too-small", "num_rdma_bytes", 1908410496 - 128, 1908410496 - 256),
        edge("async-with-hook", "async_finish", False, True, return_recv_hook=True),
        edge("slots-not-multiple-of-4", "max_tokens", None, 3, tokens=3, ep=2),
        edge("fp8-hidden-not-multiple-of-512", "dispatch_dtype", "bf16", "fp8", hidden=2304),
        edge("ue8m0-without-rounding", "round_scale", None, False, use_ue8m0=True),
        edge("no-warp-for-expert", "experts", 32 * 132, 32 * 132 + 8, **SMALL),
        edge("topk-too-large", "topk", 11, 12),
        edge("unsupported-hidden", "version", "2.1.0", "1.2.1", hidden=3072),
        edge("cooperative-grid-exceeds-sms", "experts", 234, 236, ep=2, gpu="h20", fits_grid_to_sms=False),
        edge("too-many-experts-per-sm", "experts", 1848, 1856, **SMALL),
        edge("too-few-experts", "experts", 2, 1, ep=1, topk=1),
        edge("qp-check-without-rdma", "nvshmem", "3.5.21", "3.6.5", nics_per_node=0),
        edge("too-few-qps", "num_qps_per_rank", 32, 31),
        edge("zero-copy-with-logfmt", "zero_copy", False, True, use_logfmt=True),
    ],
    ("Normal mode: every path", ("mode", "normal")): [
        edge("token-not-multiple-of-16-bytes", "dispatch_dtype", "bf16", "fp8", hidden=1032),
        EXPERTS_DIVIDE,
        edge("too-many-local-experts", "experts", 8 * 1024, 8 * 1025),
        SMS_EXIST,
        edge("topk-too-large", "topk", 32, 33),
    ],
    ("Normal mode: intranode", ("mode", "normal")): [
        edge("too-many-local-experts", "experts", 8 * 128, 8 * 129),
        edge("unsupported-ranks", "ep", 4, 6),
        # 4 x 64 + 16 x 80 + 80 x 256 x (7168 + 4 + 96 + 224), and 8 x 80 + 80 x 256 x (14336 + 4 + 32).
        edge("buffer-too-small", "num_nvl_bytes", 153437696, 153437695),
        edge("combine-buffer-too-small", "num_nvl_bytes", 294339200, 294339199),
        edge("token-exceeds-tma-buffer", "hidden", 8176, 8192, dispatch_dtype="bf16"),
        edge("token-exceeds-tma-buffer", "gpu", "a100", "h100", hidden=1032, dispatch_dtype="bf16"),
    ],
    ("Normal mode: internode", ("mode", "normal"), ("ep", 16)): [
        edge("worst-tokens-across-nodes", "ep", 8, 16, num_worst_tokens=1),
        # Combine's are the larger: 10 x 2 x (144 + 2 x 132 x 14384), and 10 x 8 x (28 + 288 x 14384).
        edge("rdma-buffer-too-small", "num_rdma_bytes", 75950400, 75950399),
        edge("buffer-too-small", "num_nvl_bytes", 331409600, 331409599),
        edge("buffer-exceeds-int32", "num_rdma_bytes", 2 * GIB - 128, 2 * GIB, low_latency_mode=True),
        edge("unsupported-node-count", "version", "2.1.0", "1.2.1", ep=24),
        edge("too-many-experts-per-node", "experts", 1024, 1040),
        edge("too-few-qps", "num_qps_per_rank", 10, 11),
        edge("too-few-qps", "num_qps_per_rank", 20, 19),
        edge("token-exceeds-tma-buffer", "hidden", 7936, 8192),
        edge("token-reaches-too-many-nodes", "topk_groups", 8, 9, ep=128, groups=16, topk=16, tokens=16),
        edge("too-few-sms", "num_sms", 4, 2),
        edge("combine-ring-not-divisible", NVL_RECV, 288, 289),
        edge("combine-chunk-exceeds-ring-part", RDMA_SEND, 35, 36, ep=64),
        edge("combine-ring-part-too-small", NVL_SEND, 132, 133),
        edge("combine-rdma-chunk-too-small", RDMA_SEND, 12, 11),
        edge("hidden-not-multiple-of-256", "hidden", 3072, 2880),
    ],
    ("Normal mode: the PCIe path", ("mode", "normal"), ("allow_nvlink_for_normal_mode", False)): [
        # 10 x 8 x (16 + 2 x 132 x 14368).
        edge("rdma-buffer-too-small", "num_rdma_bytes", 303453440, 303453439),
        edge("buffer-exceeds-int32", "num_rdma_bytes", 2 * GIB - 128, 2 * GIB),
        edge("unsupported-ranks", "ep", 16, 32),
        edge("too-few-qps", "num_qps_per_rank", 10, 9),
        edge("token-reaches-too-many-ranks", "topk", 8, 9, ep=16, routing="balanced", tokens=16),
    ],
}

V2 = {
    ("Import and buffer",): [
        NEEDS_SM90,
        edge("nccl-too-old", "nccl", "2.30.4", "2.30.3"),
        edge("torch-too-old", "torch", "2.10.0", "2.9.1"),
        *NVLINK_CHECK,
        NEEDS_IMEX,
        edge("buffer-not-aligned", "num_bytes", GIB, GIB + 2**20),
        edge("buffer-not-aligned", "num_bytes", 2**21, 0),
        edge("gin-unavailable", "allow_hybrid_mode", True, False, topology=cluster(nodes=2, without=["spine"]), ep=16),
        edge("gin-unavailable", "EP_DISABLE_GIN", None, 0, nics_per_node=0),
        edge("nccl-turns-gin-off", "ep", 1, 2, NCCL_GIN_ENABLE=0),
        edge("nccl-turns-gin-off", "NCCL_IB_DISABLE", 0, 1),
        edge("gin-unavailable", "gpudirect_rdma", True, False, ep=16),
        edge("gin-disabled", "ep", 8, 16, EP_DISABLE_GIN=1),
        edge("gin-disabled", "mode", "normal", "engram", EP_DISABLE_GIN=1),
        edge("gin-backend-not-gdaki", "NCCL_GIN_TYPE", 3, 2, ep=16),
        edge("nccl-build-runtime-mismatch", "built_with_nccl", "2.31.0", "2.30.7", nccl="2.32.3"),
        edge("unequal-domains", "ep", 16, 12),
        edge("windows-disabled", "NCCL_WIN_ENABLE", 1, 0),
        # 128 tokens out and 672 in, of 14336 bytes: 11468800.
        edge("out-of-gpu-memory", "num_bytes", 80 * GIB - 11468800, 80 * GIB - 11468799),
        edge("too-many-ranks", "ep", 1024, 1032, ranks_per_gpu=8),
        edge("nvcc-too-old", "nvcc_version", "12.10", "12.2"),
    ],
    ("Every call",): [
        edge("too-few-qps", "num_qps", 17, 18, num_allocated_qps=17),
        NO_NVFP4,
        TOKENS_FIT,
        edge("buffer-too-small", "num_bytes", 14400 * 128 * 8, 14400 * 128 * 8 - 1),
        edge("buffer-too-small", "tokens", 8192, 8193, mode="engram", hidden=128, num_bytes=2**21),
    ],
    ("Dispatch and combine",): [
        EXPERTS_DIVIDE,
        edge("cpu-sync-with-cached-handle", "do_cpu_sync", None, True, cached_handle=True),
        edge("padding-without-expand", "do_expand", None, False, do_zero_padding=True),
        SMS_EXIST,
        edge("token-not-multiple-of-32-bytes", "dispatch_dtype", "bf16", "fp8", hidden=1040),
        edge("too-many-experts", "experts", 2048, 2056),
        edge("too-many-local-experts", "experts", 512, 514, ep=2),
        edge("topk-too-large", "topk", 32, 33),
        edge("token-exceeds-shared-memory", "ep", 8, 16, hidden=65536),
        edge("hidden-not-multiple-of-256", "hidden", 2816, 2880),
    ],
    # 4 notify warps, and 15 that each stage a BF16 token.
    ("Direct kernels", ("allow_hybrid_mode", False)): [
        edge("too-few-threads", "ep", 608, 616, dispatch_dtype="bf16", ranks_per_gpu=8),
    ],
    ("Hybrid kernels", ("ep", 16)): [
        edge("link-speed-unknown", "num_sms", None, 0, topology=NO_NVLINK),
        edge("too-many-hybrid-sms", "num_sms", 160, 161),
        edge("too-many-domains", "ep", 256, 264),
        ("domain-too-large", {}, {"ep": 128, "gpus_per_node": 64}, {"ep": 144, "topology": "nvl72"}),
        edge("too-few-sms", "num_sms", 2, 1),
    ],
}

HYBRID_EP = {
    ("Buffer",): [
        NEEDS_SM90,
        edge("fabric-not-permitted", "imex_channel", True, False, fabric_fallback=False),
        edge("fabric-not-permitted", "fabric_fallback", None, False),
        edge("fabric-fell-back", "imex_channel", True, False, topology="nvl72"),
        edge("unequal-domains", "ep", 16, 12),
        edge("no-peer-access", DOMAIN, 8, 16, ep=16),
        edge("no-peer-access", "ep", 2, 4, topology=ISLANDS),
        edge("domain-too-large", "ep", 72, 73, gpus_per_node=80),
        EXPERTS_DIVIDE,
        NO_NVFP4,
        edge("fp8-hidden-not-multiple-of-512", "dispatch_dtype", "bf16", "fp8", hidden=2880),
        edge("hidden-not-multiple-of-16", "hidden", 2896, 2888),
        edge("domain-experts-not-multiple-of-4", "experts", 12, 10, ep=2),
        edge("chunk-not-aligned", "NUM_OF_TOKENS_PER_CHUNK_COMBINE_API", 62, 63, ep=2),
        # 8 ranks x 15584 bytes for each token in chunks of 64, of 80 GiB less 800 x 14336 for the tensors.
        edge("out-of-gpu-memory", "max_tokens", 688896, 688897),
    ],
    ("Across NVLink domains", ("ep", 16)): [
        edge("built-for-one-domain", "ep", 8, 16, HYBRID_EP_MULTINODE=0),
        edge("too-many-tokens-across-domains", "max_tokens", 21824, 21825),
        edge("peer-needs-rdma", "nics_per_node", 1, 0),
        edge("peer-needs-rdma", "gpudirect_rdma", True, False),
    ],
    ("Dispatch and combine",): [TOKENS_FIT, SMS_EXIST],
}

TRTLLM = {
    ("Workspace and calls",): [
        edge("needs-one-nvlink-domain", "ep", 72, 73, topology="nvl72"),
        NEEDS_IMEX,
        EXPERTS_DIVIDE,
        # 8 ranks x (7168 + 224 + 64 + 14336) bytes for each token, beside 128 x 14336.
        edge("out-of-gpu-memory", "max_tokens", 492712, 492713),
        TOKENS_FIT,
    ]
}

NCCL = {
    ("Communicator and calls",): [
        NEEDS_IMEX,
        edge("mnnvl-without-imex", "NCCL_MNNVL_ENABLE", 0, 2, topology="nvl72", imex_channel=False),
        edge("tcp-not-modelled", "ep", 8, 16, nics_per_node=0),
        edge("tcp-not-modelled", "ep", 8, 16, NCCL_IB_DISABLE=1),
        EXPERTS_DIVIDE,
        # A token's own row, and 8 each as sent, received and sorted: 25 x 14336 bytes.
        edge("out-of-gpu-memory", "tokens", 239674, 239675),
    ]
}

BOUNDARIES = [
    (library, stage, finding, *({"ep": 8, **dict(base), **both, **side} for side in sides))
    for library, stages in {
        "deepep-v1": V1,
        "deepep-v2": V2,
        "hybrid-ep": HYBRID_EP,
        "trtllm": TRTLLM,
        "nccl": NCCL,
    }.items()
    for (stage, *base), rows in stages.items()
    for finding, both, *sides in rows
]
