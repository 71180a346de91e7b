"""Compares the CPU time of timed runs with that of another checkout, such as an earlier commit.

Run it with `python benchmarks/side_by_side.py OTHER_CHECKOUT`. The two take turns run by run, and the ratio is the
median over those pairs, so that a busy host slows both alike.
"""

import json
import subprocess
import sys
from pathlib import Path
from statistics import median

NUM_TURNS = 41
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

for line in sys.stdin:
    workload = {"model": "deepseek-v3"} | json.loads(line)
    stack = {"library": workload.pop("library")}
    scenario = epsim.Scenario(cluster={"topology": "h100-ib"}, stack=stack, workload=workload)
    start_s = time.process_time()
    assert epsim.run(scenario).outcome == "ok"
    print(time.process_time() - start_s, flush=True)
"""


def start_process(checkout: Path) -> subprocess.Popen[str]:
    """Python imports epsim from the working directory first."""
    command = [sys.executable, "-c", _PROGRAM]
    return subprocess.Popen(command, cwd=checkout, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def measure_ms(process: subprocess.Popen[str], case: dict[str, object]) -> float:
    assert process.stdin
    assert process.stdout
    print(json.dumps(case), file=process.stdin, flush=True)
    return 1e3 * float(process.stdout.readline())


def main() -> None:
    with start_process(Path(sys.argv[1])) as other, start_process(Path(__file__).parents[1]) as this:
        print(f"{'':<52}{'other':>10}{'this':>10}")
        for case in CASES:
            # Each seed is a new routing, so that none is cached.
            pairs = [[measure_ms(each, case | {"seed": seed}) for each in (other, this)] for seed in range(NUM_TURNS)]
            other_ms, this_ms = map(median, zip(*pairs, strict=True))
            ratio = median(second / first for first, second in pairs)
            name = f"{case['library']} {case['mode']}, EP{case['ep']}, {case['tokens']} tokens per rank"
            print(f"{name:<52}{other_ms:7.1f} ms{this_ms:7.1f} ms{ratio:7.2f}x", flush=True)


if __name__ == "__main__":
    main()
