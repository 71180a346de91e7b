"""Measures how often `epsim diagnose` is right, and the time and memory that it needs for a long log.

Usage: python benchmarks/diagnosis.py [healthy] [faulty] [long]
"""

import random
import resource
import string
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import epsim
from epsim._util import shipped_paths
from epsim.inputs.readers.measurement_table import Measurement, read_measurements
from epsim.studies.calibrate.row_scenarios import group_by_simulation, row_to_scenario
from epsim.studies.diagnose import diagnose

LONG_LOG_BYTES = 200_000_000
NOISE = 0.05
"""The standard deviation of the noise on each simulated time, as a share of that time."""
MIN_SLOWDOWN = 1.3
"""A fault that slows a run by less is within the spread of healthy clusters, and is counted separately."""
FAULTS = {
    "shared-nic": [{"cluster.nics_per_node": count} for count in (4, 1)],
    "lower-link-rate": [
        {"cluster.nic_gbit": 200},
        {"fault": [{"kind": "slow_link", "link": "node1/nic3", "factor": 4}]},
    ],
    "ecmp-collisions": [
        {"cluster.network_routing": "ecmp", "cluster.ecmp_seed": seed, "cluster.nodes_per_leaf": 2} for seed in (11, 12)
    ],
    "late-rank": [{"fault": [{"kind": "delay_rank", "rank": 9, "time_us": delay}]} for delay in (1000, 3000)],
    "too-few-sms": [{"stack.options.num_sms": count} for count in (4, 8)],
}


def format_log(scenario: epsim.Scenario, times: dict[tuple[str, str], float], dtype: str) -> str:
    """Returns a DeepEP benchmark's log for `times`, keyed by phase and timer. No bandwidth is judged."""
    workload, sms = scenario.workload, scenario.stack.options.get("num_sms", 24)
    if workload.mode == "low_latency":
        text = ""
        if joint_us := times.get(("round_trip", "api")):
            spread = f"avg_t={joint_us} us, min_t={joint_us} us, max_t={joint_us} us"
            text += f"[rank 0] Dispatch + combine bandwidth: 0 GB/s, {spread}\n"
        dispatch_us, combine_us = times.get(("dispatch", "kernel")), times.get(("combine", "kernel"))
        if dispatch_us and combine_us:
            text += f"[rank 0] Dispatch bandwidth: 0 GB/s, avg_t={dispatch_us} us | "
            text += f"Combine bandwidth: 0 GB/s, avg_t={combine_us} us\n"
        return text
    lines = []
    for phase, name in (("dispatch", f"dispatch ({dtype.upper()})"), ("combine", "combine")):
        kernel, call = times.get((phase, "kernel")), times.get((phase, "api"))
        if scenario.stack.library == "deepep-v2" and kernel:
            lines.append(f"> #SM: {sms}, #QPs: 1/1\nTesting with use_fp8_dispatch={dtype == 'fp8'}")
            lines.append(
                f"* EP: 0/{workload.ep} | {phase}: 1 GB/s (SO), 0 GB/s (SU), {kernel} us, 0 bytes | copy: 1 GB/s, 1 us"
            )
        elif kernel:
            times_us = f"{(call or kernel) - kernel:.2f} + {kernel} us"
            # The two bandwidths must be in the ratio of the ranks to the nodes that a token goes to.
            rates = f"1 GB/s (RDMA), { {8: 5.3, 16: 3.3, 24: 2.4}.get(workload.ep or 0, 2) } GB/s (NVL)"
            lines.append(f"[tuning] Best {name}: SMs {sms}, NVL chunk 8, RDMA chunk 8: {times_us}, {rates}")
        elif call:
            lines.append(f"[tuning] Best {name}: SMs {sms}, NVL chunk 8: 1 GB/s (NVL), t: {call} us")
    return "\n".join(lines)


def published_runs() -> Iterator[tuple[list[Measurement], epsim.Scenario, str]]:
    """Yields the rows, the scenario and a log for each published DeepEP run."""
    rows = [row for row in read_measurements(shipped_paths.MEASUREMENTS) if row.library.startswith("deepep")]
    for group in ([rows[index] for index in indices] for indices in group_by_simulation(rows)):
        scenario, times = row_to_scenario(group[0]), {(row.phase, row.timer): row.measured_us or 0 for row in group}
        if text := format_log(scenario, times, "bf16" if group[0].dtype == "bf16" else "fp8"):
            yield group, scenario, text


