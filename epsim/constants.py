"""The model's constants. Each is declared beside the code that uses it, and belongs to a part or a kernel."""

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class Constant:
    name: str
    meaning: str
    _: KW_ONLY
    unit: str
    initial: float
    bounds: tuple[float, float]
    by_family: bool = False
    """It has one value for each family of GPUs."""


LAUNCH_US = Constant("gpu.launch_us", "Starting a kernel", unit="us", initial=3.0, bounds=(1.0, 10.0))
EFFICIENCY = {
    kind: Constant(f"{kind}.efficiency", meaning, unit="of nominal", initial=initial, bounds=(0.5, 1.0))
    for kind, meaning, initial in (
        ("hbm", "What a copy gets of the memory's rate", 0.85),
        ("nvlink", "Payload that NVLink carries", 0.75),
        ("pcie", "Payload that PCIe carries", 0.87),
        ("network", "Payload that InfiniBand or RoCE carries", 0.95),
    )
}
