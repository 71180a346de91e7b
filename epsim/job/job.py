"""The `Job`: a scenario whose files have been read and whose defaults have been chosen. Both backends run one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

from packaging.version import Version

from epsim._util.errors import InputError
from epsim.formats.calibration import Calibration, shipped_calibration
from epsim.formats.result import Finding
from epsim.formats.scenario import Scenario
from epsim.formats.validation import StrictModel
from epsim.job.time_model_constants import EFFICIENCY, MESSAGE_RATE_SHARE, NIC_EFFICIENCY, Constant
from epsim.job.topology.part_catalogue import nearest_key
from epsim.job.topology.rank_placement import Topology
from epsim.job.workload.shape import WorkloadShape
from epsim.job.workload.token_routing import TokenRouting, route_tokens

OptionsT = TypeVar("OptionsT", bound=StrictModel)
FeaturesT = TypeVar("FeaturesT", bound=StrictModel)


@dataclass(frozen=True, kw_only=True)
class SoftwareStack:
    """The library, the versions and the environment variables that a job runs with."""

    library: str
    version: Version
    """The library version that is modelled, which is the newest known one that is not later than the scenario's."""
    nvshmem: Version
    nccl: Version
    env: Mapping[str, str]

    def env_flag(self, variable: str, *, default: bool = False) -> bool:
        """Reads an environment variable as a boolean. Any value but 0, false, no and off is true."""
        value = self.env.get(variable, "").lower()
        return value not in ("0", "false", "no", "off") if value else default

    def env_int(self, variable: str, *, default: int) -> int:
        """Reads an environment variable as a non-negative integer. Raises `InputError` if it is anything else."""
        value = self.env.get(variable) or str(default)
        if not (value.isdecimal() and len(value) < 19):  # Up to 18 digits always fit in an int64.
            raise InputError(f"stack.env.{variable} = {value!r}: expected a whole number")
        return int(value)

    # A user's protocol may call these by their released names.
    switch = env_flag
    number = env_int


@dataclass(frozen=True, kw_only=True)
class Job(Generic[OptionsT, FeaturesT]):
    """Everything that a run needs. Rules, libraries' programs and users' protocols all read it.

    A library sets its defaults with the `fill_` methods. Each returns a copy, and none changes a value that the
    scenario gives.
    """

    topology: Topology
    """The cluster, with the ranks placed on its GPUs."""
    workload: WorkloadShape
    """The sizes of the model and the batch, and the settings of the token routing."""
    stack: SoftwareStack
    """The library's name, the versions and the environment variables."""
    options: OptionsT
    """The arguments that the application passes to the library."""
    features: FeaturesT
    """The library's build switches and upstream fixes."""
    stated: Scenario
    """The scenario as the user wrote it, without the defaults that were chosen for it."""
    warnings: tuple[Finding, ...] = ()
    """The findings that arose while the scenario was resolved, such as an environment variable that is ignored."""
    calibration: Calibration = field(default_factory=shipped_calibration)
    """The fitted values that `constant` returns."""
    may_share_gpu: bool = False
    """Whether ranks may share a GPU even if the library refuses that, because the GPU backend works around it."""
    constants_used: dict[str, Constant] = field(default_factory=dict, init=False)
    """The constants that have been read through `constant`, by name. A fit needs to vary only these."""

    @property
    def routing(self) -> TokenRouting:
        """The experts that each token selects, and the copies of tokens that must be sent."""
        return route_tokens(self.workload)

    def constant(self, constant: Constant) -> float:
        """Returns the constant's fitted value for this GPU family, or its initial estimate if it was not fitted."""
        constant = constant.on(self.topology.gpu.family)
        self.constants_used[constant.name] = constant
        return self.calibration.constants.get(constant.name, constant.initial)

    def efficiency_constant(self, link_kind: str) -> Constant:
        """Returns the constant that holds the payload share of one kind of link's nominal rate."""
        if link_kind == "network" and (family := self._nic_family):
            return NIC_EFFICIENCY.on(family)
        return EFFICIENCY[link_kind].on(self.topology.gpu.family)

    @property
    def nic_messages_per_us(self) -> float | None:
        """The message rate of one NIC, or None if that is never the limit."""
        topology, listed = self.topology, self.topology.network.million_messages_s
        if topology.hosts.nic_million_messages_s or not (family := self._nic_family):
            return topology.hosts.nic_million_messages_s
        return listed[nearest_key(listed, topology.nic_gbit)] * self.constant(MESSAGE_RATE_SHARE.on(family))

    @property
    def _nic_family(self) -> str | None:
        """A name such as `efa200`, if the network's NICs have constants of their own."""
        topology, listed = self.topology, self.topology.network.million_messages_s
        return (
            f"{topology.network_name}{nearest_key(listed, topology.nic_gbit)}" if listed and topology.nic_gbit else None
        )

    def using_paths(self, **changes: Any) -> Self:
        """Returns the job with these fields of its topology's `PathChoice` changed."""
        return replace(self, topology=self.topology.using(**changes))

    def fill_options(self, **defaults: object) -> Self:
        return replace(self, options=self.options.fill_in(**defaults))

    def fill_features(self, **defaults: object) -> Self:
        return replace(self, features=self.features.fill_in(**defaults))

    def fill_env(self, **defaults: str) -> Self:
        return replace(self, stack=replace(self.stack, env=defaults | dict(self.stack.env)))

    def fill_nccl(self, oldest: Version) -> Self:
        """Raises NCCL's version to `oldest`, unless the scenario chooses one."""
        if self.stated.stack.nccl or self.stated.stack.torch:
            return self
        return replace(self, stack=replace(self.stack, nccl=max(self.stack.nccl, oldest)))

    def fill_dtype(self, default: str) -> Self:
        dtype = self.stated.workload.dispatch_dtype or default
        return replace(self, workload=replace(self.workload, dispatch_dtype=dtype))


AnyJob = Job[Any, Any]
"""A job of any library."""
