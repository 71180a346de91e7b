"""What UCCL-EP's own kernel timeouts print. Its other timeouts are DeepEP V1's."""

import re

from epsim.libraries.deepep_v1.kernel_config import RANKS_PER_NODE
from epsim.libraries.deepep_v1.log_patterns import LOG_PATTERNS as V1_PATTERNS
from epsim.libraries.log_patterns import (
    LinePattern,
    LogPatterns,
    ParsedTimeout,
    TimeoutFormat,
)
from epsim.libraries.shared import deepep_log_patterns as deepep


def _parse_timeout(message: str) -> ParsedTimeout:
    fields = {name: int(value) for name, value in re.findall(r"\b(\w{1,20}):(\d{1,9})\b", message)}
    timeout = ParsedTimeout(crosses_nodes=True)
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
    causes=deepep.TIMEOUT_CAUSES,
)

LOG_PATTERNS = LogPatterns(timeouts=(_TIMEOUTS, *V1_PATTERNS.timeouts), failed_checks=deepep.FAILED_CHECKS)
