"""What the tests that hold for every library need to know about nccl-ep."""

from tests.libraries.rule_boundaries import (
    EXPERTS_DIVIDE,
    KNOWN_GPU,
    NEEDS_IMEX,
    NEEDS_SM90,
    NO_NVFP4,
    OWN_GPUS,
    P2P_PAIRS,
    RDMA_CORE,
    SMS_FIT,
    TOKENS_FIT,
    boundary,
    cluster,
)
from tests.libraries.small_jobs import ALTERNATING_CALLS, PAIRED_CALLS, PIPELINE_DRAINED, RUNG_LATER, TWO_NODES
from tests.libraries.token_counts import ProgramCase, forwarded, per_rank, per_selection


def expert_major(job, phase):
    """Dispatch sends a token once per rank, and combine returns it once per expert."""
    return (per_rank if phase == "dispatch" else per_selection)(job, phase)


RANK_MAJOR = {"mode": "low_latency", "options": {"layout": "rank_major"}}
EFA = {"network": "efa"}
FIRST_RELEASE = {"version": "0.1.0"}
RAILS_ONLY = cluster(nodes=2, without=["spine"])

PROGRAMS = {
    "nccl-ep-expert-major": ProgramCase({"mode": "low_latency"}, expert_major),
    "nccl-ep-rank-major-efa": ProgramCase(RANK_MAJOR | EFA, per_rank),
    "nccl-ep-normal": ProgramCase({"mode": "normal"}, forwarded, extra_token_bytes=lambda shape: 4 * shape.experts),
}

TINY = TWO_NODES | {"tokens": 1, "experts": 8}
TWO_GPUS_ON_EFA = EFA | {"ep": 2, "gpus_per_node": 1, "nics_per_node": 1}
SMALL_JOBS = {
    "nccl-ep-expert-major": TINY | ALTERNATING_CALLS | {"mode": "low_latency"},
    "nccl-ep-rank-major-efa": TINY | PAIRED_CALLS | RANK_MAJOR | TWO_GPUS_ON_EFA | {"experts": 4},
    "nccl-ep-normal-cached": TINY | PAIRED_CALLS | {"mode": "normal", "cached_handle": True},
    "nccl-ep-normal-efa": TINY | TWO_GPUS_ON_EFA | {"mode": "normal", "calls": ["dispatch"] * 2},
}

OWNER_SENDS = "the real kernel reads a peer's input, and in a pipeline that peer sends it"
EQUIVALENT = {
    ("nccl-ep-expert-major", "nccl-ep-rank-major-efa"): {
        "dispatch: doorbell of put #1": RUNG_LATER,
        "combine: doorbell of put #1": RUNG_LATER,
    },
    ("nccl-ep-normal-cached", "nccl-ep-normal-efa"): {
        "dispatch: barrier the routing map's all-gather #1": "the last call's tokens followed every read of the maps",
        "dispatch: doorbell of put #1": RUNG_LATER,
        "dispatch: wait dispatch guard #1": "it guards the forwarder's buffer, which has no slots in a pipeline",
        "dispatch: barrier dispatch's writes #1": PIPELINE_DRAINED,
        "combine: barrier combine's input #1": OWNER_SENDS,
        "combine: barrier combine's guard #1": OWNER_SENDS,
    },
}

BOUNDARIES = {
    ("Group",): [
        NEEDS_SM90,
        KNOWN_GPU,
        *OWN_GPUS,
        boundary("nccl-too-old", "nccl", "2.29.2", "2.28.9"),
        boundary("untested-configuration", "ep", 64, 128),
        NEEDS_IMEX,
        boundary("max-tokens-above-8192", "max_tokens", 8192, 8193, mode="normal", **FIRST_RELEASE),
        boundary("max-tokens-above-8192", "version", "0.2.0", "0.1.0", mode="normal", max_tokens=8193),
        SMS_FIT,
        boundary("too-few-sms", "num_sms", 19, 18),
        boundary("receive-budget-below-max-tokens", "max_recv_tokens_per_rank", 4096, 4095, mode="normal"),
        boundary("no-device-api", "NCCL_CUMEM_ENABLE", 1, 0),
        boundary("no-device-api", "ep", 2, 4, topology=P2P_PAIRS),
        boundary("gin-unavailable", "ep", 8, 16, nics_per_node=0),
        boundary("gin-unavailable", "NCCL_GIN_ENABLE", 1, 0, ep=16),
        boundary("gin-unavailable", "nccl", None, "2.30.7", ep=16, topology="aws-p5en"),
        boundary("gin-only-along-rails", "mode", "normal", "low_latency", ep=16, topology=RAILS_ONLY),
        boundary("signals-can-overtake-data", "NCCL_GIN_TYPE", 2, 5, ep=16, topology="aws-p5en"),
        boundary("too-few-qps", "num_qp_per_rank", 32, 31, ep=16, mode="normal"),
        # Per token slot, the sets take 2 x 264 x 14560 bytes and combine's input 256 x 14336. There are 80 GiB.
        boundary("out-of-gpu-memory", "max_tokens", 7562, 7563),
    ],
    ("Handle",): [EXPERTS_DIVIDE, TOKENS_FIT, NO_NVFP4],
    ("Low-latency mode", ("mode", "low_latency")): [
        boundary("token-slots-not-multiple-of-4", "max_tokens", 130, 129, experts=16, **FIRST_RELEASE),
        boundary("rdma-buffer-too-small", "rdma_buffer_size", 984025088, 984025087),
        boundary("topk-too-large", "topk", 9, 10, **FIRST_RELEASE),
        boundary("topk-too-large", "topk", 32, 33),
        boundary("unsupported-hidden", "version", "0.2.0", "0.1.0", hidden=3072),
        boundary("unsupported-hidden", "hidden", 3072, 2880),
    ],
    ("Normal mode", ("mode", "normal"), ("tokens", 16)): [
        # Each of the 8 x 16 tokens goes to all 8 ranks.
        boundary("receive-budget-exceeded", "max_recv_tokens_per_rank", 128, 127, experts=8),
        boundary("domain-experts-not-multiple-of-4", "experts", 12, 10, ep=2),
        boundary("hidden-not-multiple-of-8", "hidden", 2888, 2884),
        boundary("fp8-hidden-not-multiple-of-512", "dispatch_dtype", "bf16", "fp8", hidden=2880),
        boundary("token-map-not-aligned", "max_tokens", 18, 17, ep=2),
        # 12 x (14336 + 1024) bytes of stages and 1024 bytes of maps per rank pass 232448 bytes at 48 ranks.
        boundary("dispatch-exceeds-shared-memory", "ep", 32, 64, topology="nvl72", **FIRST_RELEASE),
        boundary("combine-exceeds-shared-memory", "hidden", 8192, 8320, **FIRST_RELEASE),
        boundary("too-many-domains", "ep", 264, 272),
        boundary("repeated-call-not-guarded", "version", "0.2.0", "0.1.0", **PAIRED_CALLS),
    ],
    ("rdma-core",): RDMA_CORE,
    ("Known bugs", ("version", "0.1.0")): [
        boundary("combine-stage-not-fenced", "version", "0.2.0", "0.1.0"),
        boundary("combine-stage-not-fenced", "mode", "normal", "low_latency"),
        # A slot has 14560 bytes, so slot 147492 is the first that starts beyond 2 GiB. 8 x 18437 slots include it.
        boundary("rank-major-offset-overflows", "max_tokens", 18436, 18437, layout="rank_major"),
    ],
}
