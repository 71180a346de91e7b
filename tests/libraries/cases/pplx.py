"""What the tests that hold for every library need to know about pplx."""

from tests.libraries.rule_boundaries import (
    EXPERTS_DIVIDE,
    NEEDS_SM90,
    NO_NVFP4,
    RDMA_CORE,
    TOKENS_FIT,
    boundary,
    cluster,
)
from tests.libraries.small_jobs import ALTERNATING_CALLS, TWO_NODES
from tests.libraries.token_counts import ProgramCase, per_selection

PROGRAMS = {
    "pplx": ProgramCase(
        {"mode": "normal", "options": {"max_private_tokens": "auto"}},
        per_selection,
        extra_call_bytes=lambda shape: 4 * shape.experts * shape.ep,
    ),
    "pplx-efa": ProgramCase(
        {"mode": "low_latency", "topology": "aws-p5en", "ep": 6, "experts": 48, "gpus_per_node": 2, "nics_per_node": 4},
        per_selection,
        extra_call_bytes=lambda shape: 4 * shape.experts * shape.ep,
    ),
}

# Each pair of ranks has about four tokens, so three private slots give some pairs a second round.
SMALL_JOBS = {
    "pplx-efa": ALTERNATING_CALLS
    | TWO_NODES
    | {"topology": "aws-p5en", "nics_per_node": 4, "options": {"max_private_tokens": 3}},
}

_IMPLIED_BY_BARRIER = "a peer enters the barrier only after this rank's writes to it have landed"

EQUIVALENT = {
    ("pplx-efa",): {"dispatch: flush #2": _IMPLIED_BY_BARRIER, "combine: flush #1": _IMPLIED_BY_BARRIER},
}

_WITHOUT_DMA_BUF = {"kernel_has_dma_buf": False}

BOUNDARIES = {
    ("Build",): [
        NEEDS_SM90,
        boundary("built-for-wrong-arch", "gpu", "b200", "b300", built_for_gpu=False),
        boundary("needs-changed-build", "gpu", "b200", "b300"),
    ],
    ("Finding NICs",): [
        boundary("no-rdma-nic", "nics_per_node", 1, 0),
        boundary("gpu-without-own-nic", "nics_per_node", 8, 4),
        boundary("unsupported-nic-count", "nets_per_gpu", 2, 3, topology="aws-p5"),
        boundary("unsupported-nic-count", "nets_per_gpu", 2, 4, nics_per_node=32),
    ],
    ("Buffers",): [
        NO_NVFP4,
        # 80 GiB hold 5,991,862 rows of 14336 bytes: 2 x (8 x 256 + 64 per token) slots, and 128 x 9 rows of tensors.
        boundary("out-of-gpu-memory", "max_tokens", 46770, 46771),
        boundary("dma-buf-on-old-kernel", "version", "2025.11.19", "2025.11.5", **_WITHOUT_DMA_BUF),
        boundary("buffer-not-rdma-capable", "version", "2025.12.25", "2025.11.19", **_WITHOUT_DMA_BUF),
        boundary("no-gpudirect-rdma", "gpudirect_rdma", True, False),
        boundary("node-group-not-mapped", "node_size", 4, 8, topology="nvl72"),
        boundary("node-group-not-mapped", "ep", 16, 12, node_size=8),
    ],
    ("Calls",): [
        TOKENS_FIT,
        boundary("too-many-ranks", "ep", 512, 513),
        boundary("too-many-experts", "experts", 512, 520),
        boundary("unsupported-node-size", "node_size", 2, 6, ep=6),
        boundary("nics-not-all-connected", "topology", cluster(nodes=2), cluster(nodes=2, without=["spine"]), ep=16),
        EXPERTS_DIVIDE,
    ],
    ("rdma-core",): RDMA_CORE,
}
