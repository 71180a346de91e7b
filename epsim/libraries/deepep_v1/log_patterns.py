"""What DeepEP V1 prints when a run fails, and how its timeout messages number the ranks."""

import re

from epsim.libraries.deepep_v1.kernel_config import RANKS_PER_NODE
from epsim.libraries.log_patterns import (
    LinePattern,
    LogPatterns,
    ParsedTimeout,
    SurvivableRule,
    TimeoutFormat,
)
from epsim.libraries.shared import deepep_log_patterns as deepep

_TRANSPORT_ERROR = r"(?i)ibgda|ibrc|transport"
"""Matches the error lines that a problem with RDMA can lead to."""
_PEER_FIELDS = ("src nvl", "src rdma lane", "src rdma", "dst nvl", "dst rdma lane", "dst rdma")
"""The fields that can name the awaited rank. The first of these that a message has is the one that does."""


def _parse_timeout(message: str) -> ParsedTimeout:
    fields = deepep.read_timeout_fields(message)
    timeout = ParsedTimeout(
        crosses_nodes=bool(re.search(r"RDMA|IB:|dispatch CPU|num_rdma_recv", message)),
        is_single_node="CPU recv timeout" in message,
    )
    node, rank = fields.get("rdma", fields.get("ib")), fields.get("rank", fields.get("global rank"))
    if "check failed" in message:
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


_TIMEOUT_CAUSES = (*deepep.TIMEOUT_CAUSES, "qp-miswired")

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
    start=LinePattern(
        r"Global rank: \d+, num_recv_tokens|moe_recv_expert_counter\[\d+\]: -?\d",
        keywords=("Global rank", "expert_counter["),
    ),
    parse=_parse_timeout,
    ignored_fields=deepep.IGNORED_TIMEOUT_FIELDS,
    is_supplementary=True,
    causes=_TIMEOUT_CAUSES,
)

LOG_PATTERNS = LogPatterns(
    timeouts=(_TIMEOUTS, _RECEIVE_COUNTERS),
    survivable_rules=(
        SurvivableRule("peermem-not-detected", can_cause=_TRANSPORT_ERROR),
        # NVSHMEM prints this rule's line whenever IBGDA does not start, and not only for a wrong queue depth.
        SurvivableRule("qp-depth-out-of-range", can_cause=_TRANSPORT_ERROR, general_cause="ibgda-not-started"),
    ),
    vague_rule_ids=("peer-needs-rdma",),
    failed_checks=deepep.FAILED_CHECKS,
    # From 2.0 on, the macros in failed conditions start with LEGACY_NUM_.
    text_separators=("NUM_",),
)
