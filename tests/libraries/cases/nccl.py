"""What the tests that hold for every library need to know about nccl."""

from tests.libraries.rule_boundaries import EXPERTS_DIVIDE, NEEDS_IMEX, boundary
from tests.libraries.small_jobs import PAIRED_CALLS, RUNG_LATER, TWO_NODES
from tests.libraries.token_counts import ProgramCase, per_selection

PROGRAMS = {
    "nccl": ProgramCase({"mode": "normal"}, per_selection),
}

SMALL_JOBS = {
    "nccl": PAIRED_CALLS | TWO_NODES,
    "nccl-cached": {"calls": ["dispatch"] * 2, "ep": 4, "tokens": 8, "cached_handle": True},
}

EQUIVALENT = {
    ("nccl",): {
        "dispatch: barrier all_to_all #1": "the last call's second barrier followed every read of the counts",
        "dispatch: barrier all_to_all #2": "the count exchange before it follows every read of the last call",
        "dispatch: doorbell of put #1": RUNG_LATER,
        "dispatch: doorbell of put #2": RUNG_LATER,
        "combine: doorbell of put #1": RUNG_LATER,
    },
    ("nccl-cached",): {},
}

BOUNDARIES = {
    ("Communicator and calls",): [
        NEEDS_IMEX,
        boundary("mnnvl-without-imex", "NCCL_MNNVL_ENABLE", 0, 2, topology="nvl72", imex_channel=False),
        boundary("tcp-not-modelled", "ep", 8, 16, nics_per_node=0),
        boundary("tcp-not-modelled", "ep", 8, 16, NCCL_IB_DISABLE=1),
        EXPERTS_DIVIDE,
        # A token takes 25 rows of 14336 bytes: its own, and 8 each as sent, received and sorted.
        boundary("out-of-gpu-memory", "tokens", 239674, 239675),
    ]
}
