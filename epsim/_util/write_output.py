"""Writes files atomically, and writes to a standard output that may have been closed."""

import os
import sys
from pathlib import Path

from epsim._util.errors import InputError


def write_stdout(text: str) -> None:
    """Prints `text`. If the reader has closed the pipe, as `head` does, the exit status is not affected."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def check_writable(path: Path) -> None:
    """Raises `InputError` if `path` cannot be written, so that a command can fail before it does its work."""
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"{path}: cannot be written: it is a folder, or its folder is missing or read-only")


def write_text(path: Path, text: str) -> None:
    """Replaces the file atomically. On failure it raises `InputError` and leaves the old file as it was."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None
    finally:
        if partial.exists():
            partial.unlink()
