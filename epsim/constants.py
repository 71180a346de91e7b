"""The model's constants. Each is declared beside the code that uses it, and belongs to a part or a kernel."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

DECLARED: set[str] = set()
"""The name of every constant in the modules that are loaded."""


@dataclass(frozen=True)
class Constant:
    name: str
    meaning: str
    unit: str
    initial: float
    """A first estimate: where a fit starts, and what holds where no measurement bears on it."""
    bounds: tuple[float, float]
    by_family: bool = False
    """It has one value for each family of GPUs."""
    family_initials: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        DECLARED.add(self.name)

    @property
    def power(self) -> int:
        """Time grows as the constant to this power: 1 for a time, and -1 for a rate or a share."""
        return 1 if self.unit == "us" else -1

    def on(self, family: str) -> "Constant":
        """The constant that holds on a GPU of that family."""
        if not self.by_family:
            return self
        return replace(self, name=f"{self.name}.{family}", initial=self.family_initials.get(family, self.initial))


def per_phase(
    name: str,
    meaning: str,
    unit: str,
    initial: tuple[float, float],
    bounds: tuple[float, float],
    by_family: bool = False,
) -> dict[str, Constant]:
    """One constant for dispatch and one for combine. `name` has a `{}` for the phase."""
    return {
        phase: Constant(name.format(phase), meaning, unit, value, bounds, by_family)
        for phase, value in zip(("dispatch", "combine"), initial, strict=True)
    }


LAUNCH_US = Constant("gpu.launch_us", "Starting a kernel", "us", 3.0, (2.0, 10.0))
STRAGGLE_US = Constant(
    "gpu.straggle_us", "How much later the last rank starts, as the ranks double", "us", 1.5, (0.1, 6.0), by_family=True
)
EFFICIENCY = {
    "hbm": Constant("hbm.efficiency", "What a copy gets of the memory's rate", "share", 0.85, (0.7, 0.92)),
    "nvlink": Constant("nvlink.efficiency", "Payload over nominal rate", "share", 0.7, (0.6, 0.9), by_family=True),
    "pcie": Constant("pcie.efficiency", "Payload over nominal rate", "share", 0.87, (0.85, 0.9)),
    "network": Constant("network.efficiency", "Payload over a NIC's nominal rate", "share", 0.95, (0.8, 0.99)),
}