def check_published_runs(log: Path) -> None:
    """Counts the verdicts on the published runs, all of which should be healthy."""
    verdicts = Counter[str]()
    for group, scenario, text in published_runs():
        log.write_text(text)
        diagnosis = diagnose([log], scenario)
        verdicts[diagnosis.verdict] += 1
        if diagnosis.verdict != "healthy":
            print(f"  {group[0].id}: {diagnosis.summary}")
    print(f"published DeepEP runs: {dict(verdicts)}")


def check_simulated_faults(log: Path) -> None:
    """Counts where the true cause ranks. Each log has noise, and a different routing from the one that is assumed."""
    rng, places = random.Random(0), Counter[str]()
    for (mode, tokens), ep in product((("low_latency", 128), ("normal", 4096)), (16, 32)):
        workload = {"model": "deepseek-v3", "routing": "uniform", "mode": mode, "ep": ep, "tokens": tokens}
        stack = {"options": {"num_sms": 24}} if mode == "normal" else {}
        stated = epsim.Scenario.parse({"cluster": {"topology": "h100-ib"}, "stack": stack, "workload": workload})
        healthy = epsim.run(stated.override({"workload.cached_handle": True})).phases
        for cause, fault in ((cause, fault) for cause, faults in FAULTS.items() for fault in faults):
            if cause == "too-few-sms" and mode == "low_latency":
                continue
            faulty = stated.override(fault | {"workload.seed": 7, "workload.cached_handle": True})
            phases, times = epsim.run(faulty).phases, {}
            if max(phases[name].time_us / healthy[name].time_us for name in phases) < MIN_SLOWDOWN:
                places["too small to show"] += 1
                continue
            for name, phase in phases.items():
                noise = rng.gauss(1, NOISE)
                times |= {(name, "kernel"): noise * (phase.kernel_us or 0), (name, "api"): noise * (phase.time_us or 0)}
            times["round_trip", "api"] = times["dispatch", "api"] + times["combine", "api"]
            log.write_text(format_log(faulty, times, "fp8"))
            diagnosis = diagnose([log], stated)
            ranked = [listed.id for listed in diagnosis.causes]
            place = "first" if cause in ranked[:1] else "second" if cause in ranked[:2] else diagnosis.verdict
            places[place] += 1
            if place not in ("first", "second"):
                print(f"  {mode} EP{ep} {fault}: {diagnosis.verdict}, {diagnosis.summary}; {ranked}")
    print(f"the place of the true cause for simulated faults: {dict(places)}")


def time_long_logs(log: Path) -> None:
    """Times the command on logs that end with one timeout: of NCCL's debug lines, and of a server's varied lines."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(20_000)]

    def debug_line() -> str:
        pid, address = rng.randrange(10**6), rng.getrandbits(48)
        return f"node3:{pid}:{pid} [2] NCCL INFO comm 0x{address:x} Channel 07/0 : 2[2] -> 3[3] via P2P/CUMEM\n"

    def request_line() -> str:
        prompt = " ".join(rng.choices(words, k=12))
        return f"(EngineCore_DP0 pid=276) INFO 09-24 13:00:49 [logger.py:40] Received request: '{prompt}'\n"

    for name, write_line in (("similar", debug_line), ("different", request_line)):
        with log.open("w") as file:
            while file.tell() < LONG_LOG_BYTES:
                file.writelines(write_line() for _ in range(1000))
            file.write("RuntimeError: DeepEP error: timeout (dispatch CPU)\n")
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        done = subprocess.run([sys.executable, "-m", "epsim", "diagnose", log], capture_output=True, text=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        print(f"{LONG_LOG_BYTES // 10**6} MB of {name} lines: {cpu_s:.1f} s of CPU, {after.ru_maxrss / 1024:.0f} MiB")
        print(f"  {done.stdout.splitlines()[0]}")


if __name__ == "__main__":
    parts = {"long": time_long_logs, "healthy": check_published_runs, "faulty": check_simulated_faults}
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or parts:
            parts[name](Path(folder, "run.log"))
