"""What the one-sided all-to-all's kernels print when a wait times out, by default after 300 s.

The wordings are those of FlashInfer fb28d72 and 0.7.8, which hold TensorRT-LLM's kernels.
"""

import re

from epsim.libraries.log_patterns import LinePattern, LogPatterns, ParsedTimeout, TimeoutFormat


def _parse_timeout(message: str) -> ParsedTimeout:
    waiting_rank, *awaited = map(int, re.findall(r"\b[Rr]ank (\d{1,9})", message))
    return ParsedTimeout(waiting_rank=waiting_rank, awaited_rank=next(iter(awaited), None))


_TIMEOUTS = TimeoutFormat(
    start=LinePattern(
        r"\b(?:(?:dispatch|combine)(?:\(\w{1,10}\))?|Sentinel protocol): (?:---R|r)ank \d{1,9} "
        r"(?:tok \d+ k \d+ slot \d+ )?timed out",
        keywords=("timed out",),
    ),
    parse=_parse_timeout,
    ignored_fields=r" (?:tok|k|slot) \d+| \w{1,10}=\d+",
)

LOG_PATTERNS = LogPatterns(timeouts=(_TIMEOUTS,))
