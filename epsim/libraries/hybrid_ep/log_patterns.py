"""What HybridEP prints when a run fails."""

from epsim.libraries.log_patterns import LogPatterns
from epsim.libraries.shared import deepep_log_patterns as deepep

LOG_PATTERNS = LogPatterns(
    failed_checks=deepep.FAILED_CHECKS,
    text_separators=(", call=", " Reason="),
)
