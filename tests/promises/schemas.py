"""Builds the JSON schemas of the stored formats from the pydantic models that read them."""

from pathlib import Path

from pydantic import Field, create_model

from epsim.backends.gpu.microbenchmarks import GpuCalibration
from epsim.formats.calibration import Calibration
from epsim.formats.result import Result
from epsim.formats.scenario import Scenario
from epsim.formats.validation import StrictModel
from epsim.job.topology.custom_wiring import CustomWiring
from epsim.job.topology.host_layout import HostClusterLayout
from epsim.job.topology.part_catalogue import Gpu

SCHEMA_FOLDER = Path(__file__).parents[2] / "docs" / "schemas"
# pydantic does not translate a bound that follows a validator to its JSON Schema keyword.
_BOUND_KEYWORDS = {"le": "maximum", "ge": "minimum", "gt": "exclusiveMinimum"}


def _clean_schema(part):
    """Renames pydantic's bounds to their JSON Schema keywords, and drops null values, at every depth."""
    if isinstance(part, list):
        return [_clean_schema(each) for each in part]
    if not isinstance(part, dict):
        return part
    bounds = {_BOUND_KEYWORDS[key]: value for key, value in part.items() if key in _BOUND_KEYWORDS}
    return {
        key: _clean_schema(value) for key, value in part.items() if key not in _BOUND_KEYWORDS and value is not None
    } | bounds


def _optional_fields(model):
    """Returns the model's fields as arguments for `create_model`, with none of them required."""
    return {name: (field.rebuild_annotation(), None) for name, field in model.model_fields.items()}


def _topology_file_model():
    """Returns a model of every form of topology file.

    A file may name a base preset and parts. They are resolved before validation, so epsim's own models lack those keys.
    """
    references = {"base": (str, None), "nic": (str, None), "gpu": (str | Gpu, None)}
    keys = _optional_fields(HostClusterLayout) | _optional_fields(CustomWiring) | references
    return create_model("Topology", __base__=StrictModel, __doc__="A topology file.", **keys)


def _scenario_file_model():
    """Returns a model of a scenario file, in which each case has a name and any of the scenario's own keys."""
    keys = {key: field for key, field in _optional_fields(Scenario).items() if key != "case"}
    case = create_model("Case", __base__=StrictModel, name=(str | int, ...), **keys)
    return create_model("Scenario", __base__=Scenario, __doc__=Scenario.__doc__, case=(tuple[case, ...], Field(())))


def build_schemas():
    """Returns each schema, keyed by the name of its file in `docs/schemas/`."""
    models = {
        "scenario": _scenario_file_model(),
        "topology": _topology_file_model(),
        "gpu": Gpu,
        "calibration": Calibration,
        "gpu-calibration": GpuCalibration,
        "result": Result,
    }
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {name: dialect | _clean_schema(model.model_json_schema()) for name, model in models.items()}
