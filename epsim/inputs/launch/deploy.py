"""Asks a framework what one launch line does on the user's cluster, with the user's model."""

from pathlib import Path

from packaging.version import Version

from epsim._util.errors import InputError
from epsim.formats.scenario import Scenario, Workload
from epsim.inputs.launch.checkpoint import find_format, find_model
from epsim.inputs.launch.framework_settings import FrameworkSettings
from epsim.inputs.resolve import resolve
from epsim.inputs.resolve.cluster import resolve_cluster
from epsim.inputs.resolve.workload import resolve_model
from epsim.job.job import AnyJob
from epsim.job.topology.cluster_layout import ClusterLayout
from epsim.libraries.frameworks.deployment import AnyDeployment, FrameworkDeployment, LaunchHardware, ScenarioKeys

ASSUMED_TOPOLOGY = "h200-ib"
_MODEL_SIZES = {"hidden", "experts", "topk"}


def deploy(settings: FrameworkSettings, version: str, stated: Scenario, folder: Path) -> AnyDeployment:
    """Returns what the launch line does in that version. `stated` holds what the user gave. Raises `InputError`."""
    command, framework = settings.command, settings.command.framework
    missing = settings.lifetimes_broken_in(version)
    ignored = [each for each in missing if each.setting in settings.variables]
    variables = {
        name: value for name, value in settings.variables.items() if all(name != each.setting for each in ignored)
    }
    try:
        flags = framework.flags.parse(settings.flags)
    except InputError as error:
        name, space, problem = str(error).partition(" ")
        raise InputError(f"{framework.spell(name)}{space}{problem}") from None
    names = [flags.model, *flags.served_model_name]
    model_name = stated.workload.model or find_model(names, folder)
    sizes = stated.workload.model_dump(include=_MODEL_SIZES, exclude_none=True)
    has_model = model_name or sizes.keys() == _MODEL_SIZES
    checkpoint_format, is_format_known = find_format(flags.quantization, names, model_name)

    def build_job(keys: ScenarioKeys) -> AnyJob:
        return resolve(with_topology(stated).override(deployment.keys | keys))

    deployment: AnyDeployment = FrameworkDeployment(
        flags=flags,
        variables=framework.variables.parse(variables),
        env={**settings.library_env, **variables},
        version=Version(version),
        hardware=_find_hardware(stated),
        model=resolve_model(Workload(model=model_name, **sizes), "normal") if has_model else None,
        checkpoint_format=checkpoint_format,
        is_logged=command.is_logged,
        sees_environment=command.sees_environment,
        sees_nodes=command.sees_nodes,
        offloads_weights=command.offloads_weights,
        build_job=build_job,
        keys={f"stack.env.{name}": value for name, value in settings.library_env.items()},
        findings=list(settings.findings),
        assumed=list(command.assumed),
    )
    if model_name:
        deployment.keys["workload.model"] = model_name
    if model_name and not is_format_known:
        deployment.assumed.append(f"the experts' weights are {checkpoint_format}, going by the model's name")
    for lifetime in () if command.is_logged else missing:
        setting = " ".join([framework.spell(lifetime.setting.partition("=")[0]), *lifetime.setting.split("=")[1:]])
        fix = f"Use {lifetime.otherwise}."
        if lifetime in ignored:
            deployment.report("warning", "variable-ignored", f"{framework.title} {version} ignores {setting}", fix=fix)
        else:
            deployment.refuse("flag-not-in-version", f"{framework.title} {version} does not accept {setting}", fix=fix)
    framework.deploy(deployment)
    return deployment


def with_topology(stated: Scenario) -> Scenario:
    return stated.override({"cluster.topology": ASSUMED_TOPOLOGY}) if stated.cluster.topology is None else stated


def _find_hardware(stated: Scenario) -> LaunchHardware:
    layout = resolve_cluster(with_topology(stated).cluster)
    if not isinstance(layout, ClusterLayout):
        raise InputError("a launch line needs a topology of identical nodes, and this one lists its devices")
    is_assumed = stated.cluster.topology is None
    return LaunchHardware(
        layout.gpu, layout.gpus_per_node, layout.nodes, layout.nodes_per_nvlink_domain > 1, is_assumed
    )
