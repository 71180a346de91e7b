"""What UCCL-EP's proxy and its own kernel timeouts print. Its other lines are DeepEP V1's."""

import re

from epsim.libraries.deepep_v1.kernel_config import RANKS_PER_NODE
from epsim.libraries.log_patterns import (
    Explanation,
    KnownMessage,
    LinePattern,
    LogPatterns,
    ParsedTimeout,
    TimeoutFormat,
)
from epsim.libraries.shared import deepep_log_patterns as deepep

_GID_FIX = "Set UCCL_IB_GID_INDEX to the value that works for NCCL_IB_GID_INDEX."

_MESSAGES = (
    KnownMessage(
        texts=("CQE ERROR wr_id=",),
        role="cause",
        explanation=Explanation(
            id="uccl-write-failed",
            message="a write of UCCL-EP's proxy failed. Status 12 means that the peer's NIC never acknowledged it",
            check="A wrong GID fails at the first call across nodes. Too many writes in flight fail only under load.",
            fix=f"{_GID_FIX} On Thor 2, set UCCL_IB_MAX_INFLIGHT_NORMAL=1 and UCCL_IB_MAX_INFLIGHT_BYTES=1572864.",
        ),
    ),
    KnownMessage(
        texts=("[RDMA] RoCE path (ENODATA)",),
        role="cause",
        explanation=Explanation(
            id="uccl-no-roce-path",
            message="UCCL-EP could not connect a QP, because its GID has no route to the peer",
            check="`show_gids` lists each NIC's GIDs. The routed one is RoCE v2 and is not link-local.",
            fix=_GID_FIX,
        ),
    ),
    KnownMessage(
        texts=("Error: duplicate seq",),
        role="cause",
        explanation=Explanation(
            id="uccl-sequence-wrapped",
            message="UCCL-EP orders a ring's tails by a 4-bit number, and two tails with one number were waiting",
            check="UCCL_IB_MAX_INFLIGHT_NORMAL is above its default of 8.",
            fix="Unset UCCL_IB_MAX_INFLIGHT_NORMAL.",
        ),
    ),
)


def _parse_timeout(message: str) -> ParsedTimeout:
    fields = {name: int(value) for name, value in re.findall(r"\b(\w{1,20}):(\d{1,9})\b", message)}
    lacks_credit = "head-wait" in message or "NVL full" in message
    timeout = ParsedTimeout(crosses_nodes=True, lacks_credit=lacks_credit)
    if "rdma" not in fields or "nvl" not in fields:
        return timeout
    # The other waits are for warps of the same kernel, or for a rank of the same node.
    peer_node = fields.get("lane") if "head-wait" in message else fields.get("src_lane")
    peer = None if peer_node is None else peer_node * RANKS_PER_NODE + fields["nvl"]
    return timeout._replace(waiting_rank=fields["rdma"] * RANKS_PER_NODE + fields["nvl"], awaited_rank=peer)


_TIMEOUTS = TimeoutFormat(
    start=LinePattern(
        r"\bEP (?:sender (?:head-wait|window spin|coordinator)|forwarder RDMA|epoch|NVL full) timeout:",
        keywords=("timeout",),
    ),
    parse=_parse_timeout,
    ignored_fields=r" ch:\d+",
    causes=(
        deepep.CREDIT_STARVED,
        deepep.RDMA_NOT_DELIVERED._replace(explanation=deepep.RDMA_NOT_DELIVERED.explanation._replace(fix=_GID_FIX)),
    ),
)

LOG_PATTERNS = LogPatterns(
    messages=_MESSAGES, timeouts=(_TIMEOUTS,), package_names=("uccl",), failed_checks=deepep.FAILED_CHECKS
)
