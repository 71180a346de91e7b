"""Lists everything that a user's program can rely on, in the form of the lines of `released.txt`."""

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
from epsim.report.list_shipped import catalogue_json
from tests.inputs.readers import samples
from tests.promises.schemas import build_schemas

RELEASED = Path(__file__).with_name("released.txt")

_SMALL_RUN = "--topology h100-ib --model deepseek-v3 --ep 8 --tokens 8"
# In these commands, `{}` stands for the folder that holds the input files.
_COMMANDS = {
    "run": f"run {_SMALL_RUN}",
    "run-cases": "run demo/doorbell_hang",
    "explore": "explore demo/doorbell_hang --case with_the_fix --schedules 1",
    "plan": (
        f"plan {_SMALL_RUN} --library deepep-v1 --mode low_latency --attention-us 9 --expert-us 9 --price h100-ib=1"
    ),
    "plan-demand": (
        "plan --model qwen3-30b-a3b --topology h100-ib --library nccl-agrs --ep 8 --max-batch 2 --target-ms 99"
        " --requests-per-s 1 --input-tokens 9999 --output-tokens 9 --ttft-ms 9999 --gpus 16 --price 1"
    ),
    "validate-kernels": "validate {}/kernels.csv",
    "validate-steps": "validate {}/steps.csv",
    "sweep": f"sweep {_SMALL_RUN} --vary workload.skew=0 --over workload.seed=0",
    "validate": "validate {}/times.csv",
    "inspect-topology": "inspect {}/topo.txt",
    "inspect-model": "inspect {}/config.json",
    "diagnose": "diagnose {}/failed.log",
    "probe": "probe --root {}",
    "list": "list",
}
_INPUT_FILES = {
    "times.csv": samples.MEASUREMENTS,
    "kernels.csv": "op,gpu,dtype,batch,n,k\ngemm,h100,fp8,1,64,64\n",
    "steps.csv": "model,phase,topology,ep,library,tokens,context\nmixtral,decode,h100-ib,2,nccl,1,9\n",
    "topo.txt": samples.hgx(),
    "config.json": samples.MODEL_CONFIG,
    "failed.log": samples.FAILURE_LOG,
}
# These constructors are not listed. Users receive such objects, and a pydantic model's keys are listed with its file.
_UNLISTED_CONSTRUCTORS = (Exception, BaseModel, epsim.protocol.World, epsim.protocol.Flags, epsim.protocol.QueuePairs)
# The keys inside these JSON objects depend on the input, so they are not listed.
_KEYED_BY_DATA = {"filled_in", "settings", "machine", "errors", "series_left_out", "teams_left_out", "held_out_errors"}


def list_public_names():
    """Returns the Python names, flags, file keys, library settings, rule ids, presets and JSON keys, sorted."""
    return sorted(
        {*_python_names(), *_commands_and_flags(), *_file_keys(), *_library_and_preset_names(), *_json_output_keys()}
    )


def _python_names():
    for module in (epsim, epsim.adapter, epsim.fabric, epsim.protocol):
        for name in module.__all__:
            yield from _name_and_parameters(f"python {module.__name__}.{name}", getattr(module, name))
    for owner, methods in (
        (epsim.Scenario, "parse cases override"),
        (epsim.protocol.World, "flags queue_pairs call_number"),
    ):
        for name in methods.split():
            yield from _name_and_parameters(f"python {owner.__name__}.{name}", getattr(owner, name))


def _name_and_parameters(name, value):
    """Yields the name, and for a callable each parameter, with its position if it can be passed by position."""
    yield name
    if inspect.isroutine(value) or (inspect.isclass(value) and not issubclass(value, _UNLISTED_CONSTRUCTORS)):
        for position, parameter in enumerate(inspect.signature(value).parameters.values()):
            suffix = f" at {position}" if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else ""
            if parameter.name != "self" and parameter.kind != parameter.VAR_KEYWORD:
                yield f"{name}({parameter.name}{suffix})"


def _commands_and_flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        yield from (f"command {name} {flag}" for each in command.params for flag in each.opts if flag[0] == "-")


def _file_keys():
    for kind, schema in build_schemas().items():
        for table, keys in {"": schema, **schema.get("$defs", {})}.items():
            yield from (f"file {kind} {table}.{key}" for key in keys.get("properties", ()))


def _library_and_preset_names():
    for name in libraries.names():
        library = libraries.find(name)
        yield from (f"library {name} options.{key}" for key in library.options.model_fields)
        yield from (f"library {name} features.{key}" for key in library.features.model_fields)
        yield from (f"library {name} rule {rule.id}" for rule in library.rules)
    catalogue = catalogue_json()
    yield from (f"preset {kind} {name}" for kind in ("topologies", "models") for name in catalogue[kind])


def _json_output_keys():
    with tempfile.TemporaryDirectory() as folder:
        for name, text in _INPUT_FILES.items():
            Path(folder, name).write_text(text)
        for name, command in _COMMANDS.items():
            arguments = [*(word.format(folder) for word in command.split()), "--json"]
            completed = CliRunner().invoke(app, arguments, env={"EPSIM_CACHE_DIR": folder}, catch_exceptions=False)
            document = json.loads(completed.stdout)
            if name == "plan-demand":  # Its other keys are those of any plan.
                document = {"recommendation": document["recommendation"]}
            # Below the top level, the keys of these two depend on the presets and on the host.
            keys = document if name in ("list", "probe") else _dotted_keys(document)
            yield from (f"json {name} {key}" for key in keys)


def _dotted_keys(value, prefix=""):
    if isinstance(value, list):
        for each in value:
            yield from _dotted_keys(each, prefix)
    elif isinstance(value, dict):
        for key, each in value.items():
            yield prefix + key
            if key not in _KEYED_BY_DATA:
                yield from _dotted_keys(each, f"{prefix}{key}.")
