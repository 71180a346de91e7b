"""Locates and locks the cache folder.

It holds compiled kernels, vendors' wheels, this machine's measurements, and the results of interrupted studies.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from epsim._util.errors import UnavailableError


def cache_dir() -> Path:
    """Returns `$EPSIM_CACHE_DIR` if it is set, and otherwise `epsim` in the user's cache folder."""
    if folder := os.environ.get("EPSIM_CACHE_DIR"):
        return Path(folder).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "epsim"


@contextmanager
def lock_cache_folder(folder: Path, *, lock: str = "lock") -> Iterator[None]:
    """Creates `folder` and holds the lock file named `lock` in it, so that one process writes at a time.

    Raises `UnavailableError` in place of any `OSError`, including one from the body of the `with` statement.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / lock):
            yield
    except OSError as error:
        raise UnavailableError(f"Cannot write the cache: {error}. Set EPSIM_CACHE_DIR to a writable folder.") from error
