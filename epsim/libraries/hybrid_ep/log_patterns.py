"""What HybridEP prints when a run fails."""

from epsim.libraries.log_patterns import LogPatterns
from epsim.libraries.shared import deepep_log_patterns as deepep
from epsim.libraries.shared import torch_log_patterns as torch

LOG_PATTERNS = LogPatterns(
    messages=(*torch.KERNEL_ERRORS, torch.WATCHDOG_TIMEOUT),
    package_names=(*deepep.PACKAGE_NAMES, "hybrid_ep"),
    failed_checks=deepep.FAILED_CHECKS,
    text_separators=(", call=", " Reason="),
)
