"""What both backends take: a scenario with nothing left out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

from packaging.version import Version

from epsim._util.errors import InputError
from epsim.formats.calibration import Calibration, shipped_calibration
from epsim.formats.result import Finding
from epsim.formats.scenario import Scenario
from epsim.formats.validation import StrictModel
from epsim.job.constants import Constant
from epsim.job.topology.rank_placement import Topology
from epsim.job.workload.shape import WorkloadShape
from epsim.job.workload.token_routing import Routing, route

OptionsT = TypeVar("OptionsT", bound=StrictModel)
FeaturesT = TypeVar("FeaturesT", bound=StrictModel)


@dataclass(frozen=True, kw_only=True)
class Software:
    library: str
    version: Version
    nvshmem: Version
    nccl: Version
    env: Mapping[str, str]

    def switch(self, variable: str, *, default: bool = False) -> bool:
        """An on-off environment variable."""
        value = self.env.get(variable, "").lower()
        return value not in ("0", "false", "no", "off") if value else default

    def number(self, variable: str, *, default: int) -> int:
        """A whole-number environment variable."""
        value = self.env.get(variable) or str(default)
        if not (value.isdecimal() and len(value) < 19):
            raise InputError(f"stack.env.{variable} = {value!r}: expected a whole number")
        return int(value)


@dataclass(frozen=True, kw_only=True)
class Job(Generic[OptionsT, FeaturesT]):
    topology: Topology
    workload: WorkloadShape
    stack: Software
    options: OptionsT
    features: FeaturesT
    stated: Scenario
    warnings: tuple[Finding, ...] = ()
    calibration: Calibration = field(default_factory=shipped_calibration)
    constants_used: dict[str, Constant] = field(default_factory=dict, init=False)
    """Those that have been asked for, which are the ones that a fit must try."""

    @property
    def routing(self) -> Routing:
        return route(self.workload)

    def constant(self, constant: Constant) -> float:
        constant = constant.on(self.topology.gpu.family)
        self.constants_used[constant.name] = constant
        return self.calibration.constants.get(constant.name, constant.initial)

    # With these a library chooses what a careful operator would. What the scenario states always stands.

    def fill_options(self, **defaults: object) -> Self:
        return replace(self, options=self.options.fill_in(**defaults))

    def fill_features(self, **defaults: object) -> Self:
        return replace(self, features=self.features.fill_in(**defaults))

    def fill_env(self, **defaults: str) -> Self:
        return replace(self, stack=replace(self.stack, env=defaults | dict(self.stack.env)))

    def fill_dtype(self, default: str) -> Self:
        dtype = self.stated.workload.dispatch_dtype or default
        return replace(self, workload=replace(self.workload, dispatch_dtype=dtype))


AnyJob = Job[Any, Any]
