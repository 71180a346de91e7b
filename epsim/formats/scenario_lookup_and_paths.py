"""Finds scenario files by name, and the files that a scenario refers to."""

from pathlib import Path
from typing import Any

from epsim._util import shipped_paths
from epsim._util.errors import InputError, did_you_mean
from epsim._util.user_paths import path_exists

_KEYS_THAT_NAME_FILES = (
    "calibration",
    "cluster.topology",
    "cluster.gpu",
    "workload.model",
    "workload.expert_load",
    "workload.placement",
)


def shipped_scenarios() -> dict[str, Path]:
    """Returns the path of each shipped scenario, keyed by a name such as `doorbell/nccl_versions`."""
    paths = sorted(shipped_paths.SCENARIOS.glob("*/*.toml"))
    return {f"{path.parent.name}/{path.stem}": path for path in paths}


def find_scenario(name: str) -> Path:
    """Returns the user's file of that name, or else the shipped scenario of that name.

    The folder may be left out of a shipped scenario's name. Raises `InputError` unless exactly one scenario matches.
    """
    if path_exists(Path(name)) and not Path(name).is_dir():
        return Path(name)
    shipped = shipped_scenarios()
    normalized = name.lower().replace("-", "_").removesuffix(".toml").strip("/").removeprefix("scenarios/")
    matches = [full_name for full_name in shipped if normalized in (full_name, *full_name.split("/"))]
    if len(matches) == 1:
        return shipped[matches[0]]
    hint = f"Name one of: {', '.join(matches)}." if matches else did_you_mean(normalized, shipped)
    raise InputError(f"{name!r} is neither a file nor the name of one shipped scenario. {hint}")


def resolve_relative_paths(scenario_table: dict[str, Any], folder: Path) -> None:
    """Makes the file names in a scenario and its cases absolute, in place, if the files exist under `folder`.

    A name with no dot or slash is left alone, so that a file cannot hide a preset. The table is not yet validated, so
    any value in it may have the wrong type.
    """
    cases = scenario_table.get("case")
    for scenario_or_case in (scenario_table, *(cases if isinstance(cases, list) else ())):
        if isinstance(scenario_or_case, dict):
            for section, _, key in (dotted.rpartition(".") for dotted in _KEYS_THAT_NAME_FILES):
                table = scenario_or_case.get(section) if section else scenario_or_case
                if isinstance(table, dict) and _is_file_under(table.get(key), folder):
                    table[key] = str((folder / table[key]).resolve())


def _is_file_under(name: object, folder: Path) -> bool:
    return isinstance(name, str) and ("." in name or "/" in name) and path_exists(folder / name)
