"""The pieces from which `cases/` builds the small jobs that are explored and mutated."""

TINY_MODEL = {"model": None, "hidden": 2048, "experts": 16, "topk": 2}
ALTERNATING_CALLS = {"calls": ["dispatch", "combine"] * 2}
PAIRED_CALLS = {"calls": ["dispatch", "dispatch", "combine", "combine"]}
TWO_NODES = {"ep": 4, "gpus_per_node": 2, "nics_per_node": 2, "tokens": 8}
SMALL_RDMA_RING = {"num_max_rdma_chunked_send_tokens": 2, "num_max_rdma_chunked_recv_tokens": 4}

# These are reasons why a program still passes without one of its steps.
RUNG_LATER = "a later request on the same QP rings the doorbell"
PIPELINE_DRAINED = "a rank leaves a pipeline only after its last token, so nothing from the last call is in flight"
LATER_BARRIER = "the same ranks pass another barrier before anything that this one guards is used"
ALREADY_DRAINED = "since the first flush the rank has posted only what its peers wait for"
