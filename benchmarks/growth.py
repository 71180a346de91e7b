"""Shows how a run's CPU time and memory grow with ten times the calls, tokens, experts or gets.

Run it with `python benchmarks/growth.py [OTHER_CHECKOUT]`. The checkouts take turns. Each run has a process of its own,
and its memory is the peak above that of the process after a tiny run. A run that is linear in what grows has ratios
near 10, and lower ones if it has a fixed cost.
"""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import epsim
from epsim.backends.sim.memory_estimate import estimate_memory
from epsim.inputs.resolve import resolve

MAX_CPU_S = 6
REPEAT_FOR_S, MAX_TURNS = 0.5, 3
"""A short run is repeated, and its least time counts, because a busy host only ever adds to it."""


class Case(NamedTuple):
    name: str
    key: str
    values: tuple[int, ...]
    """A value is compared with a tenth of it, if that is here too."""
    workload: dict[str, object]
    stack: dict[str, object] | None = None


_LOW_LATENCY, _NORMAL, _ENGRAM = {"mode": "low_latency"}, {"mode": "normal"}, {"mode": "engram", "tokens": 4096}
_EP64, _NCCL = _NORMAL | {"ep": 64, "tokens": 1024}, {"library": "nccl"}
CASES = [
    Case("low latency, EP8, 8 tokens", "calls", (20, 116, 200, 400), _LOW_LATENCY | {"ep": 8, "tokens": 8}),
    Case("normal, EP16, 64 tokens", "calls", (10, 100), _NORMAL | {"ep": 16, "tokens": 64}),
    Case("normal, EP64", "tokens", (4096, 40960), _NORMAL | {"ep": 64}),
    Case("low latency, EP32", "tokens", (400, 4000), _LOW_LATENCY | {"ep": 32, "hidden": 2048}),
    Case("low latency, EP128, 32 tokens", "experts", (128, 1280), _LOW_LATENCY | {"ep": 128, "tokens": 32}),
    Case("NCCL, EP64, 1,024 tokens, uniform", "experts", (16384,), _EP64 | {"routing": "uniform"}, _NCCL),
    Case("NCCL, EP64, 1,024 tokens, skewed", "experts", (1600, 16000, 16384), _EP64 | {"routing": "skewed"}, _NCCL),
    Case("Engram, EP16, 4,096 tokens", "entries_per_token", (10, 100), _ENGRAM | {"ep": 16}),
    Case("Engram, EP8, 2 QPs per peer", "entries_per_token", (5, 50), _ENGRAM | {"ep": 8}, {"options": {"num_qps": 2}}),
]
_PROGRAM = f"""
import json, os, resource, sys, time
import epsim

for line in sys.stdin:
    tables = json.loads(line)
    workload = dict(model="deepseek-v3", mode=tables["workload"]["mode"], ep=8, tokens=8)
    tiny = epsim.Scenario(**tables | dict(workload=workload))
    epsim.run(tiny)
    if not os.fork():
        epsim.run(tiny)  # A new process must map the shared pages again.
        resource.setrlimit(resource.RLIMIT_CPU, ({MAX_CPU_S}, {MAX_CPU_S}))
        start_s, baseline_kib = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        assert epsim.run(epsim.Scenario(**tables)).outcome == "ok"
        cpu_s, peak_kib = time.process_time() - start_s, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(json.dumps([cpu_s, (peak_kib - baseline_kib) / 1024]), flush=True)
        os._exit(0)
    if status := os.wait()[1]:
        assert os.WIFSIGNALED(status), "the run failed"
        print("null", flush=True)
"""


class Usage(NamedTuple):
    cpu_s: float
    memory_mib: float


def make_tables(case: Case, value: int) -> dict[str, Any]:
    setting = ["dispatch", "combine"] * (value // 2) if case.key == "calls" else value
    workload = {"model": "deepseek-v3", **case.workload, case.key: setting}
    return {"cluster": {"topology": "h100-ib"}, "stack": case.stack or {}, "workload": workload}


def start_process(checkout: Path) -> subprocess.Popen[str]:
    """Python imports epsim from the working directory first."""
    command = [sys.executable, "-c", _PROGRAM]
    return subprocess.Popen(command, cwd=checkout, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def measure(process: subprocess.Popen[str], tables: dict[str, Any]) -> Usage | None:
    """Returns None if the run was stopped."""
    assert process.stdin
    assert process.stdout
    turns: list[Usage] = []
    while len(turns) < MAX_TURNS and sum(turn.cpu_s for turn in turns) < REPEAT_FOR_S:
        print(json.dumps(tables), file=process.stdin, flush=True)
        if not (figures := json.loads(process.stdout.readline())):
            return None
        turns.append(Usage(*figures))
    return min(turns)


def format_usage(usage: Usage | None, of_tenth: Usage | None) -> str:
    if not usage:
        return f"  over {MAX_CPU_S} s".ljust(36)
    text = f"{usage.cpu_s:6.2f} s{usage.memory_mib:6.0f} MiB"
    if of_tenth:
        text += f"{usage.cpu_s / of_tenth.cpu_s:6.1f}x"
        # Memory that the process had freed before hides the first MiB or so.
        text += f"{usage.memory_mib / of_tenth.memory_mib:6.1f}x" if of_tenth.memory_mib >= 2 else ""
    return text.ljust(36)


def main() -> None:
    checkouts = {"other": Path(sys.argv[1])} if sys.argv[1:] else {}
    checkouts["this"] = Path(__file__).resolve().parents[1]
    with ExitStack() as stack:
        processes = [stack.enter_context(start_process(path)) for path in checkouts.values()]
        print(" " * 28 + "".join(f"  {name + ': time, memory, ratios':<34}" for name in checkouts) + "estimate")
        for case in CASES:
            print(case.name)
            usages: dict[float, list[Usage | None]] = {}
            stopped: set[subprocess.Popen[str]] = set()
            for value in case.values:
                tables = make_tables(case, value)
                usages[value] = [None if process in stopped else measure(process, tables) for process in processes]
                stopped = {process for process, usage in zip(processes, usages[value], strict=True) if not usage}
                cells = map(format_usage, usages[value], usages.get(value / 10, [None] * len(processes)))
                estimate_mib = sum(estimate_memory(resolve(epsim.Scenario(**tables))).values()) / 2**20
                print(f"{f'  {case.key} = {value}':<28}{''.join(cells)}{estimate_mib:4.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
