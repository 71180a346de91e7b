"""Runs the installed DeepEP V1 on settings near its limits, and checks that epsim's rules predict every outcome.

python benchmarks/deepep_limits.py --seed 0 --out limits.csv

All ranks share one GPU with at least 128 SMs. `deepep_limit_settings.py` draws the settings.
"""

import argparse
import csv
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from deepep_limit_settings import GROUPS, Draw, draw_group

import epsim
from epsim.formats.result import failure_cause

Row = dict[str, Any]

WORKLOAD_KEYS = {"ep", "mode", "tokens", "max_tokens", "hidden", "experts", "topk", "dispatch_dtype", "cached_handle"}
DRY_RUN_STACK = {
    "stack.version": "1.2.1",
    "stack.features.low_latency_timeout": True,
    "stack.features.has_use_fabric": True,
    "stack.features.has_hidden_3072": True,
}
"""DeepEP 567632d. A real run takes these from the installed package."""


def scenario_of(draw: Draw, routing_seed: int) -> epsim.Scenario:
    keys = {
        f"workload.{name}" if name in WORKLOAD_KEYS else f"stack.options.{name}": value
        for name, value in draw.settings.items()
    }
    if draw.settings["mode"] == "low_latency":
        keys["stack.env.NVSHMEM_QP_DEPTH"] = "1024"
    if gpus := GROUPS[draw.group].gpus_per_node:
        keys |= {"cluster.gpus_per_node": gpus, "cluster.nics_per_node": gpus}
    tables = {"cluster": {"topology": "h100-ib"}, "stack": {"library": "deepep-v1"}, "workload": {"seed": routing_seed}}
    return epsim.Scenario.parse(tables).override(keys)


def first_signature(result: epsim.Result) -> str:
    return result.findings[0].signature if failure_cause(result) else ""


def row_of(draw: Draw, predicted: epsim.Result, observed: epsim.Result | None = None) -> Row:
    row = {
        "group": draw.group,
        "limit": draw.limit,
        "side": "beyond" if draw.beyond else "within",
        "settings": json.dumps(draw.settings),
        "predicted": predicted.outcome,
        "rule": failure_cause(predicted) or "",
        "predicted_line": first_signature(predicted),
    }
    if observed is None:
        return row
    return row | {
        "observed": observed.outcome,
        "observed_line": first_signature(observed),
        "agrees": observed.agrees is True,
        "disagreements": "; ".join(observed.disagreements),
    }


def run(draws: list[Draw], *, dry_run: bool) -> list[Row]:
    """Returns a row per setting."""
    scenarios = [scenario_of(draw, index) for index, draw in enumerate(draws)]
    if dry_run:
        return [row_of(d, epsim.run(s.override(DRY_RUN_STACK))) for d, s in zip(draws, scenarios, strict=True)]
    from epsim.backends.run_and_compare import run_and_compare_all

    results = run_and_compare_all(scenarios, kernels="installed", timed=False)
    return [row_of(draw, result.predicted, result) for draw, result in zip(draws, results, strict=True)]


def print_counts(rows: list[Row], column: str) -> None:
    print(f"\n{column:34} settings  refused  disagree")
    for value, count in Counter(row[column] for row in rows).items():
        chosen = [row for row in rows if row[column] == value]
        refused = sum(row.get("observed", row["predicted"]) != "ok" for row in chosen)
        disagree = sum(not row["agrees"] for row in chosen) if "agrees" in chosen[0] else "-"
        print(f"{value or '(none broken)':34} {count:8} {refused:8} {disagree:>9}")


def report(rows: list[Row]) -> int:
    """Prints the counts and every disagreement, and returns the exit status."""
    print_counts(rows, "group")
    print_counts(rows, "rule")
    if "agrees" not in rows[0]:
        print(f"\n{len(rows)} settings were predicted, and none was run.")
        return 0
    disagreeing = [row for row in rows if not row["agrees"]]
    for row in disagreeing:
        print(
            "\n{group}, {side} {limit}: {disagreements}\n  settings:  {settings}\n"
            "  predicted: {predicted} {rule} {predicted_line}\n  observed:  {observed} {observed_line}".format(**row)
        )
    print(f"\nDeepEP agrees with the rules on {len(rows) - len(disagreeing)} of {len(rows)} settings.")
    return 1 if disagreeing else 0


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--group", action="append", choices=GROUPS, help="run only this group; may be repeated")
    parser.add_argument("--dry-run", action="store_true", help="only predict, which needs no GPU")
    parser.add_argument("--out", type=Path, help="write a row per setting to this CSV file")
    args = parser.parse_args(argv)
    if args.out and not args.out.parent.is_dir():
        parser.error(f"--out: the folder {args.out.parent} does not exist")
    rows = []
    for name in dict.fromkeys(args.group or GROUPS):
        try:
            rows += run(draw_group(name, args.seed), dry_run=args.dry_run)
        except epsim.UnavailableError as error:
            print(f"The group {name} cannot run here: {error}", file=sys.stderr)
            return 3
        print(f"{name} is done.", file=sys.stderr)
        if args.out:  # The file is written after each group, so that an interrupted sweep keeps its finished groups.
            with args.out.open("w", newline="") as file:
                writer = csv.DictWriter(file, rows[0])
                writer.writeheader()
                writer.writerows(rows)
    return report(rows)


if __name__ == "__main__":
    sys.exit(main())
