"""Reads the words of a shell command from its syntax tree.

Nothing is run. A variable has a value only if the script itself, or the user, gives it one as plain text. All else
that a shell would expand, such as a command's output, arithmetic or a variable of the caller, is marked as unknown.
"""

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import NamedTuple

from tree_sitter import Node

from epsim.inputs.launch.unknown_values import mark_unknown

_MAX_VALUE_CHARS, _MAX_VALUE_WORDS = 2**16, 2**11
_VARIABLE = re.compile(r"\$(\w+|[@*])|\$\{(\w+|[@*])(?:\[[@*]\])?(?:(:?[-=?])(.*))?\}", re.DOTALL)
_SET_BY_SCHEDULER = re.compile(r"SLURM_|LWS_|PET_|OMPI_|WORLD_SIZE|RANK$")
_TEXT_NODES = ("word", "number", "string_content", "heredoc_content", "$")


class ShellVariable(NamedTuple):
    words: tuple[str, ...]
    """An array's elements, a file's lines, or the one value of any other variable."""
    is_array: bool = False
    is_exported: bool = False


class ShellVariables:
    """The variables at one point of a script. Those that the user gave override the script's."""

    def __init__(self, env: Mapping[str, str], given: Mapping[str, str]) -> None:
        self.by_name = ChainMap({name: ShellVariable((value,), is_exported=True) for name, value in env.items()})
        self.defaults_taken: dict[str, str] = {}
        """The variables that the script leaves to its caller, with the default that it gives each."""
        self._given = given

    def get(self, name: str) -> ShellVariable | None:
        return ShellVariable((self._given[name],)) if name in self._given else self.by_name.get(name)

    def assign(self, name: str, words: Sequence[str], *, is_array: bool = False, exports: bool = False) -> None:
        words = _within_limit(words)
        earlier = self.by_name.get(name)
        self.by_name[name] = ShellVariable(tuple(words), is_array, exports or bool(earlier and earlier.is_exported))

    def exported(self) -> dict[str, str]:
        return {name: " ".join(each.words) for name, each in self.by_name.items() if each.is_exported and each.words}

    @contextmanager
    def branch(self, outcomes: list[dict[str, ShellVariable]]) -> Iterator[None]:
        """Keeps the assignments inside it apart, and adds them to `outcomes`."""
        self.by_name = self.by_name.new_child()
        yield
        outcomes.append(dict(self.by_name.maps[0]))
        self.by_name = self.by_name.parents

    def merge(self, outcomes: Sequence[Mapping[str, ShellVariable]], decided_by: str) -> None:
        """Keeps the leading words on which all branches agree, and marks the rest of each variable as unknown.

        `decided_by` is the unknown part of the condition, if it has one.
        """
        for name in dict.fromkeys(name for outcome in outcomes for name in outcome):
            variants = [outcome.get(name) or self.by_name.get(name) or ShellVariable(()) for outcome in outcomes]
            is_array = any(each.is_array for each in variants)
            lists = [list(each.words) if is_array else " ".join(each.words).split() for each in variants]
            words = [same[0] for same in takewhile(lambda each: len(set(each)) == 1, zip(*lists, strict=False))]
            if rest := [word for each in lists for word in each[len(words) :]]:
                words.append(mark_unknown(decided_by if _VARIABLE.fullmatch(decided_by) else f"${name}", rest))
            is_exported = any(each.is_exported for each in variants)
            self.assign(name, words if is_array else [" ".join(words)], is_array=is_array, exports=is_exported)

    def words_of(self, node: Node) -> list[str]:
        """Returns the words that one argument becomes. An unquoted variable is split at spaces."""
        inner = node.named_children if node.type == "string" else [node]
        match = _VARIABLE.fullmatch(source_of(inner[0])) if len(inner) == 1 else None
        variable = match and self.get(match[1] or match[2])
        if variable and variable.is_array:
            return list(variable.words)
        if node.type in ("simple_expansion", "expansion") or (match and "[@]" in match[0]):
            return self.text_of(node).split()
        return [self.text_of(node)]

    def text_of(self, node: Node) -> str:
        """Returns a word without its quotes, and with its variables looked up."""
        source = source_of(node)
        match node.type:
            case "word" | "number" | "variable_name" | "$":
                return re.sub(r"\\(.)", lambda escape: escape[1].strip("\n"), source, flags=re.DOTALL)
            case "raw_string" | "ansi_c_string":
                return source.removeprefix("$")[1:-1]
            case "string" | "heredoc_body":
                return self._double_quoted(node)
            case "concatenation" | "command_name":
                return _join([self.text_of(child) for child in node.children])
            case "simple_expansion" | "expansion":
                return self._look_up(node)
        return mark_unknown(source)

    def _double_quoted(self, node: Node) -> str:
        source, offset, parts = node.text or b"", 0, []
        for child in node.named_children:
            if child.type not in _TEXT_NODES:
                # The grammar may count the spaces before a variable as part of it.
                start = child.end_byte - len((child.text or b"").lstrip()) - node.start_byte
                parts += [_unescape(source[offset:start]), self.text_of(child)]
                offset = child.end_byte - node.start_byte
        text = _join([*parts, _unescape(source[offset:])])
        return text[1:-1] if node.type == "string" else text

    def _look_up(self, node: Node) -> str:
        if not (match := _VARIABLE.fullmatch(source := source_of(node))):
            return mark_unknown(source)
        name, operator = match[1] or match[2], match[3] or ""
        variable, has_default = self.get(name), operator.endswith(("-", "="))
        if variable and (any(variable.words) or not has_default):
            return " ".join(variable.words)
        if not has_default or _SET_BY_SCHEDULER.match(name):
            return mark_unknown(f"${name}")
        default = " ".join(self.text_of(child) for child in node.named_children[1:])
        self.defaults_taken[name] = default
        if operator.endswith("="):
            self.assign(name, [default])
        return default


def source_of(node: Node) -> str:
    return (node.text or b"").decode(errors="replace").strip(" " if node.type != "word" else "")


def _unescape(quoted: bytes) -> str:
    return re.sub(r'\\([$`"\\\n])', lambda escape: escape[1].strip("\n"), quoted.decode(errors="replace"))


def _join(parts: Sequence[str]) -> str:
    return "".join(_within_limit(parts))


def _within_limit(words: Sequence[str]) -> Sequence[str]:
    """The limit stops a script that doubles a value again and again."""
    is_too_long = sum(map(len, words)) > _MAX_VALUE_CHARS or len(words) > _MAX_VALUE_WORDS
    return [mark_unknown("a value that is too long to read")] if is_too_long else words
