"""The `FrameworkDeployment` class, in which a framework records what one launch line would do on one cluster."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from epsim._util.units_and_rounding import ceil_div
from epsim.formats.result import Finding, Severity
from epsim.job.job import AnyJob
from epsim.job.topology.part_catalogue import Gpu
from epsim.job.workload.model_presets import MoeModel
from epsim.libraries.frameworks.settings import FlagsT, VariablesT

ScenarioKeys = dict[str, Any]
"""A scenario's values by dotted key."""
CheckpointFormat = Literal["bf16", "fp8", "nvfp4", "4-bit"]


class LaunchHardware(NamedTuple):
    """What a framework can see of the cluster."""

    gpu: Gpu
    gpus_per_node: int
    nodes: int | None
    has_multi_node_nvlink: bool
    is_assumed: bool
    """Whether the user named no topology, so that the launch line cannot contradict it."""


@dataclass
class PhaseCalls:
    """The dispatch and combine of prefill, of decode or of training."""

    keys: ScenarioKeys
    fixes: Mapping[str, str] = field(default_factory=dict)
    """For the ids of the library's findings, the fix as the framework's user would type it."""
    findings: list[Finding] = field(default_factory=list)

    @property
    def possible_libraries(self) -> list[str]:
        """The library, and any other that can be installed under its name."""
        name = self.keys["stack.library"]
        return [name, "uccl-ep"] if name == "deepep-v1" else [name]


@dataclass(kw_only=True)
class FrameworkDeployment(Generic[FlagsT, VariablesT]):
    """One launch line on one cluster. A framework reads the first group of fields, and fills in the second."""

    flags: FlagsT
    variables: VariablesT
    env: Mapping[str, str]
    """The variables that are known to be set."""
    version: Version
    hardware: LaunchHardware
    model: MoeModel | None
    """It is None if epsim does not know the model. What depends on the model is then left out."""
    checkpoint_format: CheckpointFormat
    is_logged: bool
    """Whether the flags are those that the framework printed, after it had filled in and changed some."""
    sees_environment: bool
    """Whether the input shows all variables. A log does not, nor a script that sources another."""
    sees_nodes: bool
    """Whether the input shows on how many nodes the command runs."""
    offloads_weights: bool
    """Whether a flag keeps some of the weights in host memory."""
    build_job: Callable[[ScenarioKeys], AnyJob]

    keys: ScenarioKeys = field(default_factory=dict)
    """What all phases have in common."""
    phases: dict[str, PhaseCalls] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    """What concerns the whole server. With a fatal one, it does not start."""
    assumed: list[str] = field(default_factory=list)
    other_backend: str = ""
    """How to choose a library that runs anywhere, for a failure that no setting mends."""
    names_library: bool = True
    """Whether the launch line alone decides the library, and not the hardware or what is installed."""
    not_modelled: str = ""
    """Why there are no phases, if there are none."""
    why_not_loaded: str = ""
    """Why the model is unlikely to load, if it is."""

    def has_version(self, versions: str) -> bool:
        return SpecifierSet(versions).contains(self.version, prereleases=True)

    def is_set(self, variable: str) -> bool:
        return variable in self.env

    def report(self, severity: Severity, id: str, message: str, *, fix: str, signature: str = "") -> None:
        self.findings.append(Finding(id=id, severity=severity, message=message, fix=fix, signature=signature))

    def refuse(self, id: str, message: str, *, fix: str, signature: str = "") -> None:
        """Records a check of the framework's own that stops it."""
        self.report("fatal", id, message, fix=fix, signature=signature)

    def leave_unset(self, variable: str, default: object) -> None:
        """States a library's own default, where epsim would otherwise choose a value that works."""
        if self.sees_environment and not self.is_set(variable):
            self.keys[f"stack.env.{variable}"] = str(default)

    def token_limit(self, variable: str, default: int, needed: int) -> int:
        """Returns the tokens per rank that `variable` sizes the buffers for.

        If the input cannot show the variable, it is taken to be large enough, and a warning says how large that is.
        """
        if self.is_set(variable):
            return int(getattr(self.variables, variable))
        if self.sees_environment or needed <= default:
            return default
        message = (
            f"a rank dispatches up to {needed:,} tokens, and the default of {variable} is {default:,}. This input does "
            "not show whether that variable is set, so the prediction assumes that it is large enough"
        )
        self.report("warning", "token-limit-unseen", message, fix=f"Check that {variable} is at least {needed}.")
        return needed

    def spread_ranks(self, *, ep: int, world: int, nodes: int | None, fix: Callable[[int], str]) -> None:
        """Places an EP group of consecutive ranks, out of `world` ranks on `nodes` nodes.

        If `nodes` is None, each node is filled. `fix` says how to launch on a given number of nodes.
        """
        hardware = self.hardware
        fewest_nodes = ceil_div(world, hardware.gpus_per_node)
        ranks_per_node = ceil_div(world, nodes) if nodes else hardware.gpus_per_node
        if ranks_per_node > hardware.gpus_per_node:
            message = f"it starts {ranks_per_node} ranks per node, and a node has {hardware.gpus_per_node} GPUs"
            severity: Severity = "warning" if hardware.is_assumed else "fatal"
            self.report(severity, "too-few-gpus-per-node", message, fix=fix(fewest_nodes))
            ranks_per_node = hardware.gpus_per_node
        if hardware.nodes and (needed := ceil_div(world, ranks_per_node)) > hardware.nodes:
            message = f"its {world} ranks take {needed} nodes, and the topology has {hardware.nodes}"
            self.refuse("too-few-nodes", message, fix="Use fewer ranks, or set cluster.nodes.")
        self.keys["workload.ep"] = ep
        if ep > ranks_per_node:
            self.keys["cluster.nodes"] = max(ceil_div(ep, ranks_per_node), hardware.nodes or 0)
            if ranks_per_node < hardware.gpus_per_node:
                self.keys["cluster.gpus_per_node"] = ranks_per_node

    @property
    def ep(self) -> int:
        return int(self.keys["workload.ep"])

    @property
    def crosses_nodes(self) -> bool:
        return "cluster.nodes" in self.keys

    @property
    def local_experts(self) -> int | None:
        """The number of experts per rank with the redundant ones, or None if the model is not known."""
        redundant = self.keys.get("workload.redundant_experts", 0)
        return max((self.model.experts + redundant) // self.ep, 1) if self.model else None


AnyDeployment = FrameworkDeployment[Any, Any]
