"""Appends every GPU result and its scenario to `measurements.jsonl` in the cache, one JSON object per line."""

import json
from datetime import UTC, datetime
from pathlib import Path

from epsim._util.cache_dir import cache_dir, lock_cache_folder
from epsim.formats.result import Result
from epsim.formats.scenario import Scenario


def path() -> Path:
    return cache_dir() / "measurements.jsonl"


def append(scenario: Scenario, result: Result) -> None:
    entry = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "scenario": scenario.model_dump(exclude_unset=True),
        "result": result.model_dump(mode="json"),
    }
    with lock_cache_folder(cache_dir()), path().open("a", encoding="utf-8") as log:
        print(json.dumps(entry, default=str), file=log)  # A topology may be a graph.
