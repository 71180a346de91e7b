"""Compares the time formula for epsim's own kernels with measurements, on random shapes with all ranks on one GPU.

python benchmarks/gpu_accuracy.py --shapes 48 --seed 1
"""

import argparse
import sys

import numpy as np

from epsim import Scenario
from epsim._util.errors import UnavailableError
from epsim.backends.gpu import build_trial, detect, microbenchmarks, time_formula
from epsim.backends.gpu.map_to_machine import map_to_machine
from epsim.backends.gpu.run_trials import measure

RANKS = (2, 4, 8)
TOKENS = {"low_latency": (8, 32, 64, 128, 256), "normal": (256, 512, 1024, 2048, 4096)}
MEDIAN, P90 = 0.10, 0.20


def workloads(count, seed):
    """Yields the workloads in order of `ep`, so that they can share rank processes."""
    rng = np.random.default_rng(seed)
    for idx in range(count):
        mode, skew = list(TOKENS)[idx % 2], float(rng.choice([0, 0, 0.5, 1.0]))
        yield {
            "mode": mode,
            "ep": RANKS[idx * len(RANKS) // count],
            "tokens": int(rng.choice(TOKENS[mode])),
            "hidden": int(rng.choice([2048, 4096, 5120, 7168])),
            "experts": int(rng.choice([64, 128])),
            "topk": int(rng.choice([2, 4, 6, 8])),
            "dispatch_dtype": str(rng.choice(["fp8", "bf16"])),
            "seed": idx,
        } | ({"routing": "skewed", "skew": skew} if skew else {})


def trial_of(workload, machine):
    trial = build_trial.build_trial(map_to_machine(Scenario.parse({"workload": workload}), machine), machine)
    return trial.model_copy(update={"qp_check": None, "check_again": False, "num_warmups": 5, "num_repeats": 25})


def report(shapes, trials, results, machine, calibration):
    """Prints a row per shape, and returns whether the errors are within the bounds."""
    print("mode         ep tokens hidden topk skew dtype  dispatch_us predicted  combine_us predicted")
    errors = []
    for shape, trial, result in zip(shapes, trials, results, strict=True):
        row = "{mode:11} {ep:3} {tokens:6} {hidden:6} {topk:4} {0:4} {dispatch_dtype:5}".format(
            shape.get("skew", 0), **shape
        )
        if result.outcome != "ok":
            print(row, f"{result.outcome}: {result.findings[0].message}")
            return False
        for name, phase in time_formula.predict(trial, machine, calibration).items():
            errors.append(phase.time_us / result.phases[name].time_us - 1)
            row += f" {result.phases[name].time_us:12.1f} {errors[-1]:+8.0%}"
        print(row)
    median, p90, worst = np.percentile(np.abs(errors), [50, 90, 100])
    print(f"\n{len(shapes)} shapes, {len(errors)} times: median error {median:.1%}, p90 {p90:.1%}, worst {worst:.1%}")
    return median <= MEDIAN and p90 <= P90


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", type=int, default=48)
    parser.add_argument("--seed", type=int, default=1, help="the formula's form was chosen on 0")
    args = parser.parse_args()
    shapes = list(workloads(args.shapes, args.seed))
    try:
        machine = detect().first_gpu()
        calibration = microbenchmarks.load(machine) or microbenchmarks.calibrate(machine)
        trials = [trial_of(shape, machine) for shape in shapes]
        results = measure(trials, machine)
    except UnavailableError as error:
        print(error, file=sys.stderr)
        return 3
    print(f"One {machine.gpu_name}")
    return 0 if report(shapes, trials, results, machine, calibration) else 1


if __name__ == "__main__":
    sys.exit(main())
