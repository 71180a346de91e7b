"""What HybridEP prints when a run fails."""

from epsim.libraries.log_patterns import LinePattern, LogPatterns, ParsedTimeout, TimeoutFormat
from epsim.libraries.shared import deepep_log_patterns as deepep

# The message names no rank.
_TIMEOUTS = TimeoutFormat(
    start=LinePattern("HYBRID-EP ALLGATHER TIMEOUT", keywords=("timeout",)), parse=lambda message: ParsedTimeout()
)

LOG_PATTERNS = LogPatterns(
    timeouts=(_TIMEOUTS,),
    failed_checks=deepep.FAILED_CHECKS,
    text_separators=("CU error encountered at: file=", ", call=", " Reason="),
)
