"""Removes what a terminal, a chat message, a container runtime or a launcher adds to a command's output."""

import json
import re
from collections import Counter
from functools import lru_cache
from itertools import groupby
from pathlib import Path

from epsim._util.text_files import read_text

# Copying from a terminal may turn the escape character into any of the others.
_ESCAPE_SPELLINGS = ("\x1b", "^[", "\ufffd", "\u241b")
_ANSI_CODE = re.compile(r"(?:\x1b|\^\[|\ufffd|\u241b)\[[0-9;?]{0,40}[A-Za-z]|\x1b[\](][^\x07\n]{0,200}\x07|\x1b\(B")
_FENCE = r"(?:`{3,}|~{3,}) ?[\w-]{0,20}[ \t]*"
_PROMPT = r"(?:(?:\([\w.-]{1,80}\) )?(?:\[?[\w.-]{1,80}@[\w.-]{1,80}[: ][^\n$#%]{0,200}[$#%]|\$|PS [A-Z]:[^\n>]*>))"
_FENCE_OR_PROMPT_LINE = re.compile(rf"^[ \t]*(?:{_FENCE}|{_PROMPT}(?: .*)?)$|^```|```$", re.MULTILINE)
_PROMPT_OR_TRACE = re.compile(rf"^[ \t]{{0,8}}(?:{_PROMPT}|\+{{1,8}}) ", re.MULTILINE)
# Matches a line of Docker's json-file log: {"log":"text\n","stream":"stdout","time":"..."}
_DOCKER_RECORD = re.compile(r'^\{"log":(".*"),"stream":"std(?:out|err)".{0,400}$', re.MULTILINE)

_QUOTE = re.compile(r"^ {0,3}>(?: ?>){0,8} ?", re.MULTILINE)
# A single line that starts with > may be a shell's redirection, unless it is the first.
_QUOTED_TEXT = re.compile(r"\A\s*>|^ {0,3}>.*\n {0,3}>", re.MULTILINE)

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
_DATE_TIME = rf"(?:\d{{4}}[-/]\d\d[-/]\d\d[T ]|[A-Z][a-z]{{2}} [ \d]\d ){_CLOCK}(?:Z|[+-]\d\d:?\d\d)?"
_TIMES = (
    rf"{_DATE_TIME}(?: std(?:out|err) F)?(?! {{0,8}}[,;|])",  # `kubectl logs --timestamps`, a CRI log file and `ts`
    rf"\[(?:{_DATE_TIME}|{_CLOCK})[^\]\n]{{0,60}}\]",  # [2025-01-31 12:00:00 TP0]
    rf"(?:INFO|WARNING|ERROR|DEBUG) \d\d-\d\d {_CLOCK} \[[\w./]{{1,80}}:\d{{1,6}}\]",  # INFO 01-31 12:00:00 [a.py:1]
)
_PROCESSES = (
    r"\[pod/[\w./-]{1,200}\]",  # `kubectl logs --prefix`
    r"\((?:[\w.:<>-]{1,80} ){0,3}pid=\d{1,9}(?:, ip=[\w.:]{1,45})?\)",  # Ray and vLLM: (Worker pid=7, ip=10.0.0.1)
    r"\[(?:rank|default)\d{1,5}\]:",  # torchrun
    r"\[\d{1,9},\d{1,5}\]<std(?:out|err)>:",  # `mpirun --tag-output`
    r"[\w.-]{1,80} [\w.-]{1,80}\[\d{1,9}\]:",  # The journal: host program[7]:
)
_TIME = re.compile("|".join(_TIMES))
_KNOWN_PREFIX = re.compile(rf"^(?:(?:{'|'.join((*_TIMES, *_PROCESSES))})(?: |$|(?<=:))){{1,6}}", re.MULTILINE)
# Matches the label of `srun -l`, `pdsh` or `docker compose`. An ordinary line, such as "Rate: 400", may match too.
_LABEL = re.compile(r"^ {0,8}([\w.-]{1,80}(?::| {1,80}\|))(?: |$)", re.MULTILINE)
_NON_BLANK_LINE = re.compile(r"^[ \t]*\S", re.MULTILINE)
_MAX_LAYERS = 3


def read_pasted_output(path: Path) -> str:
    """Reads a file that holds a command's output, and cleans it with `clean_pasted_output`."""
    return clean_pasted_output(read_text(path))


def clean_pasted_output(text: str) -> str:
    """Removes ANSI codes, shell prompts, Markdown code fences and line prefixes. Line numbers do not change."""
    text = _FENCE_OR_PROMPT_LINE.sub("", decode_log_text(text))
    stripped = strip_line_prefixes(text)
    return text if stripped == text else _FENCE_OR_PROMPT_LINE.sub("", stripped)


def strip_prompts(text: str) -> str:
    """Removes line prefixes, shell prompts and the marks of `set -x`, and keeps the commands after them."""
    return _PROMPT_OR_TRACE.sub("", strip_line_prefixes(text))


def decode_log_text(text: str) -> str:
    """Replaces each of Docker's JSON records with its line, and removes ANSI codes."""
    return strip_ansi_codes(_DOCKER_RECORD.sub(_docker_line, text) if '{"log":"' in text else text)


def strip_ansi_codes(text: str) -> str:
    """Removes terminal escape sequences, such as those that set colours and the window title."""
    return _ANSI_CODE.sub("", text) if any(escape in text for escape in _ESCAPE_SPELLINGS) else text


def strip_line_prefixes(text: str, *, mix_processes: bool = False) -> str:
    """Removes quoting, timestamps, and the labels of Kubernetes, Docker, Slurm, Ray, MPI and torchrun.

    If the lines of several processes alternate, their labels stay, since a reader would otherwise join one host's
    heading to another's values. `mix_processes` removes them too, for a reader whose lines are each complete.
    """
    for _ in range(_MAX_LAYERS):
        stripped = _QUOTE.sub("", text) if _QUOTED_TEXT.search(text) else text
        if mix_processes or not _processes_alternate(stripped):
            stripped = _KNOWN_PREFIX.sub("", stripped)
        if _has_labels(stripped, mix_processes):
            stripped = _LABEL.sub("", stripped)
        if stripped == text:
            break
        text = stripped
    return text


def _docker_line(record: re.Match[str]) -> str:
    try:
        return " ".join(json.loads(record[1]).splitlines())
    except ValueError:
        return record[0]


@lru_cache(maxsize=1024)
def _process_of(prefix: str) -> str:
    return _TIME.sub("", prefix).strip()


def _processes_alternate(text: str) -> bool:
    processes = filter(None, (_process_of(prefix[0]) for prefix in _KNOWN_PREFIX.finditer(text)))
    in_order = [process for process, _ in groupby(processes)]
    return len(in_order) > len(set(in_order))


def _has_labels(text: str, may_differ: bool) -> bool:
    """Returns whether most lines start with a label that is not part of their content."""
    counts = Counter(_LABEL.findall(text))
    # YAML has a different key on each line. A launcher repeats its labels, and numbers them.
    are_numbered = may_differ and all(re.search(r"\d", label) for label in counts)
    if counts.total() < 2 or not (len(counts) == 1 or are_numbered):
        return False
    return 2 * counts.total() > sum(1 for _ in _NON_BLANK_LINE.finditer(text))
