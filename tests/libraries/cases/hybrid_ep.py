"""What the tests that hold for every library need to know about hybrid-ep."""

from tests.libraries.rule_boundaries import (
    EXPERTS_DIVIDE,
    KNOWN_GPU,
    NEEDS_SM90,
    NO_NVFP4,
    P2P_PAIRS,
    RANKS_PER_DOMAIN,
    RDMA_CORE,
    SMS_FIT,
    TOKENS_FIT,
    boundary,
)
from tests.libraries.small_jobs import PAIRED_CALLS, RUNG_LATER, TWO_NODES
from tests.libraries.token_counts import ProgramCase, forwarded

PROGRAMS = {
    # A token carries a probability for each expert.
    "hybrid-ep": ProgramCase({"mode": "normal"}, forwarded, extra_token_bytes=lambda shape: 4 * shape.experts),
}

SMALL_JOBS = {
    "hybrid-ep": PAIRED_CALLS | TWO_NODES | {"tokens": 2},
    "hybrid-ep-cached": PAIRED_CALLS | TWO_NODES | {"tokens": 2, "cached_handle": True},
}

EQUIVALENT = {
    ("hybrid-ep-cached", "hybrid-ep"): {
        "dispatch: barrier the routing map's all-gather #1": "the last call's sync followed every read of the maps",
        "dispatch: doorbell of put #1": RUNG_LATER,
    },
}

BOUNDARIES = {
    ("Buffer",): [
        NEEDS_SM90,
        KNOWN_GPU,
        boundary("fabric-not-permitted", "imex_channel", True, False, fabric_fallback=False),
        boundary("fabric-not-permitted", "fabric_fallback", None, False),
        boundary("fabric-fell-back", "imex_channel", True, False, topology="nvl72"),
        boundary("unequal-domains", "ep", 16, 12),
        boundary("no-peer-access", RANKS_PER_DOMAIN, 8, 16, ep=16),
        boundary("no-peer-access", "ep", 2, 4, topology=P2P_PAIRS),
        boundary("domain-too-large", "ep", 72, 73, gpus_per_node=80),
        EXPERTS_DIVIDE,
        NO_NVFP4,
        boundary("fp8-hidden-not-multiple-of-512", "dispatch_dtype", "bf16", "fp8", hidden=2880),
        boundary("hidden-not-multiple-of-16", "hidden", 2896, 2888),
        boundary("domain-experts-not-multiple-of-4", "experts", 12, 10, ep=2),
        boundary("chunk-not-aligned", "NUM_OF_TOKENS_PER_CHUNK_COMBINE_API", 62, 63, ep=2),
        # The buffers take 8 ranks x 15584 bytes per token, in chunks of 64. The tensors take 800 x 14336 of the 80 GiB.
        boundary("out-of-gpu-memory", "max_tokens", 688896, 688897),
    ],
    ("Across NVLink domains", ("ep", 16)): [
        boundary("built-for-one-domain", "ep", 8, 16, HYBRID_EP_MULTINODE=0),
        boundary("too-many-tokens-across-domains", "max_tokens", 21824, 21825),
        boundary("peer-needs-rdma", "nics_per_node", 1, 0),
        boundary("peer-needs-rdma", "gpudirect_rdma", True, False),
        boundary("needs-connectx", "mlx5_queues", True, False),
    ],
    ("Dispatch and combine",): [TOKENS_FIT, SMS_FIT],
    ("rdma-core",): RDMA_CORE,
    ("Known bugs",): [
        boundary("hybrid-pinned-count-reused", "non_blocking", True, False),
        boundary("hybrid-pinned-count-reused", "non_blocking", None, False),
        boundary("hybrid-token-count-not-aligned", "tokens", 4094, 4095, ep=2),
        boundary("hybrid-token-count-not-aligned", "ep", 4, 2, tokens=4095),
    ],
}
