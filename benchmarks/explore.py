"""Measures the speed of exploration, and checks the shipped programs for false alarms under many schedules.

Run it with `python -m benchmarks.explore [SCHEDULES]`.
"""

import sys
import time

import epsim
from epsim import libraries
from tests.helpers import scenario
from tests.libraries.cases import SMALL_JOBS
from tests.libraries.small_jobs import TINY_MODEL

NUM_SCHEDULES = 1_000
# These take paths through the programs that the mutation test's jobs do not.
OTHER_PATHS = {
    "v1-low-latency-with-hooks": SMALL_JOBS["v1-low-latency"]
    | {"options": {"return_recv_hook": True}, "calls": ["dispatch", "dispatch_hook", "combine", "combine_hook"] * 2},
    "v2-direct-expanded": SMALL_JOBS["v2-direct"]
    | {"options": {"allow_hybrid_mode": False, "do_expand": True, "allow_multiple_reduction": False}},
    "uccl-normal": SMALL_JOBS["v1-internode"] | {"library": "uccl-ep", "topology": "aws-p5en"},
    "v2.5-engram": {"library": "deepep-v2", "version": "2.5.0", "mode": "engram", "ep": 2, "tokens": 100},
}


def print_speed(name: str, num_schedules: int, protocol=None, **keys) -> None:
    start_s = time.process_time()
    result = epsim.run(scenario(**TINY_MODEL, **keys, ep=8, tokens=16, schedules=num_schedules), protocol=protocol)
    schedules_per_s = result.schedules / (time.process_time() - start_s)
    workload = f"low latency {name}, 8 ranks, 16 tokens per rank, 16 experts, top-2"
    print(f"{workload}: {schedules_per_s:.0f} schedules/s per core")


def print_cost_per_call(name: str) -> None:
    times_ms = {}
    for num_calls in (40, 400):
        calls, start_s = ["dispatch", "combine"] * (num_calls // 2), time.process_time()
        epsim.run(scenario(**SMALL_JOBS[name] | {"calls": calls}, schedule=0))
        times_ms[num_calls] = 1e3 * (time.process_time() - start_s) / num_calls
    print(f"{name} under a schedule: {times_ms[40]:.1f} ms per call of 40, and {times_ms[400]:.1f} ms per call of 400")


def main() -> None:
    epsim.run(scenario(**TINY_MODEL, ep=8, tokens=16))  # The first run imports the simulator.
    print_speed("over NVLink", 200)
    print_speed("over RDMA", 200, options={"allow_nvlink_for_low_latency_mode": False})
    # Given as a user's protocol, the same programs get no step graph, and run on the engine in every schedule.
    print_speed("as a user's protocol", 50, libraries.find("deepep-v1").protocols["low_latency"])
    for name in ("v1-low-latency", "v2-hybrid"):
        print_cost_per_call(name)
    for name, keys in (SMALL_JOBS | OTHER_PATHS).items():
        result = epsim.explore(scenario(**keys), schedules=int(sys.argv[1]) if len(sys.argv) > 1 else NUM_SCHEDULES)
        print(f"{name}: {result.outcome} after {result.schedules} schedules", flush=True)


if __name__ == "__main__":
    main()
