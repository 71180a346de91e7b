"""Tests that programs written against a release keep working, and that files stored by a release keep opening."""

import json
from pathlib import Path

import jsonschema
import pytest

import epsim
from epsim._util import shipped_paths
from epsim._util.toml_and_json import read_table
from epsim.backends.case_runner import CaseRunner
from epsim.backends.gpu.microbenchmarks import GpuCalibration
from epsim.formats.calibration import Calibration
from epsim.formats.scenario_lookup_and_paths import shipped_scenarios
from tests.helpers import run
from tests.promises.schemas import SCHEMA_FOLDER, build_schemas
from tests.promises.surface import RELEASED, list_public_names

SAMPLES = Path(__file__).with_name("format1")


def test_every_released_name_is_still_there_and_every_new_one_is_listed():
    released, present = set(RELEASED.read_text().splitlines()), set(list_public_names())
    assert released - present == set(), "users' programs rely on these names"
    assert present - released == set(), "run `make generated` if these names are to stay public in every later release"


def test_the_published_schemas_match_the_models():
    published = {path.stem: json.loads(path.read_text()) for path in SCHEMA_FOLDER.iterdir()}
    assert published == build_schemas(), "run `make generated`"


@pytest.mark.parametrize(
    ("kind", "paths"),
    {
        "scenario": [*shipped_scenarios().values(), *SAMPLES.glob("scenario.*")],
        "topology": [*shipped_paths.TOPOLOGIES.glob("*.toml"), *SAMPLES.glob("topology-*")],
        "gpu": [*shipped_paths.TOPOLOGIES.glob("parts/gpus/*"), SAMPLES / "gpu.toml"],
        "calibration": [shipped_paths.CALIBRATION, SAMPLES / "calibration.json"],
        "gpu-calibration": [SAMPLES / "gpu-calibration.json"],
        "result": [*SAMPLES.glob("result-*")],
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_accepts_real_files_and_rejects_a_mistyped_key(kind, paths):
    validator = jsonschema.Draft202012Validator(json.loads((SCHEMA_FOLDER / f"{kind}.json").read_text()))
    for path in paths:
        validator.validate(read_table(path))
    assert not validator.is_valid(read_table(paths[0]) | {"fromat": 1})


@pytest.mark.parametrize("name", ["scenario.toml", "scenario.json"])
def test_a_stored_scenario_meets_its_expectations(name):
    suite = CaseRunner(epsim.load(SAMPLES / name), "sim")
    assert [suite.unmet(case) for case in suite.chosen] == [[]] * len(suite.chosen)


@pytest.mark.parametrize(("name", "num_gpus", "num_nics"), [("preset", 2, 2), ("wiring", 2, 2), ("host", 4, 2)])
def test_a_stored_topology_has_its_devices(name, num_gpus, num_nics):
    path = SAMPLES / f"topology-{name}.toml"
    kinds = [kind for _, kind in epsim.cluster_graph(path).nodes(data="kind")]
    assert (kinds.count("gpu"), kinds.count("nic")) == (num_gpus, num_nics)
    assert run(topology=path, library="nccl", ep=2, tokens=4).outcome == "ok"


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("calibration", Calibration),
        ("gpu-calibration", GpuCalibration),
        ("result-ok", epsim.Result),
        ("result-hang", epsim.Result),
    ],
)
def test_a_stored_calibration_or_result_loads_without_losing_a_value(name, model):
    text = (SAMPLES / f"{name}.json").read_text()
    assert model.model_validate_json(text).model_dump(mode="json", exclude_unset=True) == json.loads(text)
