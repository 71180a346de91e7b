"""What NCCL EP prints when a run fails, besides the lines of its rules."""

import re

from epsim.libraries.log_patterns import (
    Explanation,
    KnownMessage,
    LinePattern,
    LogPatterns,
    ParsedTimeout,
    TimeoutFormat,
)
from epsim.libraries.shared import torch_log_patterns as torch


def _parse_timeout(message: str) -> ParsedTimeout:
    if not (ranks := re.search(r"\brank (\d{1,9}),.*?\bsrc_rank (\d{1,9})", message)):
        return ParsedTimeout()
    return ParsedTimeout(waiting_rank=int(ranks[1]), awaited_rank=int(ranks[2]))


_TIMEOUTS = TimeoutFormat(
    start=LinePattern(r"NCCL EP timeout for (?:dispatch|combine) receive", keywords=("timeout",)),
    parse=_parse_timeout,
    ignored_fields=r", local_expert_idx \d+",
)

_MESSAGES = (
    KnownMessage(
        texts=("NCCL EP internode requires GIN, but GIN is not supported",),
        role="cause",
        explanation=Explanation(
            id="nccl-ep-without-gin",
            message="NCCL EP's high-throughput mode sends between NVLink domains by GIN, and NCCL found no backend",
            check="Run with NCCL_DEBUG=INFO, and read the lines that mention GIN.",
            fix="Give every rank an RDMA NIC with GPUDirect, and leave NCCL_GIN_ENABLE and NCCL_GIN_TYPE unset.",
        ),
    ),
    KnownMessage(
        texts=("max_recv_tokens_per_rank must be identical across ranks",),
        role="cause",
        explanation=Explanation(
            id="receive-budgets-differ",
            message="the ranks created their NCCL EP group with different numbers of token slots",
            check="Print max_dispatch_tokens_per_rank and max_recv_tokens_per_rank on every rank.",
            fix="Pass the largest value of any rank on all of them.",
        ),
    ),
)

LOG_PATTERNS = LogPatterns(
    messages=(*_MESSAGES, *torch.KERNEL_ERRORS, torch.WATCHDOG_TIMEOUT),
    timeouts=(_TIMEOUTS,),
    package_names=("nccl_ep", "nccl/ep"),
)
