"""Tests the description of a machine. test_driver_queries.py tests how it is detected."""

import subprocess
import sys
from dataclasses import replace

import pytest


def test_importing_needs_no_extra():
    code = "import sys; sys.modules.update(torch=None, pynvml=None, cuda=None); import epsim.backends.gpu"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("num_gpus", "ep", "gpus", "busiest"),
    [(1, 3, [0, 0, 0], 3), (8, 2, [0, 1], 1), (2, 4, [0, 0, 1, 1], 2), (3, 4, [0, 0, 1, 2], 2)],
)
def test_ranks_share_gpus_only_when_they_must(h100, num_gpus, ep, gpus, busiest):
    host = replace(h100, num_gpus=num_gpus)
    assert (host.gpu_by_rank(ep), host.ranks_per_gpu(ep)) == (gpus, busiest)
