"""What DeepEP V2 prints when a run fails, and how its timeout messages number the ranks."""

import re
from dataclasses import dataclass

from epsim.libraries.log_patterns import HangHint, LinePattern, LogPatterns, ParsedTimeout, RankIndices, TimeoutFormat
from epsim.libraries.shared import deepep_log_patterns as deepep

_RECEIVED_COUNTS = r"received count \(scaleup: (\d{1,4})\):((?: -?\d+)+)"


@dataclass(frozen=True, slots=True)
class _TeamIndices(RankIndices):
    """The waiting rank's scale-out and scale-up indices, and the awaited rank's index in the barrier's team."""

    scaleout: int
    scaleup: int
    peer: int | None

    def global_ranks(self, scaleup_ranks: int, ep: int | None) -> tuple[int, int | None]:
        if scaleup_ranks == ep:
            # In direct mode `scaleout` prints as 1, and the other two indices are global ranks.
            return self.scaleup, self.peer
        awaited = None if self.peer is None else self.peer * scaleup_ranks + self.scaleup
        return self.scaleout * scaleup_ranks + self.scaleup, awaited


def _parse_timeout(message: str) -> ParsedTimeout:
    fields = deepep.read_timeout_fields(message)
    timeout = ParsedTimeout(
        scaleup_ranks=fields.get("scaleup size"),
        crosses_nodes=bool(re.search(r"Gin|hybrid|scale-?out", message)),
    )
    if counts := re.search(_RECEIVED_COUNTS, message):
        absent = tuple(peer for peer, count in enumerate(counts[2].split()) if count == "0")
        return timeout._replace(local_waiting_rank=int(counts[1]), local_awaited_ranks=absent)
    if "scaleout" in fields and "scaleup" in fields:
        peer = fields.get("thread") if "Gin barrier" in message else None
        return timeout._replace(indices=_TeamIndices(fields["scaleout"], fields["scaleup"], peer))
    return timeout._replace(waiting_rank=fields.get("rank"))


_TIMEOUTS = TimeoutFormat(
    start=LinePattern(
        deepep.kernel_timeout_regex(r"(?:dispatch|combine)(?= \()|NVLink|Gin|notify|hybrid|PP")
        + "|Dispatch CPU wait exception",
        keywords=("timeout", "Dispatch CPU wait"),
    ),
    parse=_parse_timeout,
    ignored_fields=deepep.IGNORED_TIMEOUT_FIELDS,
    host_error_text="CPU wait",
    causes=deepep.TIMEOUT_CAUSES,
)

LOG_PATTERNS = LogPatterns(
    timeouts=(_TIMEOUTS,),
    hang_hints=(
        HangHint(
            LinePattern(r"GIN/GDAKI.*\bmcst=0", keywords=("mcst=",)),
            note="with mcst=0 an Engram fetch can hang; NCCL_GDAKI_FORCE_MCST=1 avoids that",
        ),
    ),
    failed_checks=deepep.FAILED_CHECKS,
)
