"""Reads the table of upstream sources, and lists the distinct messages of one."""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from .message import SAMPLE_NUMBER, SAMPLE_TEXT, UpstreamMessage, traceback_frame
from .native_messages import find_native_messages
from .python_messages import find_python_messages

_NATIVE_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".rs")
_SITE_PACKAGES = "/usr/lib/python3/site-packages"
_ONLY_RELAYS = re.compile(rf"(?!Assertion)(\w+Error: )?({SAMPLE_NUMBER}|{SAMPLE_TEXT})")
"""Such a message has no text of its own. It passes on one that is counted where it is made."""


@dataclass(frozen=True)
class UpstreamSource:
    """One row of `sources.toml`, which describes the fields."""

    name: str
    version: str
    folder: str
    include: list[str]
    exclude: dict[str, str] = field(default_factory=dict)
    only_matching: dict[str, str] = field(default_factory=dict)
    calls: list[str] = field(default_factory=list)
    build_path: str = ""
    installed_as: dict[str, str] = field(default_factory=dict)
    python_caller: str = ""

    def distinct_messages(self, checkouts: Path) -> list[UpstreamMessage]:
        """Returns the first of each set of messages that differ only in their location."""
        by_summary: dict[str, UpstreamMessage] = {}
        for message in self._messages(checkouts / self.folder):
            if not _ONLY_RELAYS.fullmatch(message.summary):
                by_summary.setdefault(message.summary, message)
        return list(by_summary.values())

    def _messages(self, checkout: Path) -> Iterator[UpstreamMessage]:
        call_tables = _read_table("calls.toml")
        templates = {name: text for table in self.calls for name, text in call_tables[table].items()}
        traceback = traceback_frame(f"{_SITE_PACKAGES}/{self.python_caller}", 1, "call", "self.runtime.call()")
        for path in self._paths(checkout):
            code = (checkout / path).read_text(encoding="utf-8", errors="replace")
            if path.endswith(".py"):
                messages = find_python_messages(code, path, self._installed_path(path))
            else:
                messages = find_native_messages(code, path, f"{self.build_path}/{path}", templates, traceback)
            wanted = next((pattern for glob, pattern in self.only_matching.items() if fnmatch(path, glob)), "")
            yield from (message for message in messages if re.search(wanted, message.summary))

    def _paths(self, checkout: Path) -> list[str]:
        paths: set[str] = set()
        for glob in (*self.include, *self.only_matching):
            found = [each for each in checkout.glob(glob) if each.suffix in (".py", *_NATIVE_SUFFIXES)]
            if not found:
                raise FileNotFoundError(f"{checkout} has no source file that matches {glob}, which {self.name} needs.")
            paths.update(each.relative_to(checkout).as_posix() for each in found)
        return sorted(path for path in paths if not any(fnmatch(path, glob) for glob in self.exclude))

    def _installed_path(self, path: str) -> str:
        for prefix, installed in self.installed_as.items():
            if path.startswith(prefix):
                return f"{_SITE_PACKAGES}/{installed}{path.removeprefix(prefix)}"
        return f"{_SITE_PACKAGES}/{path}"


def read_sources() -> list[UpstreamSource]:
    return [UpstreamSource(**row) for row in _read_table("sources.toml")["source"]]


def _read_table(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))
