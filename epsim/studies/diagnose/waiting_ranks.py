"""Who waited for whom, from timeout lines. A timeout names the waiter; the culprit usually prints nothing."""

import re
from dataclasses import dataclass, field

from epsim.formats.scenario import MAX_RANKS
from epsim.libraries.deepep_v1.config import NODE_RANKS

# Servers also print "DeepEP" and "timeout" among their settings, so the wording must be a kernel's own.
TIMEOUT = re.compile(
    r"DeepEP (?:timeout (?:check failed|for (?:dispatch|combine|barrier))|error: (?:CPU recv )?timeout"
    r"|(?:dispatch|combine|RDMA|NVLink|Gin|notify|hybrid|PP)[\w ()-]{0,50}? timeout(?=,| \(|\W*$))"
    r"|Dispatch CPU wait exception|Global rank: \d+, num_recv_tokens"
)
NEEDLES = frozenset({"timeout", "Dispatch CPU wait", "Global rank"})

_MAX_PAIRS, _MAX_REMEMBERED = 2**18, 2**16
_IRRELEVANT = re.compile(r", (?:channel|head|tail|start|end|waiting|expect|expected|local_expert_idx):? -?\d+")
_PEER_FIELDS = ("src nvl", "src rdma lane", "src rdma", "dst nvl", "dst rdma lane", "dst rdma")
_CPU_COUNTS = re.compile(r"received count \(scaleup: (\d{1,4})\):((?: -?\d+)+)")
_FIELD = re.compile(r"\b([A-Za-z][\w -]{0,24}?)(?::| =)? (\d{1,9})(?:/(\d{1,9}))?(?![\d.])")
_LAUNCHER_RANK = re.compile(r"(?:\[[Rr]ank ?| EP)(\d{1,9})\]")
"""As torchrun, NCCL's watchdog and SGLang put it before a line."""


@dataclass
class Waits:
    """Ranks within a node are kept apart from global ones, since a log does not say which node printed them."""

    ep: int | None = None
    scaleup_ranks: int | None = None
    waiters: set[int] = field(default_factory=set)
    awaited: set[int] = field(default_factory=set)
    local_waiters: set[int] = field(default_factory=set)
    local_awaited: set[int] = field(default_factory=set)
    crosses_nodes: bool = False
    lacks_credit: bool = False
    _pairs: set[tuple[int, int, int | None]] = field(default_factory=set)
    """V2's waiters by scale-out and scale-up index, with the peer's index in the team."""
    _taken: set[str] = field(default_factory=set)
    _is_intranode: bool = False

    def take(self, line: str) -> None:
        """A line may hold several timeouts."""
        starts = [found.start() for found in TIMEOUT.finditer(line)]
        for start, end in zip(starts, [*starts[1:], len(line)], strict=True):
            # Every warp prints its own line, and most differ only in what does not matter here.
            if (text := _IRRELEVANT.sub("", line[start:end][:400])) not in self._taken:
                self._take(text)
                if len(self._taken) < _MAX_REMEMBERED:
                    self._taken.add(text)
        if "DeepEP error" in line or "CPU wait" in line:
            self.take_launcher_rank(line)

    def take_launcher_rank(self, line: str) -> None:
        self.waiters.update(launcher_ranks(line))

    def settle(self, scaleout_ranks: int | None, scaleup_ranks: int | None) -> None:
        """Numbers V2's ranks, once every log has had its chance to say how wide a domain is."""
        if scaleout_ranks and scaleup_ranks:
            self.ep = min(scaleout_ranks * scaleup_ranks, MAX_RANKS)
        width = self.scaleup_ranks = scaleup_ranks or self.scaleup_ranks
        for scaleout, scaleup, peer in self._pairs if width else ():
            # In direct mode `scaleout` prints as 1, and `scaleup` is the global rank.
            stride = 0 if width == self.ep else width or 0
            _note(self.waiters, scaleout * stride + scaleup)
            if peer is not None:
                _note(self.awaited, peer * stride + scaleup if stride else peer)

    def _take(self, text: str) -> None:
        fields = _FIELD.findall(text.replace("timeout,", ",").replace("failed:", ",").replace("scale-", "scale"))
        values = {name.strip().lower(): int(value) for name, value, _ in reversed(fields)}
        self.scaleup_ranks = next((int(n) for name, _, n in fields if n and name == "scaleup"), self.scaleup_ranks)
        self.crosses_nodes |= bool(re.search(r"RDMA|IB:|Gin|hybrid|scale-?out|dispatch CPU|num_rdma_recv", text))
        self.lacks_credit |= bool(re.search(r"senders?\b(?! coord)|buffer is full", text))
        node, rank = values.get("rdma", values.get("ib")), values.get("rank", values.get("global rank"))
        self._is_intranode |= "CPU recv timeout" in text
        if counts := _CPU_COUNTS.search(text):
            _note(self.local_waiters, int(counts[1]))
            self.local_awaited.update(peer for peer, count in enumerate(counts[2].split()) if count == "0")
        elif "check failed" in text:
            _note(self.local_waiters, rank)
            _note(self.local_awaited, values.get("thread") if values.get("value") else None)
        elif node is not None and "nvl" in values:
            self._between_nodes(text, node, values["nvl"], values)
        elif "scaleout" in values and "scaleup" in values:
            if len(self._pairs) < _MAX_PAIRS:
                peer = values.get("thread") if "Gin barrier" in text else None
                self._pairs.add((values["scaleout"], values["scaleup"], peer))
        else:
            peer = values.get("src_rank", values.get("dst_rank"))
            _note(self.waiters, rank)
            _note(self.awaited, peer)
            self.crosses_nodes |= rank is not None and peer is not None and rank // NODE_RANKS != peer // NODE_RANKS

    def _between_nodes(self, text: str, node: int, local: int, values: dict[str, int]) -> None:
        """V1 waits on a rank of its own node, or on the one with its own index in another."""
        _note(self.waiters, node * NODE_RANKS + local)
        # A coordinator waits for its own warps.
        if "coordinator" not in text and (key := next((key for key in _PEER_FIELDS if key in values), None)):
            _note(self.awaited, node * NODE_RANKS + values[key] if "nvl" in key else values[key] * NODE_RANKS + local)

    @property
    def silent(self) -> list[int]:
        """Ranks that are waited for, or the few that are missing from a chorus, and that do not complain."""
        if named := self.awaited - self.waiters:
            return sorted(named)
        if self._is_one_node and (named := self.local_awaited - self.local_waiters - self.waiters):
            return sorted(named)
        world = self.ep or -(-(max(self.waiters, default=0) + 1) // NODE_RANKS) * NODE_RANKS
        missing = set(range(world)) - self.waiters
        return sorted(missing) if 4 * len(missing) <= world else []

    @property
    def silent_in_a_node(self) -> list[int]:
        return [] if self.silent else sorted(self.local_awaited - self.local_waiters)

    @property
    def complaining(self) -> list[int]:
        return sorted(self.waiters | (self.local_waiters if self._is_one_node else set()))

    @property
    def _is_one_node(self) -> bool:
        if self.scaleup_ranks:
            return self.scaleup_ranks == self.ep
        return self._is_intranode if self.ep is None else self.ep <= NODE_RANKS


def launcher_ranks(line: str) -> list[int]:
    return [rank for rank in map(int, _LAUNCHER_RANK.findall(line)) if rank < MAX_RANKS]


def _note(ranks: set[int], rank: int | None) -> None:
    if rank is not None and rank < MAX_RANKS:
        ranks.add(rank)
