"""JSON schemas of the stored formats, from the models that read them."""

from pathlib import Path

from pydantic import Field, create_model

from epsim.backends.gpu.microbenchmarks import GpuCalibration
from epsim.formats.calibration import Calibration
from epsim.formats.result import Result
from epsim.formats.scenario import Scenario
from epsim.formats.validation import StrictModel
from epsim.job.topology.custom_wiring import Wiring
from epsim.job.topology.host_layout import HostLayout
from epsim.job.topology.part_catalogue import Gpu

FOLDER = Path(__file__).parents[2] / "docs" / "schemas"
# pydantic leaves a bound that follows a validator under its own name.
_BOUNDS = {"le": "maximum", "ge": "minimum", "gt": "exclusiveMinimum"}


def _tidied(part):
    if isinstance(part, list):
        return [_tidied(each) for each in part]
    if not isinstance(part, dict):
        return part
    own = {_BOUNDS[key]: value for key, value in part.items() if key in _BOUNDS}
    return {key: _tidied(value) for key, value in part.items() if key not in _BOUNDS and value is not None} | own


def _optional(model):
    return {name: (field.rebuild_annotation(), None) for name, field in model.model_fields.items()}


def _topology_file():
    """A file names its parts and may change a preset, which is settled before the models see it."""
    named = {"base": (str, None), "nic": (str, None), "gpu": (str | Gpu, None)}
    keys = _optional(HostLayout) | _optional(Wiring) | named
    return create_model("Topology", __base__=StrictModel, __doc__="A topology file.", **keys)


def _scenario_file():
    """A case has the scenario's own keys, and a name."""
    keys = {key: field for key, field in _optional(Scenario).items() if key != "case"}
    case = create_model("Case", __base__=StrictModel, name=(str | int, ...), **keys)
    return create_model("Scenario", __base__=Scenario, __doc__=Scenario.__doc__, case=(tuple[case, ...], Field(())))


def schemas():
    models = {
        "scenario": _scenario_file(),
        "topology": _topology_file(),
        "gpu": Gpu,
        "calibration": Calibration,
        "gpu-calibration": GpuCalibration,
        "result": Result,
    }
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {name: dialect | _tidied(model.model_json_schema()) for name, model in models.items()}
