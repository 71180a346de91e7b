"""Starts a private MPS daemon, so that ranks can share a GPU.

Without MPS, the ranks are time-sliced and each signal costs milliseconds.
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from epsim._util.errors import UnavailableError

_CONTROL_PROGRAM = "nvidia-cuda-mps-control"
_SUPERVISOR = Path(__file__).with_name("mps_supervisor.py")


@contextmanager
def private_daemon(env: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Runs a new daemon, and yields the variables that make a process its client.

    Raises `UnavailableError` if MPS is not installed or does not start.
    """
    control = shutil.which(_CONTROL_PROGRAM, path=env.get("PATH"))
    if control is None:
        raise UnavailableError(
            f"Ranks that share a GPU need {_CONTROL_PROGRAM}, which is not on PATH. It comes with the NVIDIA driver "
            "(nvidia-compute-utils on Ubuntu). Or lower ep to the number of GPUs."
        )
    # The supervisor has its own session, so that it survives a Ctrl-C for long enough to clean up. It does
    # not inherit this process's output, which it would hold open meanwhile.
    with subprocess.Popen(
        [sys.executable, "-I", _SUPERVISOR, control],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=env,
        start_new_session=True,
    ) as supervisor:
        assert supervisor.stdin is not None
        assert supervisor.stdout is not None
        assert supervisor.stderr is not None
        try:
            line = supervisor.stdout.readline()
            reply = json.loads(line) if line else {"error": supervisor.stderr.read().decode(errors="replace")}
            if "folder" not in reply:
                raise UnavailableError(
                    "The MPS daemon did not start, so ranks cannot share a GPU. Lower ep to the number of "
                    f"GPUs. The daemon printed: {reply['error'].strip() or 'nothing'}"
                )
            yield {
                "CUDA_MPS_PIPE_DIRECTORY": reply["folder"],
                "CUDA_MPS_LOG_DIRECTORY": reply["folder"],
                # Each rank limits itself by the size of its grid. MPS's own limit reserves nothing: at 50% each, two
                # ranks' grids of half the SMs were not resident together.
                "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "100",
                "NVSHMEM_IGNORE_CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "1",
            }
        finally:
            supervisor.stdin.close()
            supervisor.wait()
