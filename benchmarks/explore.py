"""The speed of exploration, and a long search for false alarms: `python -m benchmarks.explore`."""

import time

import epsim
from tests.helpers import scenario
from tests.libraries.mutants import PROGRAMS, TINY

SCHEDULES = 1000


def main() -> None:
    for name, keys in (("NVLink", {}), ("RDMA", {"options": {"allow_nvlink_for_low_latency_mode": False}})):
        start_s = time.process_time()
        result = epsim.run(scenario(**TINY, **keys, ep=8, tokens=16, schedules=200))
        rate = result.schedules / (time.process_time() - start_s)
        print(f"low latency over {name}, 8 ranks, 16 tokens, 16 experts, top-2: {rate:.0f} schedules/s on a core")
    for name, keys in PROGRAMS.items():
        result = epsim.explore(scenario(**keys), schedules=SCHEDULES)
        print(f"{name}: {result.outcome} after {result.schedules} schedules", flush=True)


if __name__ == "__main__":
    main()
