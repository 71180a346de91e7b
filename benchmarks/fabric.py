"""Compares the accuracy and speed of `finish_times` with SimGrid's: `python benchmarks/fabric.py ORACLE...`.

ORACLE is a command that reads {"capacities", "routes", "sizes"} as JSON, and prints SimGrid's {"finish_s", "cpu_s"}
for those flows under plain max-min sharing. The case is an all-to-all of 0.5 to 1.5 MB per pair of ranks. Each leaf
switch has 16 ranks at 50 GB/s, and the leaves share 4 spines that are oversubscribed 2:1.
"""

import json
import subprocess
import sys
import time
from typing import Any

import numpy as np

from epsim.fabric import finish_times

RANKS_PER_LEAF, NUM_SPINES, NIC_BYTES_S = 16, 4, 50e9


def all_to_all(num_ranks: int) -> dict[str, Any]:
    """Returns the arguments of `finish_times`. The links are NICs out, NICs in, uplinks and downlinks, in order."""
    source, target = np.nonzero(~np.eye(num_ranks, dtype=bool))
    num_uplinks, spine = num_ranks // RANKS_PER_LEAF * NUM_SPINES, (source + target) % NUM_SPINES
    up, down = (2 * num_ranks + ranks // RANKS_PER_LEAF * NUM_SPINES + spine for ranks in (source, target))
    crosses_spine = up != down
    routes = [
        source,
        np.where(crosses_spine, up, -1),
        np.where(crosses_spine, down + num_uplinks, -1),
        num_ranks + target,
    ]
    return {
        "capacities": np.repeat(
            [NIC_BYTES_S, NIC_BYTES_S * RANKS_PER_LEAF / 2 / NUM_SPINES], [2 * num_ranks, 2 * num_uplinks]
        ),
        "routes": np.transpose(routes),
        "sizes": np.random.default_rng(0).integers(500_000, 1_500_000, len(source)),
    }


def main(oracle: list[str]) -> None:
    for num_ranks, tolerance in ((64, 0.0), (128, 0.01)):
        case = all_to_all(num_ranks)
        request = json.dumps({key: array.tolist() for key, array in case.items()})
        answer = json.loads(subprocess.run(oracle, input=request, capture_output=True, text=True, check=True).stdout)
        start_s = time.process_time()
        finish_s = finish_times(**case, tolerance=tolerance)
        cpu_s, simgrid_s = time.process_time() - start_s, np.array(answer["finish_s"])
        worst_error, last_error = np.abs(finish_s / simgrid_s - 1).max(), finish_s.max() / simgrid_s.max() - 1
        print(
            f"{num_ranks} ranks, tolerance {tolerance:g}: worst flow error {worst_error:.1e},"
            f" last finish error {last_error:+.3%}; CPU time {cpu_s:.3f} s against SimGrid's"
            f" {answer['cpu_s']:.1f} s, {answer['cpu_s'] / cpu_s:.1f}x speedup"
        )


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
