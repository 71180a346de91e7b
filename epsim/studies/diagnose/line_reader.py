"""Tells what one line of a log is: a rule's line, a known error, a failed assertion or some other error."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Literal, NamedTuple

from epsim.inputs.readers.log_search import LogLine
from epsim.libraries.known_errors import KnownError
from epsim.studies.diagnose.error_catalogue import ErrorCatalogue
from epsim.studies.diagnose.rule_matching import RuleMatch, RuleMatcher

_OWN_ERROR = re.compile(
    r"(?:Error|Exception)(?::| *$)|Assertion failed|Segmentation fault|core dumped|oom[_-]kill|\bKilled\b"
    r"|terminate called|Fatal Python error|\[Error\]|error encountered|what\(\): "
)
"""The ways in which a process, or the system on its behalf, reports its own failure."""
_RELAYED_ERROR = re.compile(
    r"ChildFailedError|Process\w{1,20}Exception|DistBackendError|Traceback \(most|srun: error"
    r"|terminated with|Exited with exit code|CANCELLED"
)
"""The lines of launchers and of Python that say only that something else failed."""
_PROCESS_ENDED = re.compile(
    r"Segmentation fault|core dumped|oom[_-]kill|\bKilled\b|terminate called|Fatal Python error|\[rank\d+\]: "
)
"""Marks an error that ended its process. PyTorch puts a rank before an exception only if nothing caught it."""
_ERROR_KEYWORDS = frozenset(
    {"error", "exception", "traceback", "assert", "segmentation", "core dumped"}
    | {"terminate", "kill", "cancelled", "exited", "what():"}
)
_FRAME_KEYWORD = 'File "'
_FRAME = re.compile(r'File "([^"]{1,400})", line \d')
_ASSERT_STATEMENT = re.compile(r"(?:^|[\]):|] |  )\s{0,40}assert[ (]")
_WARNING = re.compile(r"(?i)\bwarn(?:ing)?\b")
_MAX_LINES_AFTER_FRAME = 8
"""The most lines between a traceback's last frame and its error. Other ranks' lines may come between them."""
_MAX_MESSAGE_CHARS = 1500
"""Patterns see only this much of a line, which bounds their time."""

compile_pattern = cache(re.compile)
"""Compiles a pattern at its first use. There are more patterns than `re` keeps."""


class UnlistedError(NamedTuple):
    """An error line that no rule or known error explains."""

    kind: Literal["assertion", "own", "warning", "relayed"]
    position: int
    software: tuple[str, ...] = ()
    """The software that printed it. There are several if they print alike and no path tells them apart."""
    file: str = ""
    condition: str = ""


class LineReading(NamedTuple):
    """What one line is."""

    rules: tuple[RuleMatch, ...] = ()
    errors: tuple[tuple[KnownError, int], ...] = ()
    """The known errors with their positions in the line, the longest match first."""
    unlisted: UnlistedError | None = None
    software: tuple[str, ...] = ()
    """The software that a path or the format of the line shows, or else the frame before it."""
    frame: str = ""
    """The line of that frame."""
    has_ended_process: bool = False
    """Whether the line shows that a process of the run has ended."""


class _Frame(NamedTuple):
    line: LogLine
    file: str
    owner: str


class LineReader:
    """Reads the lines of one log in order, because a traceback tells whose error follows it."""

    def __init__(self, catalogue: ErrorCatalogue, rule_matcher: RuleMatcher) -> None:
        self._catalogue, self._rule_matcher = catalogue, rule_matcher
        self._texts, self._paths = frozenset(catalogue.errors_by_text), frozenset(catalogue.software_by_path)
        self._relayed = frozenset(text for each in catalogue.software.values() for text in each.relayed_errors)
        self._error_keywords = _ERROR_KEYWORDS.union(
            self._relayed, *(each.keywords for each in catalogue.software.values())
        )
        self.keywords = self._texts | self._paths | self._error_keywords | rule_matcher.keywords | {_FRAME_KEYWORD}
        self._match_patterns = lru_cache(maxsize=1024)(self._search_patterns)
        self._frame: _Frame | None = None
        self._statement: str | None = None
        """The condition of the `assert` in that frame. It is None if the statement was itself a known error."""
        self._last_lines_by_software: dict[str, int] = {}

    def read(self, line: LogLine) -> LineReading:
        paths = line.keywords & self._paths
        owner = self._catalogue.find_owner(line.text, paths) if paths else ""
        if owner:
            self._last_lines_by_software[owner] = line.number
        is_frame = _FRAME_KEYWORD in line.keywords and self._read_frame(line, paths)
        frame = self._frame if self._frame and line.number - self._frame.line.number <= _MAX_LINES_AFTER_FRAME else None
        has_error_keyword = not line.keywords.isdisjoint(self._error_keywords)
        printed = self._read_format(line, frame) if has_error_keyword else None
        statement = _ASSERT_STATEMENT.search(line.text) if frame and "assert" in line.keywords else None

        software = printed.software if printed and printed.software else (owner,) if owner and not is_frame else ()
        if frame and frame.owner and (statement or (printed and printed.kind != "warning")):
            software = software or (frame.owner,)
            suspects = {*software, owner, frame.owner}
        else:
            suspects = {*software, "" if is_frame else owner}
        errors = self._find_errors(line, suspects, printed)
        rules = self._find_rules(line, printed, [text for error, _ in errors for text in error.texts])
        is_known = bool(errors) or any(match.is_distinctive for match in rules)
        if statement:
            self._statement = None if is_known else line.text[statement.end() - 1 :].strip()
        unlisted = None if is_known or not printed else self._add_traceback(printed, line, frame)
        has_ended = bool(printed and _shows_ended_process(printed, line.text))
        return LineReading(rules, errors, unlisted, software, frame.line.text if frame else "", has_ended)

    def _read_frame(self, line: LogLine, paths: frozenset[str]) -> bool:
        if not (files := _FRAME.findall(line.text)):
            return False
        self._frame, self._statement = _Frame(line, files[-1], self._catalogue.find_owner(files[-1], paths)), ""
        return True

    def _read_format(self, line: LogLine, frame: _Frame | None) -> UnlistedError | None:
        """Returns what the line's form alone tells, if it is an error of any kind."""
        matches = dict(self._match_formats(line))
        if not matches:
            if relayed := [text for text in line.keywords & self._relayed if text in line.text]:
                return UnlistedError("relayed", line.text.find(min(relayed)))
            if error := _RELAYED_ERROR.search(line.text):
                return UnlistedError("relayed", error.start())
            return UnlistedError("own", error.start()) if (error := _OWN_ERROR.search(line.text)) else None
        fields = [match.groupdict("") for match in matches.values()]
        file, condition = (next((each[key] for each in fields if each.get(key)), "") for key in ("file", "condition"))
        owner = self._catalogue.find_owner(file or line.text)
        # A fork prints as its origin does, so a path or a frame tells them apart.
        named = (owner, frame.owner if frame else "")
        owners = [
            name for name in named if any(name == each or self._catalogue.is_fork(name, each) for each in matches)
        ]
        match = next(iter(matches.values()))
        is_warning = _WARNING.search(line.text) and not _OWN_ERROR.search(line.text)
        kind: Literal["assertion", "own", "warning"] = "assertion" if condition else "warning" if is_warning else "own"
        return UnlistedError(kind, line.text.find(match[0]), tuple(owners[:1] or matches), file, condition.strip())

    def _match_formats(self, line: LogLine) -> Iterator[tuple[str, re.Match[str]]]:
        for software in self._catalogue.software.values():
            if keywords := line.keywords.intersection(software.keywords):
                text = _around(line.text, min(keywords))
                patterns = (*software.assertion_lines, *software.error_lines)
                if match := next(filter(None, (compile_pattern(each).search(text) for each in patterns)), None):
                    yield software.name, match

    def _find_rules(
        self, line: LogLine, printed: UnlistedError | None, known_texts: list[str]
    ) -> tuple[RuleMatch, ...]:
        """Returns the matching rules. A common text counts as distinctive just after a path in the rule's library.

        A rule's text is common if it is part of one of `known_texts`, since other software then prints it too.
        """
        if line.keywords.isdisjoint(self._rule_matcher.keywords):
            return ()
        nearby = {
            library
            for name, number in self._last_lines_by_software.items()
            if line.number - number <= _MAX_LINES_AFTER_FRAME
            for library in self._catalogue.libraries_of(name)
        }

        def is_distinctive(match: RuleMatch) -> bool:
            # A known error's text that goes on after the part is another error, as with "operation not permitted when".
            if match.share_found < 1 and any(text.startswith(f"{match.longest_part} ") for text in known_texts):
                return False
            is_common = any(match.rule.text in text for text in known_texts)
            if is_common and not self._rule_matcher.has_failed_check(line.text):
                return False
            return match.is_distinctive or match.library in nearby

        return tuple(
            match._replace(is_distinctive=is_distinctive(match))
            for match in self._rule_matcher.find_rules(line.text)
            # A whole condition that has only a small part of a rule's is another assertion.
            if not (printed and printed.condition) or match.share_found >= 0.5
        )

    def _find_errors(
        self, line: LogLine, suspects: set[str], printed: UnlistedError | None
    ) -> tuple[tuple[KnownError, int], ...]:
        """Returns the known errors in the line, without those whose match overlaps a longer one."""
        found = [
            (position, position + len(text), error)
            for text in line.keywords & self._texts
            if (position := line.text.find(text)) >= 0
            for error in self._catalogue.errors_by_text[text]
        ]
        # The prefix has a time and a rank, and leaving it out lets the repeats of a message share one search.
        start = max(line.text.rfind(" ", 0, printed.position), 0) if printed and printed.software else 0
        start = max(start, (printed.position if printed else 0) - _MAX_MESSAGE_CHARS // 3)
        for software in suspects - {""}:
            spans = self._match_patterns(software, line.text[start : start + _MAX_MESSAGE_CHARS])
            found += [(start + begin, start + end, error) for begin, end, error in spans]
        kept: list[tuple[int, int, KnownError]] = []
        for begin, end, error in sorted(found, key=lambda each: (each[2].is_vague, each[0] - each[1], each[2].id)):
            if not any(error is other or (begin < to and since < end) for since, to, other in kept):
                kept.append((begin, end, error))
        return tuple((error, begin) for begin, _, error in kept)

    def _search_patterns(self, software: str, text: str) -> list[tuple[int, int, KnownError]]:
        patterns = self._catalogue.patterns_by_software[software]
        return [(*match.span(), error) for each, error in patterns if (match := compile_pattern(each).search(text))]

    def _add_traceback(self, printed: UnlistedError, line: LogLine, frame: _Frame | None) -> UnlistedError | None:
        """Gives a Python exception the software and the file of the frame that raised it."""
        if printed.software or printed.kind != "own" or not (frame and frame.owner):
            return printed
        raised = printed._replace(software=(frame.owner,), file=frame.file)
        if "AssertionError" not in line.text:
            return raised
        if self._statement is None:
            return None
        return raised._replace(kind="assertion", condition=self._statement) if self._statement else raised


def _shows_ended_process(error: UnlistedError, text: str) -> bool:
    if error.kind == "relayed" and not text.startswith("Traceback", error.position):
        return True
    return error.kind != "warning" and bool(_PROCESS_ENDED.search(text))


def _around(text: str, keyword: str) -> str:
    """Returns the part of a long line that has the keyword."""
    if len(text) <= _MAX_MESSAGE_CHARS:
        return text
    start = max(text.lower().find(keyword.lower()) - _MAX_MESSAGE_CHARS // 3, 0)
    return text[start : start + _MAX_MESSAGE_CHARS]
