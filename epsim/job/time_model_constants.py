"""The constants of the time model. Each is declared beside the code that uses it, and fitted by `epsim calibrate`."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Literal

DECLARED: set[str] = set()
"""The names of all constants in the modules that have been imported."""
FOLLOWERS: dict[str, "Constant"] = {}
"""Those of them that follow a micro-benchmark, by name."""
LATER_TERMS: dict[str, "Constant"] = {}
"""Those of them whose `is_later_term` is set, by name."""

GpuCost = Literal["hbm_copy", "sm_copy", "load", "signal", "shared_launch"]
"""A cost that `epsim calibrate --backend gpu` measures."""


@dataclass(frozen=True)
class Constant:
    name: str
    meaning: str
    unit: str
    initial: float
    """The first estimate. A fit starts from it, and it is used as it is if no measurement depends on the constant."""
    bounds: tuple[float, float]
    _: KW_ONLY
    by_family: bool = False
    """Whether the constant has one value per family of GPUs, or of NICs."""
    family_initials: Mapping[str, float] = field(default_factory=dict)
    empirical: bool = False
    """Whether the constant is a regression term: a fitted delay or rate for what the engine does not simulate."""
    follows: GpuCost | None = None
    """The cost with which the constant scales from one GPU to another."""
    is_later_term: bool = False
    """Whether a calibration without a `range_model` has this cost inside its other constants, and must not add it."""

    def __post_init__(self) -> None:
        DECLARED.add(self.name)
        if self.is_later_term:
            LATER_TERMS[self.name] = self
        if self.follows:
            FOLLOWERS[self.name] = self

    @property
    def power(self) -> int:
        """Time grows as the constant to this power, which is 1 for a time and -1 for a rate or an efficiency."""
        return 1 if self.unit == "us" else -1

    def on(self, family: str) -> "Constant":
        """Returns the constant that applies to that family."""
        if not self.by_family:
            return self
        if family not in self._by_family:  # Every rank's program asks again.
            initial = self.family_initials.get(family, self.initial)
            self._by_family[family] = replace(
                self, name=f"{self.name}.{family}", initial=initial, by_family=False, follows=None, is_later_term=False
            )
        return self._by_family[family]

    @cached_property
    def _by_family(self) -> dict[str, "Constant"]:
        return {}


def per_phase(
    name: str,
    meaning: str,
    unit: str,
    initial: tuple[float, float],
    bounds: tuple[float, float],
    *,
    by_family: bool = False,
    empirical: bool = False,
    follows: GpuCost | None = None,
) -> dict[str, Constant]:
    """Returns one constant for dispatch and one for combine. `name` has a `{}` in place of the phase."""
    return {
        phase: Constant(
            name.format(phase), meaning, unit, value, bounds, by_family=by_family, empirical=empirical, follows=follows
        )
        for phase, value in zip(("dispatch", "combine"), initial, strict=True)
    }


LAUNCH_US = Constant("gpu.launch_us", "Time to launch a kernel", "us", 3.0, (2.0, 10.0))
SHARED_LAUNCH_US = Constant(
    "gpu.shared_launch_us",
    "Time that each other rank on the GPU adds to a launch",
    "us",
    1.3,
    (0.1, 10.0),
    follows="shared_launch",
)
STRAGGLE_US = Constant(
    "gpu.straggle_us",
    "Delay of every rank, per doubling of the number of ranks",
    "us",
    1.5,
    (0.1, 6.0),
    by_family=True,
    empirical=True,
)
EFFICIENCY = {
    "hbm": Constant(
        "hbm.efficiency",
        "Share of the HBM bandwidth that a copy reaches",
        "share",
        0.85,
        (0.7, 0.92),
        follows="hbm_copy",
    ),
    "nvlink": Constant(
        "nvlink.efficiency", "Payload share of NVLink's nominal rate", "share", 0.7, (0.6, 0.9), by_family=True
    ),
    "pcie": Constant("pcie.efficiency", "Payload share of PCIe's nominal rate", "share", 0.87, (0.85, 0.9)),
    "network": Constant("network.efficiency", "Payload share of a NIC's nominal rate", "share", 0.95, (0.8, 0.99)),
    "host": Constant(
        "host.efficiency", "Share of the stated rate through shared host memory", "share", 1.0, (0.5, 1.5)
    ),
}
# A network that limits the message rate has these for each NIC rate, under keys such as `nic.efficiency.efa200`.
NIC_EFFICIENCY = Constant(
    "nic.efficiency",
    "Payload share of the nominal rate of this type of NIC",
    "share",
    0.85,
    (0.5, 0.98),
    by_family=True,
)
MESSAGE_RATE_SHARE = Constant(
    "nic.message_share",
    "Multiple of the listed message rate that this type of NIC reaches",
    "share",
    1.0,
    (0.3, 4.0),
    by_family=True,
)
