"""What the tests that hold for every library need to know about trtllm."""

from tests.libraries.rule_boundaries import EXPERTS_DIVIDE, NEEDS_IMEX, TOKENS_FIT, boundary
from tests.libraries.small_jobs import ALTERNATING_CALLS
from tests.libraries.token_counts import ProgramCase, per_rank

PROGRAMS = {
    "trtllm": ProgramCase({"mode": "low_latency", "topology": "nvl72"}, per_rank),
}

SMALL_JOBS = {
    "trtllm": ALTERNATING_CALLS | {"ep": 4, "tokens": 8},
}

EQUIVALENT = {
    ("trtllm",): {},
}

BOUNDARIES = {
    ("Workspace and calls",): [
        boundary("needs-one-nvlink-domain", "ep", 72, 73, topology="nvl72"),
        NEEDS_IMEX,
        EXPERTS_DIVIDE,
        # The workspace takes 8 ranks x (7168 + 224 + 64 + 14336) bytes per token, and the output 128 x 14336.
        boundary("out-of-gpu-memory", "max_tokens", 492712, 492713),
        TOKENS_FIT,
        boundary("too-many-ranks", "ep", 64, 65, topology="nvl72"),
        boundary("too-many-ranks", "version", "1.4.0", "1.3.0rc10", topology="nvl72", ep=72),
        boundary("too-many-ranks", "max_ranks", 128, 64, topology="nvl72", ep=72, version="1.4.0"),
        boundary("unsupported-topk", "topk", 10, 9),
        boundary("unsupported-topk", "topk", 22, 23),
        boundary("unsupported-topk", "version", "1.4.0", None, topk=12),
    ],
    ("Known bugs",): [boundary("warp-per-token-hang", "TLLM_MOE_A2A_ONE_BLOCK_PER_TOKEN", 1, 0)],
}
