"""Compares the CPU time of timed runs with that of another checkout, such as an earlier commit.

Run it with `python benchmarks/side_by_side.py OTHER_CHECKOUT`. The two take turns, and each figure is the least of its
runs, so that a busy host slows neither more than the other.
"""

import json
import subprocess
import sys
from pathlib import Path

NUM_TURNS = 5
CASES = [
    {"library": "deepep-v1", "mode": "low_latency", "ep": 8, "tokens": 8},
    {"library": "deepep-v1", "mode": "low_latency", "ep": 64, "tokens": 128},
    {"library": "deepep-v1", "mode": "low_latency", "ep": 256, "tokens": 128},
    {"library": "deepep-v1", "mode": "normal", "ep": 64, "tokens": 4096},
    {"library": "deepep-v2", "mode": "normal", "ep": 32, "tokens": 512},
    {"library": "hybrid-ep", "mode": "normal", "ep": 32, "tokens": 512},
    {"library": "nccl", "mode": "normal", "ep": 32, "tokens": 512},
]
_PROGRAM = """
import json, sys, time
import epsim

def least_s(library, **workload):
    times_s = []
    for seed in range(6):  # Each seed is a new routing, so that none is cached.
        keys = {"cluster": {"topology": "h100-ib"}, "stack": {"library": library}}
        scenario = epsim.Scenario(**keys, workload={"model": "deepseek-v3", "seed": seed} | workload)
        start_s = time.process_time()
        assert epsim.run(scenario).outcome == "ok"
        times_s.append(time.process_time() - start_s)
    return min(times_s)

print(json.dumps([least_s(**case) for case in json.loads(sys.argv[1])]))
"""


def measure_s(checkout: Path) -> list[float]:
    """Returns each case's time. Python imports epsim from the working directory first."""
    command = [sys.executable, "-c", _PROGRAM, json.dumps(CASES)]
    times_s: list[float] = json.loads(subprocess.run(command, cwd=checkout, check=True, capture_output=True).stdout)
    return times_s


def main() -> None:
    checkouts = Path(sys.argv[1]), Path(__file__).parents[1]
    turns = [[measure_s(checkout) for checkout in checkouts] for _ in range(NUM_TURNS)]
    print(f"{'':<52}{'other':>10}{'this':>10}")
    for index, case in enumerate(CASES):
        other_ms, this_ms = (1e3 * min(turn[side][index] for turn in turns) for side in (0, 1))
        name = f"{case['library']} {case['mode']}, EP{case['ep']}, {case['tokens']} tokens per rank"
        print(f"{name:<52}{other_ms:7.1f} ms{this_ms:7.1f} ms{this_ms / other_ms:7.2f}x")


if __name__ == "__main__":
    main()
