"""Tells the C library to keep freed memory for reuse.

By default glibc returns each large array to the operating system, which must then clear new pages for the next one.
That is a fifth of the time of a large simulation.
"""

import ctypes
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_KEPT_BYTES, _MAX_REUSED_ARRAY_BYTES = 2**28, 2**25


def keep_freed_memory() -> None:
    """Does nothing on a system whose C library has no `mallopt`."""
    with suppress(AttributeError, OSError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _MAX_REUSED_ARRAY_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _MAX_KEPT_BYTES)
