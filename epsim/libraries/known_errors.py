"""The format of the files in the `known_errors` folders, which tell `epsim diagnose` what error lines mean.

An *error* is a family of lines with one meaning. A *cause* is a reason for which errors occur. An error lists its usual
causes, and the *facts* of a run raise or rule out each of them. A fact's name is one of these:

- A scenario's dotted key, such as `stack.nvshmem`, `stack.env.NCCL_IB_DISABLE` or `cluster.network`.
- `run.<name>`, for what no scenario states, such as `run.crosses_nodes`. A `[[fact]]` table defines it.
- `error.<id>`, which is true if the logs have a line of that error or rule.
- `after_timeout.<id>`, which is true if a rank printed such a line after its own timeout.
- `silent_rank.<name>`, which is true if `run.<name>` holds until progress, and a silent rank printed its line.

`diagnose` itself sets `run.crosses_nodes`, `run.has_nvlink`, `run.is_benchmark`, `run.framework`,
`run.has_made_progress` and, if there are timeouts, `run.silent_ranks` and `run.has_one_silent_rank`. A rank is silent
if it seems to have been waited for. Every fact that a cause tests needs an entry in a `[words]` table.

The files are read only when a log is, so that they do not slow down other commands.
"""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from epsim import libraries
from epsim.formats.validation import StrictModel, error_context
from epsim.libraries.known_bug import KnownBug

FactValue = bool | int | str
Conditions = dict[str, FactValue | list[FactValue]]
"""Maps a fact's name to its value, to a list of values, or to a range such as ">=3.5.19" or ">8"."""


class Software(StrictModel):
    """A program that prints errors. One file defines it, and the others refer to it by name."""

    name: str
    """Its name as a sentence would give it, such as "NVSHMEM"."""
    libraries: tuple[str, ...] = ()
    """The values of `stack.library` under which it can be running. It is empty if any library can have it."""
    paths: tuple[str, ...] = ()
    """Texts by which a path in a traceback or in an error line shows its source, such as "deep_ep/"."""
    error_lines: tuple[str, ...] = ()
    """Patterns for what it prints around every error. The group `text` is the message, and `file` its source file."""
    assertion_lines: tuple[str, ...] = ()
    """Patterns for its failed assertions. The group `condition` is the expression, and `file` its source file."""
    keywords: tuple[str, ...] = ()
    """Every line that matches one of those patterns contains one of these texts."""
    relayed_errors: tuple[str, ...] = ()
    """Texts that say only that another of its processes failed. They may come before the real error or after it."""
    terms: dict[str, str] = {}
    """What the names in its assertions mean, such as `num_topk = "the number of experts per token"`."""


class KnownError(StrictModel):
    """A family of lines with one meaning."""

    id: str
    texts: tuple[str, ...] = ()
    """A line matches if it contains one of these. No other program may print them."""
    patterns: tuple[str, ...] = ()
    """Patterns for messages that other programs might print too, such as "malloc failed". One counts only in a line
    that is known to be this software's: by `error_lines`, by a path in it, or by the traceback just before it."""
    role: Literal["cause", "warning", "secondary"] = "cause"
    """A warning also appears in runs that work. A secondary error follows from another failure, and is reported only
    if the logs show no other."""
    meaning: str
    """What went wrong, as a clause that starts in lower case and names the software."""
    check: str = ""
    """How to find out more. An error without `causes` is its own cause, and needs a `check` and a `fix`."""
    fix: str = ""
    causes: tuple[str, ...] = ()
    """The ids of its usual causes, the most common first. They may be defined in any file."""
    can_cause: str = ""
    """For a warning, a pattern for the error lines that it can lead to. Beside other errors it stays a warning."""
    occurs_mid_run: bool = False
    """For a warning, whether it can be printed after start-up. Otherwise progress in any log comes after it."""
    is_vague: bool = False
    """Whether the line says so little that it ranks after the others. After a clearer line, it is secondary."""
    is_from_waiting_rank: bool = False
    """Whether the rank that prints the line was waiting for another rank."""


