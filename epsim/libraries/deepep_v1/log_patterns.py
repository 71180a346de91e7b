"""What DeepEP V1 and NVSHMEM print when a run fails, and how V1's timeout messages number the ranks."""

import re

from epsim.libraries.deepep_v1.kernel_config import RANKS_PER_NODE
from epsim.libraries.log_patterns import (
    Explanation,
    LinePattern,
    LogPatterns,
    ParsedTimeout,
    SurvivableRule,
    TimeoutCause,
    TimeoutFormat,
)
from epsim.libraries.shared import deepep_log_patterns as deepep
from epsim.libraries.shared import nvshmem_log_patterns as nvshmem
from epsim.libraries.shared import torch_log_patterns as torch

_NODE_BARRIER_TEXT = "check failed"
_PEER_FIELDS = ("src nvl", "src rdma lane", "src rdma", "dst nvl", "dst rdma lane", "dst rdma")
"""The fields that can name the awaited rank. The first of these that a message has is the one that does."""


def _parse_timeout(message: str) -> ParsedTimeout:
    fields = deepep.read_timeout_fields(message)
    timeout = ParsedTimeout(
        crosses_nodes=bool(re.search(r"RDMA|IB:|dispatch CPU|num_rdma_recv", message)),
        is_single_node="CPU recv timeout" in message,
        lacks_credit=bool(re.search(r"senders?\b(?! coord)", message)),
    )
    node, rank = fields.get("rdma", fields.get("ib")), fields.get("rank", fields.get("global rank"))
    if _NODE_BARRIER_TEXT in message:
        # Each thread of the barrier watches one rank of the node, whose value is zero once it has arrived.
        absent = (fields["thread"],) if fields.get("value") and "thread" in fields else ()
        return timeout._replace(local_waiting_rank=rank, local_awaited_ranks=absent)
    if node is not None and "nvl" in fields:
        # A coordinator waits for its own warps, and not for a peer.
        peer = None if "coordinator" in message else _internode_peer(node, fields)
        return timeout._replace(waiting_rank=node * RANKS_PER_NODE + fields["nvl"], awaited_rank=peer)
    peer = fields.get("src_rank", fields.get("dst_rank"))
    if rank is not None and peer is not None and rank // RANKS_PER_NODE != peer // RANKS_PER_NODE:
        timeout = timeout._replace(crosses_nodes=True)
    return timeout._replace(waiting_rank=rank, awaited_rank=peer)


def _internode_peer(node: int, fields: dict[str, int]) -> int | None:
    """Returns the awaited rank: one in the same node, or the one with the waiting rank's index in another node."""
    for name in _PEER_FIELDS:
        if name in fields:
            return (
                node * RANKS_PER_NODE + fields[name] if "nvl" in name else fields[name] * RANKS_PER_NODE + fields["nvl"]
            )
    return None


_TIMEOUT_CAUSES = (
    deepep.CREDIT_STARVED,
    deepep.RDMA_NOT_DELIVERED,
    TimeoutCause(
        Explanation(
            id="qp-miswired",
            message="NVSHMEM 3.5.19 reordered its QP table, and a DeepEP that reads it the old way sends to the wrong "
            "peers",
            check="The run fails at the first call across nodes, and passes with NVSHMEM 3.4.5.",
            fix="",
        ),
        kind="network",
        version_line=nvshmem.VERSION_LINE,
        min_version="3.5.19",
    ),
    TimeoutCause(
        Explanation(
            id="peer-atomic-lost",
            message="the node's barrier adds to peers' memory atomically, and over PCIe an update can be lost",
            check="`nvidia-smi topo -m` shows GPUs of the node with no NVLink (NV#) between them.",
            fix="",
        ),
        kind="other",
        only_with_text=_NODE_BARRIER_TEXT,
    ),
)

_TIMEOUTS = TimeoutFormat(
    start=LinePattern(
        r"DeepEP (?:timeout (?:check failed|for (?:dispatch|combine|barrier))|error: (?:CPU recv )?timeout)|"
        + deepep.kernel_timeout_regex(r"(?:dispatch|combine)(?! \()|RDMA"),
        keywords=("timeout",),
    ),
    parse=_parse_timeout,
    ignored_fields=deepep.IGNORED_TIMEOUT_FIELDS,
    host_error_text="DeepEP error",
    causes=_TIMEOUT_CAUSES,
)

# The host prints these counters just before it raises a timeout.
_RECEIVE_COUNTERS = TimeoutFormat(
    start=LinePattern(r"Global rank: \d+, num_recv_tokens", keywords=("Global rank",)),
    parse=_parse_timeout,
    ignored_fields=deepep.IGNORED_TIMEOUT_FIELDS,
    is_supplementary=True,
    causes=_TIMEOUT_CAUSES,
)

LOG_PATTERNS = LogPatterns(
    messages=(
        *nvshmem.TRANSPORT_MESSAGES,
        *torch.KERNEL_ERRORS,
        nvshmem.BOOTSTRAP_PEER_GONE,
        torch.WATCHDOG_TIMEOUT,
        nvshmem.NOT_STARTED,
        deepep.INVALID_ARGUMENT,
    ),
    timeouts=(_TIMEOUTS, _RECEIVE_COUNTERS),
    survivable_rules=(
        SurvivableRule("peermem-not-detected", can_cause=nvshmem.TRANSPORT_ERROR),
        # NVSHMEM prints this rule's line whenever IBGDA does not start, and not only for a wrong queue depth.
        SurvivableRule(
            "qp-depth-out-of-range", can_cause=nvshmem.TRANSPORT_ERROR, general_cause=nvshmem.IBGDA_NOT_STARTED
        ),
    ),
    relayed_errors=nvshmem.RELAYED_ERRORS,
    package_names=deepep.PACKAGE_NAMES,
    failed_checks=deepep.FAILED_CHECKS,
    # From 2.0 on, the macros in failed conditions start with LEGACY_NUM_.
    text_separators=("NUM_",),
)
