"""Checks that a change leaves every answer as it was: the shipped scenarios, and each library on many clusters.

Run `python benchmarks/same_answers.py FILE` before the change, which writes the answers to FILE, and again after it,
which compares them. With a word after FILE, only the runs whose names hold that word are compared.
"""

import json
import math
import re
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import epsim
from epsim import libraries
from epsim._util.shipped_paths import SCENARIOS

RELATIVE_TOLERANCE = 1e-9
"""Adding the same numbers in another order changes their last digits."""
_LINE_NUMBER = re.compile(r"(?<=\.py):\d+")
CLUSTERS = [
    ("h100-ib", 8),
    ("h100-ib", 32),
    ("b200-ib", 128),
    ("nvl72", 64),
    ("nvl72", 128),
    ("aws-p5en", 16),
    ("l20-pcie", 16),
    ("mi300x-roce", 16),
]
WORKLOADS = [
    {"mode": "low_latency", "tokens": 96},
    {"mode": "low_latency", "tokens": 5, "routing": "skewed"},
    {"mode": "normal", "tokens": 600},
    {"mode": "low_latency", "tokens": 24, "calls": ["dispatch", "combine"] * 2},
]


def list_scenarios() -> Iterator[tuple[str, epsim.Scenario]]:
    for path in sorted(SCENARIOS.rglob("*.toml")):
        try:
            scenario = epsim.load(path)
        except epsim.InputError:  # The folder also holds topologies.
            continue
        for name, case in (scenario.cases() or {"": scenario}).items():
            yield f"{path.relative_to(SCENARIOS)} {name}", case
    for library, (topology, ep), workload in product(libraries.names(), CLUSTERS, WORKLOADS):
        if ep > 32 and "calls" in workload:
            continue
        shape = {"model": "deepseek-v3", "ep": ep} | workload
        scenario = epsim.Scenario(cluster={"topology": topology}, stack={"library": library}, workload=shape)
        yield f"{library} {topology} EP{ep} {workload}", scenario


def answer(scenario: epsim.Scenario) -> Any:
    try:
        return epsim.run(scenario).model_dump(mode="json")
    except (epsim.InputError, epsim.UnavailableError) as error:
        return str(error)


def find_differences(before: Any, after: Any, where: str) -> Iterator[str]:
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, dict) and isinstance(after, dict) and before.keys() == after.keys():
        for key in before:
            yield from find_differences(before[key], after[key], f"{where}.{key}")
    elif isinstance(before, float) and isinstance(after, float):
        if not math.isclose(before, after, rel_tol=RELATIVE_TOLERANCE):
            yield f"{where}: {before} became {after}"
    elif _LINE_NUMBER.sub("", str(before)) != _LINE_NUMBER.sub("", str(after)):
        yield f"{where}: {before!r:.300} became {after!r:.300}"


def main() -> None:
    path, word = Path(sys.argv[1]), "".join(sys.argv[2:])
    answers = {name: answer(scenario) for name, scenario in list_scenarios() if word in name}
    if not path.exists():
        path.write_text(json.dumps(answers))
        print(f"wrote {len(answers)} answers")
        return
    before = json.loads(path.read_text())
    changes = [list(find_differences(before.get(name), after, name)) for name, after in answers.items()]
    for lines in filter(None, changes):
        print("\n".join(lines[:3]))
    print(f"{changes.count([])} of {len(answers)} answers are the same")
    sys.exit(any(changes))


if __name__ == "__main__":
    main()