class KnownCause(StrictModel):
    """One reason for which errors occur."""

    id: str
    """If a rule has the same id, a scenario that breaks the rule confirms this cause."""
    message: str
    """The reason, as a clause that starts in lower case. "{silent_rank}" stands for the awaited rank."""
    check: str
    """How the user can tell this cause from the others."""
    fix: str
    fix_by_library: dict[str, str] = {}
    """Sentences that are added to the fix if the run may have used that library."""
    source: str = ""
    explains: str = ""
    """A pattern for more error and timeout lines that it can explain, besides those of the errors that list it."""
    explains_only_with: Conditions = {}
    """The facts that must be known to hold for `explains` to apply."""
    variant_of: str = ""
    """The id of a cause that this one puts in the terms of a framework. If all of `requires` is known to hold, that
    cause is reported with this one's message, check and fix."""
    same_as_rule: str = ""
    """The id of a rule that says the same. For a line that has both, the rule is reported with this one's words."""
    requires: Conditions = {}
    """A fact that contradicts one of these rules the cause out. A fact that agrees makes it likelier, except
    for `stack.library`, `run.framework` and `run.crosses_nodes`, which hold for too many runs to favour a cause."""
    likelier_with: Conditions = {}
    """Each of these that holds makes the cause likelier. One that does not hold changes nothing."""
    less_likely_with: Conditions = {}


class FactLine(StrictModel):
    """A line that is not an error, and that states facts about the run."""

    pattern: str
    keywords: tuple[str, ...]
    """Every matching line contains one of these."""
    sets: dict[str, FactValue | list[FactValue]]
    r"""The facts by name. Names and texts may refer to the pattern's groups, as in '\1'.
    A list means "one of these"."""
    holds: Literal["always", "until_progress", "before_error"] = "always"
    """`until_progress` is for what a rank is busy with. `before_error` is for the end of a traceback, and counts only
    just before a known error. The facts of both must be true, and cannot refer to groups."""


class FactWords(StrictModel):
    """How a diagnosis states a fact."""

    says: str = ""
    """A clause in which "{}" stands for the value. For a fact that is true or false, it states that it is true."""
    if_false: str = ""
    is_weak: bool = False
    """Whether it holds for many runs, whatever their fault. It then orders tied causes, but does not end the tie."""


class ProgressLine(StrictModel):
    """A line that shows that a run is doing its work, and so has survived the warnings and errors before it."""

    pattern: str
    keywords: tuple[str, ...]
    """Every matching line contains one of these."""
    may_lag: bool = False
    """Whether a server can also print it just after it has stalled, as with an average or the start of a reply."""


class ErrorFile(StrictModel):
    """One file of a `known_errors` folder."""

    printed_by: str = ""
    """The name of the software that prints the file's errors."""
    source: str = ""
    """The upstream repository and version from which the file was written."""
    software: tuple[Software, ...] = ()
    error: tuple[KnownError, ...] = ()
    cause: tuple[KnownCause, ...] = ()
    fact: tuple[FactLine, ...] = ()
    progress: tuple[ProgressLine, ...] = ()
    words: dict[str, FactWords] = {}
    """The words for facts, by their names."""


def read_error_files() -> list[ErrorFile]:
    """Reads every `known_errors` folder under `epsim/libraries`, in the order of the paths, and adds the known bugs."""
    files = []
    for folder in libraries.__path__:
        for path in sorted(Path(folder).glob("**/known_errors/*.toml")):
            with error_context(path):
                files.append(ErrorFile.parse(tomllib.loads(path.read_text(encoding="utf-8"))))
    return [*files, ErrorFile(cause=tuple(_known_bug_causes()))]


def _known_bug_causes() -> Iterator[KnownCause]:
    """Yields a cause for each known bug that shows in a log. Several libraries may have the same one."""
    libraries_by_bug: dict[KnownBug[Any], list[FactValue]] = {}
    for library in libraries.find_all():
        for bug in (rule for rule in library.rules if isinstance(rule, KnownBug)):
            libraries_by_bug.setdefault(bug, []).append(library.name)
    for bug, names in libraries_by_bug.items():
        if not bug.in_logs:
            continue
        requires: Conditions = {"stack.library": names, **bug.in_logs.requires}
        if bug.fixed_in:
            requires[f"stack.{bug.version_keys[-1]}"] = f"<{bug.fixed_in}"
        yield KnownCause(
            id=bug.id,
            message=bug.defect,
            check=bug.in_logs.check,
            fix=bug.fix,
            source=bug.source,
            explains=bug.in_logs.explains,
            requires=requires,
        )
