"""Reading users' files as they are really saved, and writing files whole or not at all."""

import codecs
import io
import json
import os
import re
import sys
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tomli_w

from epsim._util.errors import InputError

MAX_FILE_BYTES = 64 * 2**20
MAX_LOG_BYTES = 16 * 2**30
_BLOCK_CHARS = 2**20

_PACKED = (b"\x1f\x8b", b"PK\3\4", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_COLOUR = re.compile(r"(?:\x1b|\^\[|\ufffd|\u241b)\[[0-9;?]{0,40}[A-Za-z]|\x1b[\](][^\x07\n]{0,200}\x07|\x1b\(B")
_FENCE = r"(?:`{3,}|~{3,}) ?[\w-]{0,20}[ \t]*"
_PROMPT = r"(?:(?:\([\w.-]{1,80}\) )?(?:\[?[\w.-]{1,80}@[\w.-]{1,80}[: ][^\n$#%]{0,200}[$#%]|\$|PS [A-Z]:[^\n>]*>))"
_WRAPPING = re.compile(rf"^[ \t]*(?:{_FENCE}|{_PROMPT}(?: .*)?)$|^```|```$", re.MULTILINE)
_LINE_PREFIX = re.compile(r"^(?:\d{4}-\d\d-\d\d[T ][\d:.,+-]+Z?|( *[\w.-]{1,80}:))(?: |$)", re.MULTILINE)
"""A timestamp, or the label that `srun -l` and `pdsh` put before each line."""


def read_text(path: Path) -> str:
    """The text of a UTF-8, UTF-16 or Windows-1252 file, with plain newlines and spaces."""
    try:
        with expanded(path).open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if len(raw) > MAX_FILE_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    text = _decode(raw)
    if text is None or re.search(r"[\x01-\x06]", text) or text.count("\0") > 2 + len(text) / 50:
        raise InputError(f"{path}: this is a binary file; expected text")
    if not text.strip():
        raise InputError(f"{path}: the file is empty")
    return _tidy(re.sub(r"\r\n?", "\n", text))


def _tidy(text: str) -> str:
    return text.replace("\0", "").replace("\ufeff", "").replace("\xa0", " ")


def read_pasted(path: Path) -> str:
    """A command's output, without colour codes, prompts, fences or a launcher's prefixes. Lines keep their numbers."""
    return unwrapped(read_text(path))


def unwrapped(text: str) -> str:
    text = _WRAPPING.sub("", plain(text))
    labels = set()
    for line in re.finditer(r"^.*\S.*", text, re.MULTILINE):
        if not (prefix := _LINE_PREFIX.match(line[0])):
            return text
        labels.add(prefix[1])
    return _LINE_PREFIX.sub("", text) if len(labels) == 1 and "\n" in text.strip() else text


def plain(text: str) -> str:
    return _COLOUR.sub("", text) if any(mark in text for mark in ("\x1b", "^[", "\ufffd", "\u241b")) else text


def read_blocks(path: Path) -> Iterator[tuple[int, str]]:
    """A log, a block of lines at a time, each with its first line's number. A stray byte spoils only itself."""
    try:
        with expanded(path).open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_LOG_BYTES:
                raise InputError(f"{path}: larger than the limit of {MAX_LOG_BYTES >> 30} GiB")
            head = file.peek(4096)[:4096]
            if head.startswith(_PACKED):
                raise InputError(f"{path}: this is a compressed file; unpack it first")
            text = io.TextIOWrapper(file, _encodings(head)[0], errors="replace")
            number, has_text = 1, False
            while block := text.read(_BLOCK_CHARS) + text.readline(_BLOCK_CHARS):
                if not has_text and len(re.findall("[\1-\6\ufffd]", block[:4096])) > len(block[:4096]) / 10:
                    raise InputError(f"{path}: this is a binary file; expected text")
                has_text = has_text or bool(block.strip("\0\ufeff \t\n"))
                yield number, _tidy(plain(block))
                number += block.count("\n")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if not has_text:
        raise InputError(f"{path}: the file is empty")


def _encodings(head: bytes) -> list[str]:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ["utf-16"]
    if b"\0" in head[:2]:
        return ["utf-16-be" if head[0] == 0 else "utf-16-le"]
    return ["utf-8", "cp1252"]


def _decode(raw: bytes) -> str | None:
    for encoding in _encodings(raw):
        try:
            # Half a character at the end is a cut, which the file's reader can place.
            return raw[: len(raw) - len(raw) % 2 * encoding.startswith("utf-16")].decode(encoding)
        except UnicodeDecodeError:
            continue
    return None


def write_stdout(text: str) -> None:
    """A reader that has left, as `head` does, changes no exit status."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def read_table(path: Path) -> dict[str, Any]:
    """The keys of a TOML or JSON file. The content tells which, whatever the file is called."""
    return parse_table(read_text(path), path)


def parse_table(text: str, path: Path) -> dict[str, Any]:
    is_json = text.lstrip().startswith(("{", "//"))
    try:
        table: dict[str, Any] = json.loads(text, object_pairs_hook=unique_keys) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # Only now, since a string of a valid file may hold a fence or a prompt.
        if (bare := unwrapped(text)) != text:
            return parse_table(bare, path)
        reason = "it starts with a comment" if text.lstrip().startswith("//") else error
        raise InputError(f"{path}: not valid {'JSON' if is_json else 'TOML'}: {reason}") from None
    return table


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} is given twice")
        table[key] = value
    return table


@contextmanager
def rereadable(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """The same files, with a copy in place of each pipe."""
    with TemporaryDirectory() as folder:
        copies = [Path(folder, str(number), path.name) for number, path in enumerate(paths)]
        is_pipe = [exists(path) and path.is_fifo() for path in paths]
        for path, copy in compress(zip(paths, copies, strict=True), is_pipe):
            copy.parent.mkdir()
            write_text(copy, read_text(path))
        yield [copy if piped else path for path, copy, piped in zip(paths, copies, is_pipe, strict=True)]


def check_writable(path: Path) -> None:
    """For a command to refuse before its work, and not after it."""
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"{path}: cannot be written: it is a folder, or its folder is missing or read-only")


def write_text(path: Path, text: str) -> None:
    """Replaces `path` in one step, so that a failure leaves what was there."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None
    finally:
        if partial.exists():
            partial.unlink()


def write_table(path: Path, table: dict[str, Any]) -> None:
    write_text(path, json.dumps(table, indent=2) + "\n" if path.suffix == ".json" else tomli_w.dumps(table))


def exists(path: Path) -> bool:
    """Like `Path.exists`, and false for a name that no file could have."""
    try:
        return expanded(path).exists()
    except OSError:
        return False


def expanded(path: Path) -> Path:
    """Unlike `Path.expanduser`, it leaves an unknown user's `~name` as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
