"""Lets ranks share a GPU. Without MPS they take turns in time slices, and each signal costs milliseconds."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from epsim._util.errors import UnavailableError

_CONTROL = "nvidia-cuda-mps-control"
_KEEPER = Path(__file__).with_name("mps_supervisor.py")


@contextmanager
def private_daemon(env: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Yields the variables that make a process a client of a new daemon."""
    control = shutil.which(_CONTROL, path=env.get("PATH"))
    if control is None:
        raise UnavailableError(
            f"Ranks that share a GPU need {_CONTROL}, which is not on PATH. It comes with the NVIDIA driver "
            "(nvidia-compute-utils on Ubuntu). Or lower ep to the number of GPUs."
        )
    # In a session of its own, the keeper outlives a Ctrl-C for long enough to clean up.
    with subprocess.Popen(
        [sys.executable, "-I", _KEEPER, control],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=env,
        start_new_session=True,
    ) as keeper:
        assert keeper.stdin is not None
        assert keeper.stdout is not None
        try:
            answer = json.loads(keeper.stdout.readline() or "{}")
            if "folder" not in answer:
                raise UnavailableError(
                    "The MPS daemon did not start, so ranks cannot share a GPU. Lower ep to the number of "
                    f"GPUs. The daemon said: {answer.get('error', '').strip() or 'nothing'}"
                )
            yield {
                "CUDA_MPS_PIPE_DIRECTORY": answer["folder"],
                "CUDA_MPS_LOG_DIRECTORY": answer["folder"],
                # Each rank keeps to its share by the size of its grid. MPS's own limit reserves nothing:
                # at 50% each, two ranks' grids of half the SMs were not resident together.
                "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "100",
                "NVSHMEM_IGNORE_CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "1",
            }
        finally:
            keeper.stdin.close()
            keeper.wait()
