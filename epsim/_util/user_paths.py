"""Path operations that do not raise an exception for anything that a user may type as a file name."""

import os
from pathlib import Path

STANDARD_STREAM = Path("-")
"""The file name that stands for standard input or standard output."""


def path_exists(path: Path) -> bool:
    """Returns whether the path exists after `~` is expanded. An invalid name, such as an overlong one, does not."""
    try:
        return path == STANDARD_STREAM or expand_user(path).exists()
    except OSError:
        return False


def expand_user(path: Path) -> Path:
    """Expands a leading `~`. Unlike `Path.expanduser`, it leaves `~name` unchanged if there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
