"""How long predictions take, beside their targets: `python benchmarks/speed.py`."""

import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import product

import epsim

QUESTION = "--topology h800-ib --model deepseek-v3 --ep 64"


def user_s() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_utime


def median_s(work: Callable[[int], object], repeats: int, clock: Callable[[], float] = time.perf_counter) -> float:
    times_s = []
    for repeat in range(repeats):
        start_s = clock()
        work(repeat)
        times_s.append(clock() - start_s)
    return statistics.median(times_s)


def command(arguments: str, _: int) -> None:
    subprocess.run([sys.executable, "-m", "epsim", *arguments.split()], check=True, capture_output=True)


def in_process(mode: str, ep: int, tokens: int, seed: int) -> None:
    """A new seed each time, so that the routing is drawn again."""
    workload = {"model": "deepseek-v3", "mode": mode, "ep": ep, "tokens": tokens, "experts": max(256, ep), "seed": seed}
    result = epsim.run(epsim.Scenario.parse({"cluster": {"topology": "h100-ib"}, "workload": workload}))
    assert result.outcome == "ok", result.findings


def report(what: str, figure: float, target: float, unit: str = "s") -> None:
    verdict = f"{'meets' if figure <= target else 'MISSES'} {target:g} {unit}"
    print(f"{what:<84}{figure:8.3g} {unit:<4}{verdict}", flush=True)


def main() -> None:
    for arguments, repeats, target_s in (
        (f"run {QUESTION} --mode low_latency", 5, 1.5),
        (f"run {QUESTION} --mode normal", 5, 1.5),
        ("validate", 1, 120),
    ):
        report(f"epsim {arguments}", median_s(partial(command, arguments), repeats), target_s)
    for mode, ep, tokens, target_s in (
        ("low_latency", 64, 128, 0.1),
        ("normal", 64, 4096, 0.1),
        ("low_latency", 256, 128, 1),
        ("low_latency", 1024, 128, 10),
    ):
        time_s = median_s(partial(in_process, mode, ep, tokens), 9 if ep == 64 else 3)
        report(f"epsim.run: {mode}, EP{ep}, {tokens} tokens", time_s, target_s)
    report("most memory held for those", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2, "GiB")
    # The kernel's time to hand out fresh pages varies widely between machines, so it is also left out.
    for (mode, tokens), clock in product((("low_latency", 128), ("normal", 4096)), (time.perf_counter, user_s)):
        few_s, many_s = (median_s(partial(in_process, mode, 64, count), 3, clock) for count in (tokens, 10 * tokens))
        report(f"ten times the tokens: {mode}, EP64" + ", user time" * (clock is user_s), many_s / few_s, 10, "x")


if __name__ == "__main__":
    main()
