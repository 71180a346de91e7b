"""Finds the calls that print or throw an error in a C, C++, CUDA or Rust file. `calls.toml` says which they are."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from .message import UpstreamMessage, one_line
from .native_syntax import blank_comments, blank_strings, braces_text, joined_text, printf_text, split_expression

_FIELD = re.compile(r"\{([a-z_]+?)(\d?)\}")
_LOCATION_FIELDS = ("file", "file_name", "line", "traceback")
_PLAIN_PRINTS = ("printf", "fprintf", "std::cerr", "std::cout")
_FAILURE_WORDS = re.compile(
    r"(?i)fail|error|time(d )?out|invalid|cannot|unable|unsupported|\bnot\b|warn|fatal|mismatch|exceed|\bmust\b"
)
_STOPS = re.compile(
    r"(\s*fflush\(\w+\);)?[^{};]{0,200}?"
    r"(trap\b|\babort\b|\b_?exit\s*\(|\bthrow\b|assert\s*\(\s*(false|0)|return\s+(-1|nccl(?!Success)|\w*ERROR))"
)
_MAX_LOOK_BACK_CHARS = 1500


@dataclass(frozen=True)
class _Call:
    arguments: list[str]
    stream: str
    """What follows the call up to its semicolon, such as `<< "text" << value`."""
    code_before: str

    def field_text(self, kind: str, index: int) -> str:
        """Returns the text for a field of a template, which `calls.toml` describes."""
        if kind == "stream":
            return joined_text(self.stream, "<<") if self.stream.startswith("<<") else ""
        arguments = self.arguments[index:]
        if not arguments:
            return ""
        if kind == "code":
            return one_line(arguments[0])
        if kind == "text":
            return self._variable_text(arguments[0]) or joined_text(arguments[0])
        if kind == "texts":
            return "".join(map(joined_text, arguments))
        return {"printf": printf_text, "braces": braces_text}[kind](arguments)

    def _variable_text(self, expression: str) -> str:
        """Returns the text of a string or a string stream that was filled just before the call."""
        if not (name := re.fullmatch(r"(\w+)(?:\.(?:c_)?str\(\))*", expression)):
            return ""
        text = ""
        for use in re.finditer(rf"\b{name[1]}\s*(<<|\+=|=(?!=)|;)", self.code_before):
            part = joined_text(self.code_before[use.end() :].lstrip(), "<<" if use[1] == "<<" else "+")
            text = {";": "", "=": part}.get(use[1], text + part)
        return text


def find_native_messages(
    code: str, path: str, printed_path: str, templates: Mapping[str, str], traceback: str = ""
) -> Iterator[UpstreamMessage]:
    """Yields the message of each call whose name matches a key of `templates`."""
    code = blank_comments(code.partition("#[cfg(test)]")[0])
    names = "|".join(f"(?:{name})" for name in templates)
    # The definition of a listed macro is no message: each of its uses is.
    code = re.sub(rf"#\s*define\s+(?:{names})\((?:.*\\\n)*.*", lambda found: "\n" * found[0].count("\n"), code)
    if not path.endswith(".rs"):
        code = code.replace("\\\n", " \n")
    code_only = blank_strings(code)
    for found in re.finditer(rf"(?<!\w)(?P<name>{names})\s*(?:(?P<bracket>\()|(?=<<))", code_only):
        arguments, end = split_expression(code, ",", found.end()) if found["bracket"] else ([], found.end() - 1)
        (stream,), statement_end = split_expression(code, "", end + 1)
        if stream.startswith("{") and not path.endswith(".rs"):
            continue  # This defines a function of that name.
        arguments = [f'"{printed_path}"' if argument == "__FILE__" else argument for argument in arguments]
        call = _Call(arguments, stream, code[max(0, found.start() - _MAX_LOOK_BACK_CHARS) : found.start()])
        template = next(
            text
            for name, text in templates.items()
            if re.match(rf"(?:{name})\s*[(<]", code_only[found.start() : end + 3])
        )
        summary = one_line(_fill(template, call, dict.fromkeys(_LOCATION_FIELDS, "")))
        if found["name"] in _PLAIN_PRINTS and not _reports_failure(summary, code, statement_end):
            continue
        line = code.count("\n", 0, found.start()) + 1
        location = (printed_path, PurePosixPath(path).name, str(line), traceback)
        printed = _fill(template, call, dict(zip(_LOCATION_FIELDS, location, strict=True)))
        yield UpstreamMessage(path, line, summary, printed.strip())


def _fill(template: str, call: _Call, location: Mapping[str, str]) -> str:
    return _FIELD.sub(
        lambda field: location[field[1]] if field[1] in location else call.field_text(field[1], int(field[2] or 0)),
        template,
    )


def _reports_failure(text: str, code: str, statement_end: int) -> bool:
    """Whether a plain print says that something failed, or the statement after it stops the program or the call."""
    return bool(text and (_FAILURE_WORDS.search(text) or _STOPS.match(code, statement_end + 1)))
