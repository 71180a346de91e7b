"""Removes what a terminal, a chat message or a launcher adds to a command's output."""

import re
from pathlib import Path

from epsim._util.text_files import read_text

# Copying from a terminal may turn the escape character into any of the others.
_ESCAPE_SPELLINGS = ("\x1b", "^[", "\ufffd", "\u241b")
_ANSI_CODE = re.compile(r"(?:\x1b|\^\[|\ufffd|\u241b)\[[0-9;?]{0,40}[A-Za-z]|\x1b[\](][^\x07\n]{0,200}\x07|\x1b\(B")
_FENCE = r"(?:`{3,}|~{3,}) ?[\w-]{0,20}[ \t]*"
_PROMPT = r"(?:(?:\([\w.-]{1,80}\) )?(?:\[?[\w.-]{1,80}@[\w.-]{1,80}[: ][^\n$#%]{0,200}[$#%]|\$|PS [A-Z]:[^\n>]*>))"
_FENCE_OR_PROMPT_LINE = re.compile(rf"^[ \t]*(?:{_FENCE}|{_PROMPT}(?: .*)?)$|^```|```$", re.MULTILINE)
_LINE_PREFIX = re.compile(r"^(?:\d{4}-\d\d-\d\d[T ][\d:.,+-]+Z?|( *[\w.-]{1,80}:))(?: |$)", re.MULTILINE)
"""Matches a timestamp, or the label that `srun -l` and `pdsh` put before each line."""


def read_pasted_output(path: Path) -> str:
    """Reads a file that holds a command's output, and cleans it with `clean_pasted_output`."""
    return clean_pasted_output(read_text(path))


def clean_pasted_output(text: str) -> str:
    """Removes ANSI codes, shell prompts, Markdown code fences and line prefixes. Line numbers do not change.

    Prefixes are removed only if there are several lines, and all have a timestamp or all have the same label.
    """
    text = _FENCE_OR_PROMPT_LINE.sub("", strip_ansi_codes(text))
    labels = set()
    for line in re.finditer(r"^.*\S.*", text, re.MULTILINE):
        if not (prefix := _LINE_PREFIX.match(line[0])):
            return text
        labels.add(prefix[1])
    return _LINE_PREFIX.sub("", text) if len(labels) == 1 and "\n" in text.strip() else text


def strip_ansi_codes(text: str) -> str:
    """Removes terminal escape sequences, such as those that set colours and the window title."""
    return _ANSI_CODE.sub("", text) if any(escape in text for escape in _ESCAPE_SPELLINGS) else text
