"""Times the installed DeepEP on seeded random shapes in normal mode, and compares the simulator's times with them.

All ranks share the first GPU. The exit status is 1 if a run fails, or if the errors are over 12% median or 25% p90.

python benchmarks/deepep_times.py --seed 7 --shapes 48 --out rows.csv
"""

import argparse
import csv
import os
import random
import sys
from pathlib import Path

import numpy as np

import epsim
from epsim.backends.run_and_compare import run_and_compare_all

MAX_MEDIAN_ERROR, MAX_P90_ERROR = 0.12, 0.25
RANKS = (2, 4, 8)
COMBINE_HELD_SLOTS = 23
"""A smaller ring than a chunk and this many slots can deadlock DeepEP's combine."""


def draw_scenario(rng: random.Random, ep: int) -> epsim.Scenario:
    workload = {
        "mode": "normal",
        "ep": ep,
        "tokens": rng.choice([256, 512, 1024, 1536, 2048, 3072, 4096, 6144, 8192]),
        "hidden": rng.choice([2048, 3072, 4096, 5120, 6144, 7168]),
        "experts": rng.choice([64, 128, 256]),
        "topk": rng.choice([2, 4, 6, 8, 8]),
        "dispatch_dtype": rng.choice(["bf16", "fp8"]),
        "cached_handle": rng.random() < 0.6,
        "seed": rng.randrange(10_000),
    }
    workload |= rng.choice(
        [{"routing": "uniform"}] * 4
        + [{"routing": "skewed", "skew": 0.8}, {"routing": "group_limited", "groups": 8, "topk_groups": 4}]
    )
    options = {"num_sms": rng.randrange(2, 128 // ep + 1, 2)}
    if rng.random() < 0.4:
        chunk = rng.choice([2, 4, 6, 8, 12, 16, 24, 32])
        ring = max(rng.choice([32, 48, 64, 128, 256, 512]), chunk + COMBINE_HELD_SLOTS)
        options |= {"num_max_nvl_chunked_send_tokens": chunk, "num_max_nvl_chunked_recv_tokens": ring}
    return epsim.Scenario.parse({"stack": {"library": "deepep-v1", "options": options}, "workload": workload})


def table_rows(name: str, scenario: epsim.Scenario, result: epsim.Result) -> list[dict[str, object]]:
    """Returns a row per phase, with the columns that `epsim validate` and `epsim calibrate` read."""
    workload, options = scenario.workload, scenario.stack.options
    common = {
        **{"team": "epsim", "library": "deepep-v1", "timer": "api", "gpu": result.machine["gpu_name"].split()[1]},
        "ranks_per_gpu": workload.ep,
        **workload.model_dump(include={"mode", "ep", "tokens", "hidden", "experts", "topk", "groups", "topk_groups"}),
        **workload.model_dump(include={"routing", "skew", "seed"}),
        "cached_handle": "yes" if workload.cached_handle else "no",
        "num_sms": options["num_sms"],
        "nvl_chunk_tokens": options.get("num_max_nvl_chunked_send_tokens"),
        "nvl_ring_tokens": options.get("num_max_nvl_chunked_recv_tokens"),
    }
    return [
        {"id": f"{name}-{phase}", "phase": phase, "dtype": workload.dispatch_dtype if phase == "dispatch" else "bf16"}
        | common
        | {"measured_us": round(times.time_us, 1)}
        for phase, times in result.phases.items()
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--shapes", type=int, default=48)
    parser.add_argument("--out", type=Path, help="write the measured times as a table for `epsim validate`")
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    rng = random.Random(arguments.seed)
    scenarios = [draw_scenario(rng, RANKS[idx * len(RANKS) // arguments.shapes]) for idx in range(arguments.shapes)]
    try:
        results = run_and_compare_all(scenarios, "installed")
    except epsim.UnavailableError as error:
        print(error, file=sys.stderr)
        return 3

    rows, errors, failed = [], [], False
    for idx, (scenario, result) in enumerate(zip(scenarios, results, strict=True)):
        if result.outcome != "ok" or not result.agrees:
            print(f"shape {idx}: {result.outcome}", *result.disagreements, *(each.message for each in result.findings))
            failed = True
            continue
        rows += table_rows(f"seed{arguments.seed}-{idx:03}", scenario, result)
        errors += [
            abs(result.predicted.phases[name].time_us / phase.time_us - 1) for name, phase in result.phases.items()
        ]
    if not rows:
        return 1
    if arguments.out:
        with arguments.out.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    median, p90, worst = np.percentile(errors, [50, 90, 100])
    print(f"{len(errors)} times on one {results[0].machine['gpu_name']}: ", end="")
    print(f"the simulator's error is {median:.1%} median, {p90:.1%} p90 and {worst:.1%} at worst")
    return int(failed or median > MAX_MEDIAN_ERROR or p90 > MAX_P90_ERROR)


if __name__ == "__main__":
    sys.exit(main())
