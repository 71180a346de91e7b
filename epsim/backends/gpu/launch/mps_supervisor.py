"""Runs a private MPS daemon until standard input closes, then stops it and removes its folder.

Standard input closes however the caller ends, even by SIGKILL. Run this as a script, with the MPS control program as
its argument. It prints one line of JSON, with the daemon's "folder" or the "error" that kept it from starting.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_START_TIMEOUT_S = 20.0
_QUIT_TIMEOUT_S = 15.0
_MAX_PARENT_LENGTH = 60  # The daemon's sockets live in the folder, and a socket's path holds 107 bytes.


def main(control: str) -> None:
    # A scheduler may signal the whole job. Ignore that here, and clean up once the caller has ended.
    signal.signal(signal.SIGTERM, lambda *_: None)
    parent = None if len(tempfile.gettempdir()) <= _MAX_PARENT_LENGTH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="epsim-mps-", dir=parent) as folder:
        os.environ.update(CUDA_MPS_PIPE_DIRECTORY=folder, CUDA_MPS_LOG_DIRECTORY=folder)
        log = Path(folder, "daemon.log")
        with log.open("w") as output:
            daemon = subprocess.Popen(
                [control, "-f"], stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
            )
        try:
            started = _wait_until_ready(control, daemon)
            reply = {"folder": folder} if started else {"error": log.read_text(errors="replace")[-1000:]}
            print(json.dumps(reply), flush=True)
            sys.stdin.read()
        finally:
            _stop(control, daemon)


def _wait_until_ready(control: str, daemon: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while daemon.poll() is None and time.monotonic() < deadline:
        if _send_command(control, "get_server_list"):
            return True
        time.sleep(0.02)
    return False


def _stop(control: str, daemon: subprocess.Popen[bytes]) -> None:
    if _send_command(control, "quit"):
        with contextlib.suppress(subprocess.TimeoutExpired):
            daemon.wait(_QUIT_TIMEOUT_S)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(daemon.pid, signal.SIGKILL)  # This also kills any of its servers that outlived it.
    daemon.wait()


def _send_command(control: str, command: str) -> bool:
    """Sends a command to the daemon, and returns whether it succeeded."""
    try:
        done = subprocess.run(
            [control],
            input=f"{command}\n".encode(),
            capture_output=True,
            timeout=_QUIT_TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == 0


if __name__ == "__main__":
    main(sys.argv[1])
