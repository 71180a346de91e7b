"""Measures how long `epsim.run` and `epsim validate` take. Run it with `python benchmarks/speed.py`."""

import subprocess
import sys
import time
from statistics import median

import epsim

RUNS = [("low_latency", 64, 128), ("normal", 64, 4096), ("low_latency", 256, 128), ("low_latency", 1024, 128)]


def time_run_s(mode: str, ep: int, tokens: int, seed: int) -> float:
    workload = {"model": "deepseek-v3", "mode": mode, "ep": ep, "tokens": tokens, "experts": max(256, ep), "seed": seed}
    start_s = time.perf_counter()
    result = epsim.run(epsim.Scenario(cluster={"topology": "h100-ib"}, workload=workload))
    assert result.outcome == "ok", result.findings
    return time.perf_counter() - start_s


def main() -> None:
    for mode, ep, tokens in RUNS:
        # Each seed is a new routing, so that none is cached.
        time_s = median(time_run_s(mode, ep, tokens, seed) for seed in range(9 if ep == 64 else 3))
        print(f"epsim.run: {mode}, EP{ep}, {tokens} tokens per rank: {time_s:.2f} s", flush=True)
    start_s = time.perf_counter()
    subprocess.run([sys.executable, "-m", "epsim", "validate"], check=True, capture_output=True)
    print(f"epsim validate: {time.perf_counter() - start_s:.0f} s")


if __name__ == "__main__":
    main()
