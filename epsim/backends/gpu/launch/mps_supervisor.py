"""Runs a private MPS daemon until standard input closes, then removes every trace of it.

The input closes however the caller ends, even by SIGKILL. Run as a script, with the control program as its
argument. It prints one line: the daemon's folder, or why there is none.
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
    # A scheduler may signal the whole job. The caller then ends, and that is the cue to clean up.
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
            answer = {"folder": folder} if started else {"error": log.read_text(errors="replace")[-1000:]}
            print(json.dumps(answer), flush=True)
            sys.stdin.read()
        finally:
            _stop(control, daemon)


def _wait_until_ready(control: str, daemon: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while daemon.poll() is None and time.monotonic() < deadline:
        if _tell(control, "get_server_list"):
            return True
        time.sleep(0.02)
    return False


def _stop(control: str, daemon: subprocess.Popen[bytes]) -> None:
    if _tell(control, "quit"):
        with contextlib.suppress(subprocess.TimeoutExpired):
            daemon.wait(_QUIT_TIMEOUT_S)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(daemon.pid, signal.SIGKILL)  # Its servers too, if they outlived it.
    daemon.wait()


def _tell(control: str, command: str) -> bool:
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
