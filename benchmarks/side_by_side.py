"""Compares the CPU time and the memory of some commands with those of another checkout.

Run it with `python benchmarks/side_by_side.py OTHER_CHECKOUT [WORD]`. The targets are against release d80147d. The two
checkouts take turns, and each ratio is the median over those pairs, so that a busy host slows both alike. CPU time is
user and system time, with that of worker processes. With a word, only the commands that hold it are run.
"""

import compileall
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

_RUN = "run --topology h800-ib --model deepseek-v3 --mode low_latency --tokens 128"
_EXPLORE = "explore small.toml --schedules 1000"
_SMALL_SCENARIO = """
cluster = {topology = "h100-ib"}
workload = {mode = "low_latency", ep = 8, tokens = 16, experts = 16, topk = 2, hidden = 2048}
"""


class Case(NamedTuple):
    name: str
    arguments: str
    num_turns: int
    target_speedup: float
    target_memory_ratio: float | None = None


CASES = [
    Case("run at EP64", f"{_RUN} --ep 64", 41, 2),
    Case("run at EP1024", f"{_RUN} --ep 1024 --set workload.experts=1024", 5, 4, 0.5),
    Case("plan", "plan --model deepseek-v3 --topology nvl72 --topology h200-ib --topology b200-ib --gpus 144", 7, 2),
    Case("explore over NVLink", _EXPLORE, 3, 4),
    Case("explore over RDMA", f"{_EXPLORE} --set stack.options.allow_nvlink_for_low_latency_mode=false", 3, 4),
]


def measure(checkout: Path, arguments: str) -> tuple[float, float]:
    """Runs a command of the checkout's epsim. Returns its CPU time in seconds, and its peak memory in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "small.toml").write_text(_SMALL_SCENARIO)
        variables = os.environ | {"PYTHONPATH": str(checkout), "XDG_CACHE_HOME": folder}
        command = [sys.executable, "-m", "epsim", *arguments.split()]
        process = subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    assert not process.returncode, f"`epsim {arguments}` failed in {checkout}"
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    checkouts, word = [Path(sys.argv[1]).resolve(), Path(__file__).resolve().parents[1]], "".join(sys.argv[2:])
    for checkout in checkouts:
        compileall.compile_dir(checkout / "epsim", quiet=1)  # An installed package is compiled too.
    print(f"{'':<20}{'other':>18}{'this':>18}")
    for case in (each for each in CASES if word in each.name):
        turns = [[measure(checkout, case.arguments) for checkout in checkouts] for _ in range(case.num_turns)]
        medians = [[*map(median, zip(*runs, strict=True))] for runs in zip(*turns, strict=True)]
        speedup = median(other[0] / this[0] for other, this in turns)
        memory_ratio = medians[1][1] / medians[0][1]
        is_met = speedup >= case.target_speedup and memory_ratio <= (case.target_memory_ratio or memory_ratio)
        figures = "".join(f"{cpu_s:7.2f} s{memory_mib:5.0f} MiB" for cpu_s, memory_mib in medians)
        verdict = (
            f"{speedup:5.2f}x faster, {memory_ratio:.2f}x the memory: {'meets' if is_met else 'MISSES'} its target"
        )
        print(f"{case.name:<20}{figures}  {verdict}", flush=True)


if __name__ == "__main__":
    main()
