"""Times epsim's predictions against their targets. Run it with `python benchmarks/speed.py`."""

import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import product

import epsim

SCENARIO_FLAGS = "--topology h800-ib --model deepseek-v3 --ep 64"


def user_time_s() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_utime


def median_time_s(work: Callable[[int], object], repeats: int, clock: Callable[[], float] = time.perf_counter) -> float:
    """Returns the median time of `work`, which is passed the number of the repeat."""
    times_s = []
    for repeat in range(repeats):
        start_s = clock()
        work(repeat)
        times_s.append(clock() - start_s)
    return statistics.median(times_s)


def run_command(arguments: str, _: int) -> None:
    subprocess.run([sys.executable, "-m", "epsim", *arguments.split()], check=True, capture_output=True)


def run_in_process(mode: str, ep: int, tokens: int, seed: int) -> None:
    """Runs one prediction. Each repeat passes a new seed, so that no cached routing is reused."""
    workload = {"model": "deepseek-v3", "mode": mode, "ep": ep, "tokens": tokens, "experts": max(256, ep), "seed": seed}
    result = epsim.run(epsim.Scenario.parse({"cluster": {"topology": "h100-ib"}, "workload": workload}))
    assert result.outcome == "ok", result.findings


def print_result(label: str, value: float, target: float, unit: str = "s") -> None:
    verdict = f"{'meets' if value <= target else 'MISSES'} {target:g} {unit}"
    print(f"{label:<84}{value:8.3g} {unit:<4}{verdict}", flush=True)


def main() -> None:
    for arguments, repeats, target_s in (
        (f"run {SCENARIO_FLAGS} --mode low_latency", 5, 1.5),
        (f"run {SCENARIO_FLAGS} --mode normal", 5, 1.5),
        ("validate", 1, 120),
    ):
        print_result(f"epsim {arguments}", median_time_s(partial(run_command, arguments), repeats), target_s)
    for mode, ep, tokens, target_s in (
        ("low_latency", 64, 128, 0.1),
        ("normal", 64, 4096, 0.1),
        ("low_latency", 256, 128, 1),
        ("low_latency", 1024, 128, 10),
    ):
        time_s = median_time_s(partial(run_in_process, mode, ep, tokens), 9 if ep == 64 else 3)
        print_result(f"epsim.run: {mode}, EP{ep}, {tokens} tokens per rank", time_s, target_s)
    print_result("peak memory of those runs", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2, "GiB")
    # The system time for page faults varies widely between machines, so user time is reported as well.
    for (mode, tokens), clock in product((("low_latency", 128), ("normal", 4096)), (time.perf_counter, user_time_s)):
        few_s, many_s = (
            median_time_s(partial(run_in_process, mode, 64, count), 3, clock) for count in (tokens, 10 * tokens)
        )
        suffix = ", user time" if clock is user_time_s else ""
        print_result(f"ten times the tokens: {mode}, EP64{suffix}", many_s / few_s, 10, "x")


if __name__ == "__main__":
    main()
