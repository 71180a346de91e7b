"""The types with which a library tells `epsim diagnose` how to read its timeouts and the lines of its rules.

What its other lines mean is in its `known_errors` folder. Every pattern is a regular expression in a string, which is
compiled only when a log is read.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

ABSENT_RANK_CAUSES = ("peer-never-signalled", "deadline-passed", "collective-mismatch")
"""The ids of the known causes that any library's timeouts can have."""


class LinePattern(NamedTuple):
    """A regular expression, with the keywords that let a long log be searched for it quickly."""

    regex: str
    keywords: tuple[str, ...]
    """Every matching line contains one of these. They are compared without digits, spaces or letter case."""


class SurvivableRule(NamedTuple):
    """Marks a rule whose line also appears in runs that work, so that the line is treated as a warning."""

    rule_id: str
    can_cause: str
    """A pattern for the error lines that it can lead to."""
    general_cause: str = ""
    """The id of the known cause to report if the line has more causes than the rule. It ranks after more specific
    lines, and the rule's condition and fix are added to it."""


class RankIndices(ABC):
    """The indices in a timeout line that become ranks only once the logs have given the size of a scale-up domain.

    A subclass must be hashable.
    """

    @abstractmethod
    def global_ranks(self, scaleup_ranks: int, ep: int | None) -> tuple[int, int | None]:
        """Returns the waiting rank, and the rank that it waited for if the line names one."""


class ParsedTimeout(NamedTuple):
    """What one timeout message says. Whatever it does not say keeps its default."""

    waiting_rank: int | None = None
    awaited_rank: int | None = None
    local_waiting_rank: int | None = None
    """The waiting rank's index within its node, where the message does not say which node that is."""
    local_awaited_ranks: tuple[int, ...] = ()
    indices: RankIndices | None = None
    scaleup_ranks: int | None = None
    """The number of ranks in a scale-up domain."""
    crosses_nodes: bool = False
    is_single_node: bool = False
    """Whether only a run within one node prints this message."""


@dataclass(frozen=True, kw_only=True, eq=False)
class TimeoutFormat:
    """One family of timeout messages. No message may match two formats, even of different libraries."""

    start: LinePattern
    """Matches at the start of a message. One line may hold several, since all ranks write to the same output."""
    parse: Callable[[str], ParsedTimeout]
    """Reads one message, given from its start to the next message or the end of the line."""
    ignored_fields: str = ""
    """A pattern for text to remove before parsing, so that the nearly equal lines of many warps are parsed once."""
    host_error_text: str = ""
    """A line with this text is an exception on the host, so the launcher's prefix on it names the waiting rank."""
    is_supplementary: bool = False
    """Whether these lines only add detail to a timeout. A diagnosis quotes one only if the log has no other."""
    causes: Sequence[str] = ()
    """The ids of its known causes, besides `ABSENT_RANK_CAUSES` and those whose `explains` matches a message."""


class HangHint(NamedTuple):
    """A line that is not an error, and that is pointed out if the log shows neither a failure nor a result."""

    line: LinePattern
    note: str


@dataclass(frozen=True, kw_only=True)
class LogPatterns:
    """What `epsim diagnose` knows about one library's failure logs, apart from its rules and its known errors.

    A log does not say which library wrote it, so it is searched for the patterns of all libraries. Libraries that
    print the same timeouts list the same object.
    """

    timeouts: Sequence[TimeoutFormat] = ()
    survivable_rules: Sequence[SurvivableRule] = ()
    vague_rule_ids: Sequence[str] = ()
    """The ids of the rules whose lines also follow from other faults. They rank as a vague known error does."""
    hang_hints: Sequence[HangHint] = ()
    failed_checks: Sequence[str] = ()
    """Patterns for the words with which the library reports a failed assertion or call. A rule's text that any
    program might print, such as "division by zero", counts only beside these or just after a path in the library."""
    text_separators: Sequence[str] = ()
    """Texts at which its rules' texts are split into parts, because users often paste only one part."""
