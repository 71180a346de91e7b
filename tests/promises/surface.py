"""Everything that a user's program can rely on, a line each."""

import inspect
import json
import tempfile
from pathlib import Path

import typer
from pydantic import BaseModel
from typer.testing import CliRunner

import epsim
from epsim import libraries
from epsim.cli import app
from epsim.report.catalogue import catalogue
from tests.inputs.readers import samples
from tests.promises.schemas import schemas

RELEASED = Path(__file__).with_name("released.txt")

_SMALL = "--topology h100-ib --model deepseek-v3 --ep 8 --tokens 8"
_COMMANDS = {
    "run": f"run {_SMALL}",
    "run-cases": "run demo/doorbell_hang",
    "explore": "explore demo/doorbell_hang --case with_the_fix --schedules 1",
    "plan": f"plan {_SMALL} --library deepep-v1 --mode low_latency --attention-us 9 --expert-us 9 --price h100-ib=1",
    "sweep": f"sweep {_SMALL} --vary workload.skew=0 --over workload.seed=0",
    "validate": "validate {}/times.csv",
    "inspect-topology": "inspect {}/topo.txt",
    "inspect-model": "inspect {}/config.json",
    "diagnose": "diagnose {}/failed.log",
    "probe": "probe --root {}",
    "list": "list",
}
_FILES = {
    "times.csv": samples.MEASUREMENTS,
    "topo.txt": samples.hgx(),
    "config.json": samples.MODEL_CONFIG,
    "failed.log": samples.FAILURE_LOG,
}
# Users are given these, and a model's keys are listed with its file.
_NOT_CALLED = (Exception, BaseModel, epsim.protocol.World, epsim.protocol.Flags, epsim.protocol.QueuePairs)
_KEYED_BY_DATA = {"filled_in", "settings", "machine", "errors", "series_left_out", "teams_left_out"}


def surface():
    return sorted({*_python(), *_flags(), *_file_keys(), *_library_keys(), *_json_keys()})


def _python():
    for module in (epsim, epsim.fabric, epsim.protocol):
        for name in module.__all__:
            yield from _callable(f"python {module.__name__}.{name}", getattr(module, name))
    for owner, methods in ((epsim.Scenario, "parse cases override"), (epsim.protocol.World, "flags queue_pairs")):
        for name in methods.split():
            yield from _callable(f"python {owner.__name__}.{name}", getattr(owner, name))


def _callable(name, value):
    yield name
    if inspect.isroutine(value) or (inspect.isclass(value) and not issubclass(value, _NOT_CALLED)):
        for position, parameter in enumerate(inspect.signature(value).parameters.values()):
            place = f" at {position}" * (parameter.kind == parameter.POSITIONAL_OR_KEYWORD)
            if parameter.name != "self" and parameter.kind != parameter.VAR_KEYWORD:
                yield f"{name}({parameter.name}{place})"


def _flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        yield from (f"command {name} {flag}" for each in command.params for flag in each.opts if flag[0] == "-")


def _file_keys():
    for kind, schema in schemas().items():
        for table, keys in {"": schema, **schema.get("$defs", {})}.items():
            yield from (f"file {kind} {table}.{key}" for key in keys.get("properties", ()))


def _library_keys():
    for name in libraries.names():
        library = libraries.find(name)
        yield from (f"library {name} options.{key}" for key in library.options.model_fields)
        yield from (f"library {name} features.{key}" for key in library.features.model_fields)
        yield from (f"library {name} rule {rule.id}" for rule in library.rules)
    yield from (f"preset {kind} {name}" for kind in ("topologies", "models") for name in catalogue()[kind])


def _json_keys():
    with tempfile.TemporaryDirectory() as folder:
        for name, text in _FILES.items():
            Path(folder, name).write_text(text)
        for name, command in _COMMANDS.items():
            arguments = [*(word.format(folder) for word in command.split()), "--json"]
            done = CliRunner().invoke(app, arguments, env={"EPSIM_CACHE_DIR": folder}, catch_exceptions=False)
            document = json.loads(done.stdout)
            # What these two hold depends on the presets and on the host.
            keys = document if name in ("list", "probe") else _paths(document)
            yield from (f"json {name} {key}" for key in keys)


def _paths(value, prefix=""):
    if isinstance(value, list):
        for each in value:
            yield from _paths(each, prefix)
    elif isinstance(value, dict):
        for key, each in value.items():
            yield prefix + key
            if key not in _KEYED_BY_DATA:
                yield from _paths(each, f"{prefix}{key}.")
