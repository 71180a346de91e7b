"""Who waited for whom, from timeout lines. A timeout names the waiter; the culprit usually prints nothing."""

import re
from dataclasses import dataclass, field

from epsim.libraries.deepep_v1.config import NODE_RANKS
from epsim.scenario import MAX_RANKS

TIMEOUT = re.compile(r"DeepEP [^\n]{0,60}?timeout|Dispatch CPU wait exception|Global rank: \d+, num_recv_tokens")
NEEDLES = ("timeout", "Dispatch CPU wait", "Global rank")

_MAX_PAIRS = 2**18
_FIELD = re.compile(r"([A-Za-z][\w -]{0,24}?)(?::| =)? (\d{1,9})(?:/(\d{1,9}))?(?![\d.])")
_LAUNCHER_RANK = re.compile(r"\[rank ?(\d{1,9})\]", re.IGNORECASE)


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

    def take(self, line: str) -> None:
        """A line may hold several timeouts."""
        starts = [found.start() for found in TIMEOUT.finditer(line)]
        for start, end in zip(starts, [*starts[1:], len(line)], strict=True):
            self._take(line[start:end][:400])
        if "DeepEP error" in line or "CPU wait" in line:
            self.take_launcher_rank(line)

    def take_launcher_rank(self, line: str) -> None:
        for rank in _LAUNCHER_RANK.findall(line):
            _note(self.waiters, int(rank))

    def settle(self, scaleout_ranks: int | None, scaleup_ranks: int | None) -> None:
        """Numbers V2's ranks, once every log has had its chance to say how wide a domain is."""
        if scaleout_ranks and scaleup_ranks:
            self.ep = min(scaleout_ranks * scaleup_ranks, MAX_RANKS)
        width = scaleup_ranks or self.scaleup_ranks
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
        if "check failed" in text:
            _note(self.local_waiters, rank)
            _note(self.local_awaited, values.get("thread") if values.get("value") else None)
        elif node is not None and "nvl" in values:
            self._between_nodes(text, node, values["nvl"], values)
        elif "scaleout" in values and "scaleup" in values:
            if len(self._pairs) < _MAX_PAIRS:
                peer = values.get("thread") if "Gin barrier" in text else None
                self._pairs.add((values["scaleout"], values["scaleup"], peer))
        else:
            _note(self.waiters, rank)
            _note(self.awaited, values.get("src_rank", values.get("dst_rank")))

    def _between_nodes(self, text: str, node: int, local: int, values: dict[str, int]) -> None:
        """V1 waits on a rank of its own node, or on the one with its own index in another."""
        _note(self.waiters, node * NODE_RANKS + local)
        for key in (
            ()
            if "coordinator" in text
            else ("src nvl", "src rdma lane", "src rdma", "dst nvl", "dst rdma lane", "dst rdma")
        ):
            if key in values:
                peer = node * NODE_RANKS + values[key] if "nvl" in key else values[key] * NODE_RANKS + local
                _note(self.awaited, peer)
                return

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
        return self.ep is not None and self.ep <= NODE_RANKS


def _note(ranks: set[int], rank: int | None) -> None:
    if rank is not None and rank < MAX_RANKS:
        ranks.add(rank)
