"""What the tests that hold for every library need to know about mori."""

from tests.libraries.rule_boundaries import EXPERTS_DIVIDE, RDMA_CORE, boundary, cluster
from tests.libraries.small_jobs import ALTERNATING_CALLS, RUNG_LATER, TWO_NODES
from tests.libraries.token_counts import ProgramCase, forwarded, hop, tokens_of

MI300X, MI355X = {"topology": "mi300x-roce"}, {"topology": "mi355x-roce"}
ZERO_COPY = {"options": {"use_external_inp_buf": False}}


def whole_chunks(job, phase):
    """A token goes to the rank on its rail in every node, whatever it selects, and from there once to each rank."""
    size = min(job.workload.ep, 8)
    for source, targets in tokens_of(job):
        for forwarder in range(source % size, job.workload.ep, size):
            yield hop(job, phase, source, forwarder)
        for target in set(targets):
            yield hop(job, phase, target // size * size + source % size, target)


# Up to 8 ranks run the intranode kernels, for which both formulae come to one copy per rank.
PROGRAMS = {
    "mori-normal": ProgramCase(MI300X | {"mode": "normal"}, forwarded),
    "mori-low-latency": ProgramCase(MI355X | ZERO_COPY | {"mode": "low_latency"}, whole_chunks),
}

_SMALL = MI355X | ALTERNATING_CALLS | {"ep": 2, "tokens": 4}
SMALL_JOBS = {
    "mori-push": _SMALL,
    "mori-zero-copy": _SMALL | ZERO_COPY,
    "mori-internode": _SMALL | TWO_NODES | {"mode": "normal"},
}

EQUIVALENT = {
    ("mori-push",): {},
    ("mori-zero-copy",): {},
    ("mori-internode",): {
        "combine: doorbell of put #1": RUNG_LATER,
        "dispatch: flush #1": "a peer signals the rail's barrier in combine only after these writes have landed",
    },
}

_AMD = ("topology", "mi355x-roce")
_ASSERTS = {"asserts_receive_fits": True}
_WITHOUT_XGMI = cluster(without=["nvswitch", "socket"], vendor="amd")
BOUNDARIES = {
    ("Start-up", _AMD): [
        boundary("too-many-ranks-per-node", "gpus_per_node", 8, 16, ep=16),
        boundary("no-rdma-between-nodes", "nics_per_node", 1, 0, ep=16),
        boundary("no-rdma-between-nodes", "network", "roce", "tcp", ep=16),
        boundary("unsupported-network", "network", "infiniband", "efa", ep=16),
        boundary("no-peer-access", "ep", 2, 4, topology=_WITHOUT_XGMI),
    ],
    ("Constructor", _AMD): [
        boundary("unequal-nodes", "ep", 16, 12),
        boundary("node-size-not-power-of-2", "ep", 4, 6),
        EXPERTS_DIVIDE,
        boundary("out-of-gpu-memory", "MORI_SHMEM_HEAP_SIZE", "287G", "288G"),
        # Each token of the limit takes 8 x (14628 + 14336 + 160 + 448) + 14336 + 1024 = 251,936 bytes.
        boundary("symmetric-heap-too-small", "max_tokens", 17047, 17048, MORI_SHMEM_HEAP_SIZE="4G"),
    ],
    ("Kernels", _AMD): [
        boundary("intranode-kernel-across-nodes", "ep", 8, 16, kernel_type="IntraNode"),
        boundary("bad-rdma-block-num", "rdma_block_num", 1, 0, ep=16),
        boundary("bad-rdma-block-num", "rdma_block_num", 95, 96, ep=16, block_num=96),
        boundary("topk-too-large", "topk", 63, 64),
        # With balanced routing, each of 8 ranks receives all 8 x 128 tokens. The cap is rounded up to a multiple of 8.
        boundary("receive-buffer-overflow", "max_total_recv_tokens", 1017, 1016, routing="balanced", **_ASSERTS),
        boundary("small-max-tokens", "max_tokens", 256, 255),
        boundary("max-tokens-splits-chunk", "max_tokens", 320, 319, ep=16, tokens=300),
        boundary("intranode-ll-topk-above-8", "topk", 8, 9, kernel_type="IntraNodeLL"),
    ],
    ("rdma-core", ("topology", "mi300x-roce")): RDMA_CORE,
    ("Known bugs", _AMD): [
        boundary("combine-takes-received-indices", "ep", 8, 16, version="1.2.2"),
        boundary("combine-takes-received-indices", "version", None, "1.2.2", ep=16),
    ],
}
