"""How often `epsim diagnose` is right, and what a long log costs.

python benchmarks/diagnosis.py [healthy] [faulty] [long]
"""

import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import epsim
from epsim._util import shipped_paths
from epsim.inputs.readers.measurement_table import Measurement, read_measurements
from epsim.studies.calibrate.row_scenarios import runs, scenario_of
from epsim.studies.diagnose import diagnose

LONG_LOG_BYTES = 200_000_000
NOISE = 0.05
LEAST_SLOWDOWN = 1.3
"""A fault that costs less is within the spread of healthy clusters, and is counted apart."""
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


def log_of(scenario: epsim.Scenario, times: dict[tuple[str, str], float], dtype: str) -> str:
    """The lines that would print these times, by phase and timer. Only the times are judged, so rates are 1."""
    shape, sms = scenario.workload, scenario.stack.options.get("num_sms", 24)
    if shape.mode == "low_latency":
        text = ""
        if joint := times.get(("round_trip", "api")):
            text = (
                f"[rank 0] Dispatch + combine bandwidth: 1 GB/s, avg_t={joint} us, min_t={joint} us, max_t={joint} us\n"
            )
        if all(apart := [times.get((phase, "kernel")) for phase in ("dispatch", "combine")]):
            text += (
                "[rank 0] Dispatch bandwidth: 1 GB/s, avg_t={} us | Combine bandwidth: 1 GB/s, avg_t={} us\n".format(
                    *apart
                )
            )
        return text
    lines = []
    for phase, name in (("dispatch", f"dispatch ({dtype.upper()})"), ("combine", "combine")):
        kernel, call = times.get((phase, "kernel")), times.get((phase, "api"))
        if scenario.stack.library == "deepep-v2" and kernel:
            lines.append(f"> #SM: {sms}, #QPs: 1/1\nTesting with use_fp8_dispatch={dtype == 'fp8'}")
            lines.append(
                f"* EP: 0/{shape.ep} | {phase}: 1 GB/s (SO), 0 GB/s (SU), {kernel} us, 0 bytes | copy: 1 GB/s, 1 us"
            )
        elif kernel:
            times_us = f"{(call or kernel) - kernel:.2f} + {kernel} us"
            lines.append(
                f"[tuning] Best {name}: SMs {sms}, NVL chunk 8, RDMA chunk 8: {times_us}, 1 GB/s (RDMA), 1 GB/s (NVL)"
            )
        elif call:
            lines.append(f"[tuning] Best {name}: SMs {sms}, NVL chunk 8: 1 GB/s (NVL), t: {call} us")
    return "\n".join(lines)


def published_runs() -> Iterator[tuple[list[Measurement], epsim.Scenario, str]]:
    rows = [row for row in read_measurements(shipped_paths.MEASUREMENTS) if row.library.startswith("deepep")]
    for group in ([rows[index] for index in indices] for indices in runs(rows)):
        scenario, times = scenario_of(group[0]), {(row.phase, row.timer): row.measured_us or 0 for row in group}
        if text := log_of(scenario, times, "bf16" if group[0].dtype == "bf16" else "fp8"):
            yield group, scenario, text


def healthy(log: Path) -> None:
    verdicts = Counter[str]()
    for group, scenario, text in published_runs():
        log.write_text(text)
        diagnosis = diagnose([log], scenario)
        verdicts[diagnosis.verdict] += 1
        if diagnosis.verdict != "healthy":
            print(f"  {group[0].id}: {diagnosis.summary}")
    print(f"published DeepEP runs: {dict(verdicts)}")


def faulty(log: Path) -> None:
    """Each log has another routing than the diagnosis assumes, and noise on every time."""
    rng, places = random.Random(0), Counter[str]()
    for (mode, tokens), ep in product((("low_latency", 128), ("normal", 4096)), (16, 32)):
        workload = {"model": "deepseek-v3", "routing": "uniform", "mode": mode, "ep": ep, "tokens": tokens}
        stack = {"options": {"num_sms": 24}} if mode == "normal" else {}
        stated = epsim.Scenario.parse({"cluster": {"topology": "h100-ib"}, "stack": stack, "workload": workload})
        sound = epsim.run(stated.override({"workload.cached_handle": True})).phases
        for cause, fault in ((cause, fault) for cause, faults in FAULTS.items() for fault in faults):
            if cause == "too-few-sms" and mode == "low_latency":
                continue
            broken = stated.override(fault | {"workload.seed": 7, "workload.cached_handle": True})
            phases, times = epsim.run(broken).phases, {}
            if max(phases[name].time_us / sound[name].time_us for name in phases) < LEAST_SLOWDOWN:
                places["too small to show"] += 1
                continue
            for name, phase in phases.items():
                noise = rng.gauss(1, NOISE)
                times |= {(name, "kernel"): noise * (phase.kernel_us or 0), (name, "api"): noise * (phase.time_us or 0)}
            times["round_trip", "api"] = times["dispatch", "api"] + times["combine", "api"]
            log.write_text(log_of(broken, times, "fp8"))
            diagnosis = diagnose([log], stated)
            ranked = [found.id for found in diagnosis.causes]
            place = "first" if cause in ranked[:1] else "second" if cause in ranked[:2] else diagnosis.verdict
            places[place] += 1
            if place not in ("first", "second"):
                print(f"  {mode} EP{ep} {fault}: {diagnosis.verdict}, {diagnosis.summary}; {ranked}")
    print(f"the true cause of simulated faults: {dict(places)}")


def long(log: Path) -> None:
    rng = random.Random(0)
    with log.open("w") as file:
        while file.tell() < LONG_LOG_BYTES:
            pid, address = rng.randrange(10**6), rng.getrandbits(48)
            file.write(
                f"node3:{pid}:{pid} [2] NCCL INFO comm 0x{address:x} Channel 07/0 : 2[2] -> 3[3] via P2P/CUMEM\n"
            )
        file.write("RuntimeError: DeepEP error: timeout (dispatch CPU)\n")
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "epsim", "diagnose", log], capture_output=True, text=True)
    seconds, peak_mib = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"a log of {LONG_LOG_BYTES // 10**6} MB: {seconds:.1f} s, {peak_mib:.0f} MiB; {done.stdout.splitlines()[0]}")


if __name__ == "__main__":
    parts = {"long": long, "healthy": healthy, "faulty": faulty}
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or parts:
            parts[name](Path(folder, "run.log"))
