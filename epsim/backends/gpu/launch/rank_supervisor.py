"""Kills the ranks that outlive their caller, such as one that is stuck in a call that holds Python's global lock.

Run this as a script. It reads one process group's id per line until standard input closes, which happens however the
caller ends, even by SIGKILL. Its argument is the number of seconds that the groups then have to exit by themselves.
"""

import os
import signal
import sys
import time

_POLL_S = 0.05


def main(timeout_s: float) -> None:
    groups = [int(line) for line in sys.stdin]
    deadline = time.monotonic() + timeout_s
    # A group that has ended is forgotten at once, because its id may be used again.
    while groups and time.monotonic() < deadline:
        time.sleep(_POLL_S)
        groups = [group for group in groups if _send_signal(group, 0)]
    for group in groups:
        _send_signal(group, signal.SIGKILL)


def _send_signal(group: int, number: int) -> bool:
    """Returns whether the group exists. Signal 0 only checks that."""
    try:
        os.killpg(group, number)
    except ProcessLookupError:
        return False
    return True


if __name__ == "__main__":
    main(float(sys.argv[1]))
