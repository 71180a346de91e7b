"""Tells which rank printed a line, from the prefix that a launcher or a server put on it or on its traceback."""

import re

from epsim.formats.scenario import MAX_RANKS
from epsim.inputs.readers.log_search import LogLine

_RANK = re.compile(r"\[[Rr]ank ?(\d{1,9})\]|[ _]EP(\d{1,9})(?:\]| PID| pid=)|\d TP(\d{1,9})(?:\]| PID)")
"""The prefixes of torchrun, PyTorch's NCCL watchdog, SGLang and vLLM's workers. SGLang's EP group is its TP group."""
_ENGINE_RANK = re.compile(r"\(EngineCore_(?:DP)?(\d{1,9}) pid=")
"""The prefix of a vLLM engine, which is itself a rank only if it has no workers."""
_WORKER = re.compile(r"\((?:Vllm|Ray)?Worker|Worker failed with|RPC call to")
_TRACEBACK, _CHAINED = "Traceback (most", "above exception"
_MAX_LINES_IN_TRACEBACK = 400


class PrintingRanks:
    """Reads the lines of one log in order. A logger puts its prefix on only the first line of a traceback."""

    keywords = frozenset({_TRACEBACK, _CHAINED})

    def __init__(self) -> None:
        self._traceback_ranks: tuple[int, ...] = ()
        self._traceback_start = 0
        self._is_chained = self._has_workers = False

    def follow_traceback(self, line: LogLine) -> None:
        """Takes a line that has one of `keywords`."""
        if _TRACEBACK in line.text:
            ranks = self.of_line(line)
            if ranks or not self._is_chained:
                self._traceback_ranks = ranks
            self._traceback_start = line.number
        self._is_chained = _TRACEBACK not in line.text

    def of_line(self, line: LogLine) -> tuple[int, ...]:
        """Returns the ranks in the line's own prefixes. There are several if their output is interleaved."""
        self._has_workers = self._has_workers or bool(_WORKER.search(line.text))
        numbers = ["".join(groups) for groups in _RANK.findall(line.text)]
        if not numbers and not self._has_workers:
            numbers = _ENGINE_RANK.findall(line.text)
        return tuple(rank for rank in map(int, numbers) if rank < MAX_RANKS)

    def of_exception(self, line: LogLine) -> tuple[int, ...]:
        """Returns the ranks that printed an error, which may end a traceback."""
        is_in_traceback = line.number - self._traceback_start <= _MAX_LINES_IN_TRACEBACK
        is_exception = re.match(r"[\w.]{0,100}(?:Error|Exception)\b", line.text)
        return self.of_line(line) or (self._traceback_ranks if is_in_traceback and is_exception else ())
