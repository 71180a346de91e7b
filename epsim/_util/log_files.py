"""Reads log files, which may be too large for memory, one block of lines at a time."""

import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

from epsim._util import pasted_output, text_files, user_paths
from epsim._util.errors import InputError

MAX_LOG_BYTES = 16 * 2**30
_BLOCK_CHARS = 2**20
_COMPRESSED_MAGIC_BYTES = (b"\x1f\x8b", b"PK\3\4", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # gzip, zip, xz and zstd


def read_log_blocks(path: Path) -> Iterator[tuple[int, str]]:
    """Yields the number of each block's first line, and the block's text without ANSI codes.

    A byte that cannot be decoded becomes U+FFFD, and does not affect the rest of the log. Raises `InputError` if the
    file is unreadable, too large, compressed, binary or empty.
    """
    try:
        with user_paths.expand_user(path).open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_LOG_BYTES:
                raise InputError(f"{path}: the file is larger than the limit of {MAX_LOG_BYTES >> 30} GiB")
            first_bytes = file.peek(4096)[:4096]
            if first_bytes.startswith(_COMPRESSED_MAGIC_BYTES):
                raise InputError(f"{path}: this is a compressed file; unpack it first")
            text = io.TextIOWrapper(file, text_files.guess_encodings(first_bytes)[0], errors="replace")
            line_number, has_text = 1, False
            while block := text.read(_BLOCK_CHARS) + text.readline(_BLOCK_CHARS):
                if not has_text and len(re.findall("[\1-\6\ufffd]", block[:4096])) > len(block[:4096]) / 10:
                    raise InputError(f"{path}: this is a binary file; expected text")
                has_text = has_text or bool(block.strip("\0\ufeff \t\n"))
                yield line_number, text_files.remove_invisible_characters(pasted_output.strip_ansi_codes(block))
                line_number += block.count("\n")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if not has_text:
        raise InputError(f"{path}: the file is empty")
