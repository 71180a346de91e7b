"""The cache folder: compiled kernels, vendors' wheels, what was measured here, and the points of a stopped study."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from epsim._util.errors import UnavailableError


def cache_dir() -> Path:
    if folder := os.environ.get("EPSIM_CACHE_DIR"):
        return Path(folder).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "epsim"


@contextmanager
def writing_to_cache(folder: Path, *, lock: str = "lock") -> Iterator[None]:
    """Makes the folder, and keeps other writers out of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / lock):
            yield
    except OSError as error:
        raise UnavailableError(
            f"Cannot write the cache: {error}. Set EPSIM_CACHE_DIR to a folder that you can write."
        ) from error
