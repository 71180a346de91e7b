"""Writes files atomically, and writes to a standard output that may be closed, full or unable to encode the text."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from epsim._util.errors import InputError
from epsim._util.user_paths import STANDARD_STREAM, expand_user


class _StandardOutput:
    """What the running command writes to standard output, if that is not its usual text."""

    holds_json = holds_file = False


@contextmanager
def own_stdout() -> Iterator[None]:
    """Ends, with the block, any reservation that the code inside makes with `reserve_stdout`."""
    try:
        yield
    finally:
        _StandardOutput.holds_json = _StandardOutput.holds_file = False


def reserve_stdout(*, for_json: bool) -> None:
    """Keeps standard output for JSON, or for the file `-`. The usual text then goes to standard error."""
    if _StandardOutput.holds_json:
        raise InputError("--json and the file `-` both need standard output. Write the file elsewhere.")
    _StandardOutput.holds_json, _StandardOutput.holds_file = for_json, not for_json


def write_stdout(text: str) -> None:
    """Prints `text`, and escapes the characters that the stream cannot encode. Raises `InputError` if it is full."""
    stream = sys.stderr if _StandardOutput.holds_file else sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with _report_write_errors(stream):
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


@contextmanager
def _report_write_errors(stream: TextIO) -> Iterator[None]:
    """If the reader has closed the pipe, as `head` does, the exit status is not affected."""
    try:
        yield
    except OSError as error:
        # Python would fail again when it flushes the stream at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not isinstance(error, BrokenPipeError):
            raise InputError(f"standard output cannot be written: {error.strerror}") from None


def check_writable(path: Path) -> None:
    """Raises `InputError` if `path` cannot be written, so that a command can fail before it does its work."""
    target = expand_user(path)
    if (
        path != STANDARD_STREAM
        and not _is_stream(target)
        and (target.is_dir() or not os.access(target.parent, os.W_OK))
    ):
        raise InputError(f"{path}: cannot be written: it is a folder, or its folder is missing or read-only")


def write_text(path: Path, text: str) -> None:
    """Replaces the file atomically, or writes to standard output if it is `-`.

    On failure it raises `InputError` and leaves the old file as it was.
    """
    if path == STANDARD_STREAM:
        with _report_write_errors(sys.stdout):
            sys.stdout.buffer.write(text.encode())
            sys.stdout.buffer.flush()
        return
    target = expand_user(path)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        if _is_stream(target):
            target.write_text(text, encoding="utf-8")
        else:
            partial.write_text(text, encoding="utf-8")
            partial.replace(target)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None
    finally:
        if partial.exists():
            partial.unlink()


def _is_stream(path: Path) -> bool:
    """Returns whether it is a device or a pipe, such as /dev/null, which must not be replaced with a file."""
    return path.is_char_device() or path.is_fifo() or path in (Path("/dev/stdout"), Path("/dev/stderr"))
