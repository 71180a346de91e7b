"""Reads log files, which may be too large for memory, one block of lines at a time."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

from epsim._util import pasted_output, text_files
from epsim._util.errors import InputError
from epsim._util.input_files import content_bytes, open_input

MAX_LOG_BYTES = 16 * 2**30
_BLOCK_CHARS = 2**20


def read_log_blocks(path: Path) -> Iterator[tuple[int, str]]:
    """Yields the number of each block's first line, and the block's text without ANSI codes.

    A byte that cannot be decoded becomes U+FFFD, and does not affect the rest of the log. Raises `InputError` if the
    file is unreadable, too large, binary or empty.
    """
    if content_bytes(path) > MAX_LOG_BYTES:
        raise InputError(f"{path}: the file is larger than the limit of {MAX_LOG_BYTES >> 30} GiB")
    with open_input(path) as file:
        text = io.TextIOWrapper(file, text_files.guess_encodings(file.peek(2))[0], errors="replace")
        line_number, has_text = 1, False
        while block := text.read(_BLOCK_CHARS) + text.readline(_BLOCK_CHARS):
            if not has_text and len(re.findall("[\1-\6\ufffd]", block[:4096])) > len(block[:4096]) / 10:
                raise InputError(f"{path}: this is a binary file; expected text")
            has_text = has_text or bool(block.strip("\0\ufeff \t\n"))
            yield line_number, text_files.remove_invisible_characters(pasted_output.decode_log_text(block))
            line_number += block.count("\n")
    if not has_text:
        raise InputError(f"{path}: the file is empty")
