"""The types with which a library tells `epsim diagnose` what the lines of its failure logs mean.

The lines that a library's rules print need no declaration here, because each rule holds its own text. Every pattern
is a regular expression in a string, which is compiled only when a log is read.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


class LinePattern(NamedTuple):
    """A regular expression, with the keywords that let a long log be searched for it quickly."""

    regex: str
    keywords: tuple[str, ...]
    """Every matching line contains one of these. They are compared without digits, spaces or letter case."""


class Explanation(NamedTuple):
    """The words in which a diagnosis reports one cause."""

    id: str
    message: str
    check: str
    """How the user can tell this cause from the others."""
    fix: str


@dataclass(frozen=True, kw_only=True, eq=False)
class KnownMessage:
    """A line from the software below a library, such as its transport, the driver or PyTorch.

    No scenario makes the simulator print such a line, so no rule holds it.
    """

    texts: tuple[str, ...]
    """A line matches if it contains one of these."""
    role: Literal["cause", "warning", "secondary"]
    """A warning also appears in runs that work. A secondary error follows a failure elsewhere, and is reported as a
    cause only if the log shows no other."""
    explanation: Explanation
    can_cause: str = ""
    """For a warning, a pattern for the error lines that it can lead to. Beside other errors it stays a warning."""
    is_vague: bool = False
    """Whether the line says so little that it ranks after the others, wherever it is in the log."""
    is_from_waiting_rank: bool = False
    """Whether the rank that prints the line was waiting for another rank."""


class SurvivableRule(NamedTuple):
    """Marks a rule whose line also appears in runs that work, so that the line is treated as a warning."""

    rule_id: str
    can_cause: str
    """A pattern for the error lines that it can lead to."""
    general_cause: Explanation | None = None
    """What to report if the line has more causes than the rule. It ranks after more specific lines, and the rule's
    condition and fix are added to it."""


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
    lacks_credit: bool = False
    """Whether a sender was waiting for room in its receiver's buffer."""


class TimeoutCause(NamedTuple):
    """A possible reason for a library's timeouts, besides an absent rank and mismatched calls, which any can have."""

    explanation: Explanation
    """If its fix is empty, the simulator's fix for the same id is used."""
    kind: Literal["flow_control", "network", "other"]
    """A flow-control cause is offered if a sender lacked credit, and a network cause if a wait crossed nodes."""
    only_with_text: str = ""
    """The cause is offered only if the first timeout line contains this text."""
    version_line: LinePattern | None = None
    """The line that gives, as its first group, the version of the software that `min_version` refers to."""
    min_version: str = "0"
    """A log with an older version rules the cause out. A log with this version or a later one makes it likelier."""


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
    causes: Sequence[TimeoutCause] = ()
    """The causes to offer if the log's first timeout has this format."""


class HangHint(NamedTuple):
    """A line that is not an error, and that is pointed out if the log shows neither a failure nor a result."""

    line: LinePattern
    note: str


@dataclass(frozen=True, kw_only=True)
class LogPatterns:
    """Everything that `epsim diagnose` knows about one library's failure logs, apart from its rules.

    A log does not say which library wrote it, so it is searched for the patterns of all libraries. Several libraries
    may list the same object from `shared/`.
    """

    messages: Sequence[KnownMessage] = ()
    """If one line holds several of these, they rank in this order."""
    timeouts: Sequence[TimeoutFormat] = ()
    survivable_rules: Sequence[SurvivableRule] = ()
    hang_hints: Sequence[HangHint] = ()
    relayed_errors: Sequence[str] = ()
    """Texts that say only that something else failed."""
    package_names: Sequence[str] = ()
    """The names by which paths and tracebacks show the library's code. A rule's text that any program might print,
    such as "division by zero", counts only within a few lines after one of these, or beside a `failed_checks` match."""
    failed_checks: Sequence[str] = ()
    """Patterns for the words with which the library reports a failed assertion or call."""
    text_separators: Sequence[str] = ()
    """Texts at which its rules' texts are split into parts, because users often paste only one part."""
