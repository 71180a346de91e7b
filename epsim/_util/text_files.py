"""Reads users' text files, whatever encoding and line endings they were saved with."""

import codecs
import re
from pathlib import Path

from epsim._util.errors import InputError
from epsim._util.input_files import open_input

MAX_FILE_BYTES = 64 * 2**20


def read_text(path: Path) -> str:
    """Returns the text of a UTF-8, UTF-16 or Windows-1252 file, with Unix line endings and ordinary spaces.

    The file may be compressed, and `-` is standard input.
    Raises `InputError` if the file is unreadable, too large, binary or empty.
    """
    with open_input(path) as file:
        raw = file.read(MAX_FILE_BYTES + 1)
    if len(raw) > MAX_FILE_BYTES:
        raise InputError(f"{path}: the file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    text = _decode(raw)
    if text is None or re.search(r"[\x01-\x06]", text) or text.count("\0") > 2 + len(text) / 50:
        raise InputError(f"{path}: this is a binary file; expected text")
    if not text.strip():
        raise InputError(f"{path}: the file is empty")
    return remove_invisible_characters(re.sub(r"\r\n?", "\n", text))


def remove_invisible_characters(text: str) -> str:
    """Removes NULs and byte order marks, and replaces no-break spaces with ordinary ones."""
    return text.replace("\0", "").replace("\ufeff", "").replace("\xa0", " ")


def guess_encodings(first_bytes: bytes) -> list[str]:
    """Returns the encodings to try for a file that starts with these bytes, with the most likely one first."""
    if first_bytes.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ["utf-16"]
    if b"\0" in first_bytes[:2]:
        return ["utf-16-be" if first_bytes[0] == 0 else "utf-16-le"]
    return ["utf-8", "cp1252"]


def _decode(raw: bytes) -> str | None:
    for encoding in guess_encodings(raw):
        # A truncated UTF-16 file may end in half a character. Drop it, so that the parser can say where the file ends.
        length = len(raw) - len(raw) % 2 if encoding.startswith("utf-16") else len(raw)
        try:
            return raw[:length].decode(encoding)
        except UnicodeDecodeError:
            continue
    return None
