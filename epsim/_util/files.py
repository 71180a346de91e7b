"""Reads log files, which may be too large for memory, one block of lines at a time."""

import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

from epsim._util import pasted_output, text_files, toml_and_json, user_paths, write_output
from epsim._util.errors import InputError

MAX_LOG_BYTES = 16 * 2**30
_BLOCK_CHARS = 2**20
_COMPRESSED_MAGIC_BYTES = (b"\x1f\x8b", b"PK\3\4", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # gzip, zip, xz and zstd


def read_blocks(path: Path) -> Iterator[tuple[int, str]]:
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


# Temporary re-exports. Import each name from the module that defines it, and delete these lines.
MAX_FILE_BYTES = text_files.MAX_FILE_BYTES
read_text = text_files.read_text
rereadable = text_files.copy_pipes_to_files
read_pasted = pasted_output.read_pasted_output
unwrapped = pasted_output.clean_pasted_output
plain = pasted_output.strip_ansi_codes
read_table = toml_and_json.read_table
parse_table = toml_and_json.parse_table
unique_keys = toml_and_json.reject_duplicate_keys
write_table = toml_and_json.write_table
write_stdout = write_output.write_stdout
check_writable = write_output.check_writable
write_text = write_output.write_text
exists = user_paths.path_exists
expanded = user_paths.expand_user
