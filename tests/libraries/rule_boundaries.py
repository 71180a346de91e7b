"""The pieces from which `cases/` builds, for every rule, one job that just satisfies it and one that just breaks it.

A row is `(finding id, keys of both jobs, keys of the job that holds, keys of the job that breaks)`. Rows are grouped by
their rule's stage, together with the keys that make a job reach that stage.

A key that is not in a scenario's tables is an option, a feature or, in capitals, an environment variable. A value of
`None` leaves the key out.
"""

import epsim

GIB = 2**30
NVL_SEND, NVL_RECV = "num_max_nvl_chunked_send_tokens", "num_max_nvl_chunked_recv_tokens"
RDMA_SEND = "num_max_rdma_chunked_send_tokens"
RANKS_PER_DOMAIN = "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"


def cluster(preset="h100-ib", nodes=1, *, without=(), **gpu):
    """Returns a preset's graph with the given GPU fields changed, and the kinds of device in `without` removed."""
    graph = epsim.cluster_graph(preset, nodes=nodes)
    graph.graph["gpu"] = graph.graph["gpu"].model_copy(update=gpu)
    graph.remove_nodes_from([name for name, kind in graph.nodes(data="kind") if kind in without])
    return graph


def boundary(finding, key, holds, breaks, **common_keys):
    """Returns a row whose two jobs differ in one key."""
    return finding, common_keys, {key: holds}, {key: breaks}


PCIE_CARDS, BRIDGELESS = cluster(name="NVIDIA H100 PCIE"), cluster(name="NVIDIA H100 PCIE", without=["nvswitch"])
NO_NVLINK = cluster(nodes=2, without=["nvswitch"])
P2P_PAIRS = cluster(without=["nvswitch", "socket"])
"""A host with peer access only between the two GPUs of a PCIe switch."""
AMPERE = {"topology": "a100-ib"}
SMALL = {"hidden": 2048, "tokens": 4}

NVLINK_CHECK = [
    boundary("pcie-gpu-limit", "ep", 2, 4, topology=PCIE_CARDS),
    boundary("pcie-pair-without-nvlink", "topology", PCIE_CARDS, BRIDGELESS, ep=2),
]
EXPERTS_DIVIDE = boundary("experts-not-divisible", "experts", 256, 257)
TOKENS_FIT = boundary("tokens-exceed-max", "tokens", 128, 129, max_tokens=128)
NO_NVFP4 = boundary("unsupported-dtype", "dispatch_dtype", "fp8", "nvfp4")
NEEDS_IMEX = boundary("mnnvl-without-imex", "imex_channel", True, False, topology="nvl72")
NEEDS_SM90 = boundary("needs-sm90", "gpu", "h20", "l20")
KNOWN_GPU = boundary("untested-gpu", "gpu", "b200", "rtx-pro-6000")
SMS_FIT = boundary("too-many-sms", "num_sms", 132, 134)
V1_DISPATCH_LAUNCH = [SMS_FIT, boundary("topk-too-large", "topk", 32, 33)]
AFTER_1_2_1 = {"version": "1.2.1", "has_hidden_3072": True, "has_use_fabric": True}
OWN_GPUS = [
    boundary("nccl-duplicate-gpu", "ranks_per_gpu", 1, 2),
    boundary("nccl-duplicate-gpu", "nccl", "2.30.4", "2.29.7", ranks_per_gpu=2, NCCL_MULTI_RANK_GPU_ENABLE=1),
]
PROVIDER_IS_KNOWN = boundary("rdma-core-may-mismatch", "rdma_core", "56.1", "57.0", ep=16)
RDMA_CORE = [
    # The private ABI changed in 57 and in 59, and not between 34 and 56.
    boundary("rdma-core-mismatch", "rdma_core_provider", "59.0", "58.0", rdma_core="60.0", ep=16),
    boundary("rdma-core-mismatch", "rdma_core", "56.0", "57.0", rdma_core_provider="39.0", ep=16),
    boundary("rdma-core-mismatch", "ep", 8, 16, rdma_core="60.0", rdma_core_provider="39.0"),
    PROVIDER_IS_KNOWN,
    boundary("rdma-core-may-mismatch", "rdma_core_provider", "60.0", None, rdma_core="60.0", ep=16),
]
