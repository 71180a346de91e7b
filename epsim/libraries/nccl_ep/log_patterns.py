"""What NCCL EP prints when a kernel times out."""

import re

from epsim.libraries.log_patterns import (
    LinePattern,
    LogPatterns,
    ParsedTimeout,
    TimeoutFormat,
)


def _parse_timeout(message: str) -> ParsedTimeout:
    if not (ranks := re.search(r"\brank (\d{1,9}),.*?\bsrc_rank (\d{1,9})", message)):
        return ParsedTimeout()
    return ParsedTimeout(waiting_rank=int(ranks[1]), awaited_rank=int(ranks[2]))


_TIMEOUTS = TimeoutFormat(
    start=LinePattern(r"NCCL EP timeout for (?:dispatch|combine) receive", keywords=("timeout",)),
    parse=_parse_timeout,
    ignored_fields=r", local_expert_idx \d+",
)

LOG_PATTERNS = LogPatterns(timeouts=(_TIMEOUTS,))
