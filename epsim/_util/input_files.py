"""Opens a user's input, which may be a file, a compressed file, a pipe or standard input."""

import bz2
import gzip
import lzma
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from io import BufferedReader
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, ClassVar, cast

from epsim._util.errors import InputError
from epsim._util.units_and_rounding import GIB, MIB
from epsim._util.user_paths import STANDARD_STREAM, expand_user

MAX_STREAM_BYTES = GIB
"""The limit on a pipe and on the content of a compressed file, whose sizes are known only after reading them."""

_OPENERS_BY_MAGIC_BYTES: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh91AY": bz2.open, b"\xfd7zXZ": lzma.open}
_OTHER_ARCHIVES_MAGIC_BYTES = (b"PK\3\4", b"\x28\xb5\x2f\xfd")  # zip and zstd


class _PipeCopies:
    """The temporary files that hold what the running command's pipes delivered."""

    folder: Path | None = None
    by_pipe: ClassVar[dict[Path, Path]] = {}


@contextmanager
def keep_piped_input() -> Iterator[None]:
    """Lets the code inside read standard input, or any other pipe, more than once."""
    with TemporaryDirectory() as folder:
        _PipeCopies.folder = Path(folder)
        try:
            yield
        finally:
            _PipeCopies.folder = None
            _PipeCopies.by_pipe.clear()


@contextmanager
def open_input(path: Path) -> Iterator[BufferedReader]:
    """Opens the file, or standard input for `-`, and unpacks gzip, bzip2 and xz.

    Raises `InputError` if it cannot be opened, or if reading it fails inside the block.
    """
    try:
        with ExitStack() as stack:
            file = stack.enter_context(stored_path(path).open("rb"))
            first_bytes = file.peek(8)
            if first_bytes.startswith(_OTHER_ARCHIVES_MAGIC_BYTES):
                raise InputError(f"{path}: this is a zip or zstd file; unpack it first")
            opener = next((each for key, each in _OPENERS_BY_MAGIC_BYTES.items() if first_bytes.startswith(key)), None)
            yield stack.enter_context(BufferedReader(opener(file))) if opener else file
    except EOFError:
        raise InputError(f"{path}: the compressed file is cut short") from None
    except (OSError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def content_bytes(path: Path) -> int:
    """Returns the size of the input once it is unpacked. Raises `InputError` if it is unreadable or unpacks too far."""
    if _PipeCopies.folder is None and (path == STANDARD_STREAM or expand_user(path).is_fifo()):
        return 0  # Measuring a pipe that has no copy would use it up.
    with open_input(path) as file:
        if isinstance(file.raw, gzip.GzipFile | bz2.BZ2File | lzma.LZMAFile):
            return sum(map(len, _read_chunks(file, path)))
        return os.fstat(file.fileno()).st_size


def stored_path(path: Path) -> Path:
    """Returns where the input's bytes can be read, which for a pipe is its copy. Raises `OSError` or `InputError`."""
    is_stdin, source = path == STANDARD_STREAM, expand_user(path)
    if _PipeCopies.folder is None or not (is_stdin or source.is_fifo()):
        return Path("/dev/stdin") if is_stdin else source
    if path not in _PipeCopies.by_pipe:
        if is_stdin and sys.stdin is None:
            raise InputError("-: standard input is closed")
        copy = _PipeCopies.folder / str(len(_PipeCopies.by_pipe))
        with nullcontext(sys.stdin.buffer) if is_stdin else source.open("rb") as pipe, copy.open("wb") as file:
            file.writelines(_read_chunks(cast(IO[bytes], pipe), path))
        _PipeCopies.by_pipe[path] = copy
    return _PipeCopies.by_pipe[path]


def _read_chunks(stream: IO[bytes], path: Path) -> Iterator[bytes]:
    num_bytes = 0
    while chunk := stream.read(MIB):
        if (num_bytes := num_bytes + len(chunk)) > MAX_STREAM_BYTES:
            raise InputError(
                f"{path}: a pipe or a compressed file may hold at most {MAX_STREAM_BYTES // MIB:,} MiB; "
                "save a larger log as a plain file"
            )
        yield chunk
