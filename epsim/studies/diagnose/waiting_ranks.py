"""Works out from timeout lines which ranks waited, and for which.

A timeout names the rank that waited. The rank that is to blame usually prints nothing.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from epsim._util.units_and_rounding import round_up
from epsim.formats.scenario import MAX_RANKS
from epsim.inputs.readers.log_search import LogLine
from epsim.libraries.log_patterns import ParsedTimeout, RankIndices, TimeoutFormat

_USUAL_GPUS_PER_NODE = 8
"""The size of a node, where neither the logs nor the user give one."""
_MAX_MESSAGE_CHARS = 400
_MAX_INDICES, _MAX_PARSED_MESSAGES = 2**18, 2**16


@dataclass
class WaitingRanks:
    """The ranks that timed out, and those that they waited for.

    Indices within a node are kept apart from global ranks, because a log does not say which node printed them.
    """

    ep: int | None = None
    scaleup_ranks: int | None = None
    waiting: set[int] = field(default_factory=set)
    awaited: set[int] = field(default_factory=set)
    local_waiting: set[int] = field(default_factory=set)
    local_awaited: set[int] = field(default_factory=set)
    where_crosses_nodes: str = ""
    """The place of the first timeout that waited for another node."""
    where_single_node: str = ""
    """The place of the first timeout that only a run within one node prints."""
    _indices: set[RankIndices] = field(default_factory=set)
    _parsed_messages: set[str] = field(default_factory=set)

    def add_timeouts(self, line: LogLine, starts: Sequence[tuple[int, TimeoutFormat]]) -> None:
        """Records the timeout messages in one line. `starts` gives each one's position and format, in order."""
        for index, (start, timeout_format) in enumerate(starts, start=1):
            end = starts[index][0] if index < len(starts) else len(line.text)
            message = line.text[start:end][:_MAX_MESSAGE_CHARS]
            # Every warp prints its own line, and most of them differ only in fields that do not matter here.
            if timeout_format.ignored_fields:
                message = re.sub(timeout_format.ignored_fields, "", message)
            if message not in self._parsed_messages:
                self._add_timeout(timeout_format.parse(message), line.where)
                if len(self._parsed_messages) < _MAX_PARSED_MESSAGES:
                    self._parsed_messages.add(message)

    def _add_timeout(self, timeout: ParsedTimeout, where: str) -> None:
        _add_ranks(self.waiting, timeout.waiting_rank)
        _add_ranks(self.awaited, timeout.awaited_rank)
        _add_ranks(self.local_waiting, timeout.local_waiting_rank)
        _add_ranks(self.local_awaited, *timeout.local_awaited_ranks)
        if timeout.indices and len(self._indices) < _MAX_INDICES:
            self._indices.add(timeout.indices)
        if timeout.scaleup_ranks is not None:
            self.scaleup_ranks = timeout.scaleup_ranks
        if timeout.crosses_nodes:
            self.where_crosses_nodes = self.where_crosses_nodes or where
        if timeout.is_single_node:
            self.where_single_node = self.where_single_node or where

    def resolve_indices(self, scaleout_ranks: int | None, scaleup_ranks: int | None) -> None:
        """Turns indices into global ranks after all logs are read. The arguments are a benchmark's settings, if any."""
        if scaleout_ranks and scaleup_ranks:
            self.ep = min(scaleout_ranks * scaleup_ranks, MAX_RANKS)
        self.scaleup_ranks = scaleup_ranks or self.scaleup_ranks
        if self.scaleup_ranks:
            for indices in self._indices:
                waiting_rank, awaited_rank = indices.global_ranks(self.scaleup_ranks, self.ep)
                _add_ranks(self.waiting, waiting_rank)
                _add_ranks(self.awaited, awaited_rank)

    @property
    def silent(self) -> list[int]:
        """The ranks that reported no timeout, although others waited for them or three quarters of all ranks did."""
        if named := self.awaited - self.waiting:
            return sorted(named)
        if self._is_single_node and (named := self.local_awaited - self.local_waiting - self.waiting):
            return sorted(named)
        num_ranks = self.ep or round_up(max(self.waiting, default=0) + 1, _USUAL_GPUS_PER_NODE)
        missing = set(range(num_ranks)) - self.waiting
        return sorted(missing) if 4 * len(missing) <= num_ranks else []

    @property
    def local_silent(self) -> list[int]:
        """The indices of the silent ranks within some node, if their global ranks are not known."""
        return [] if self.silent else sorted(self.local_awaited - self.local_waiting)

    @property
    def timed_out(self) -> list[int]:
        """The global ranks that reported a timeout."""
        return sorted(self.waiting | self.local_waiting if self._is_single_node else self.waiting)

    @property
    def _is_single_node(self) -> bool:
        if self.scaleup_ranks:
            return self.scaleup_ranks == self.ep
        return bool(self.where_single_node) if self.ep is None else self.ep <= _USUAL_GPUS_PER_NODE


def _add_ranks(ranks: set[int], *new_ranks: int | None) -> None:
    ranks.update(rank for rank in new_ranks if rank is not None and rank < MAX_RANKS)
