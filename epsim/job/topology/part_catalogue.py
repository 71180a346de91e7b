"""GPUs, NICs and links, read from `topologies/parts/`."""

from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from epsim._util import shipped_paths
from epsim._util.errors import InputError, suggestion
from epsim._util.files import exists
from epsim.formats.validation import Count, Format, NonNegative, Positive, StrictModel, one_of, workable

PARTS = shipped_paths.TOPOLOGIES / "parts"
FAMILIES = ("hopper", "blackwell")


class Sourced(StrictModel):
    """A hardware constant with how far to trust it. Users' files may give the bare number instead."""

    value: Any
    basis: Annotated[str, one_of("datasheet", "measured", "fitted", "guessed")]
    source: str


sourced = BeforeValidator(
    lambda given: Sourced.parse(given).value if isinstance(given, dict) else given,
    json_schema_input_type=float | Sourced,
)


class Gpu(StrictModel):
    """Rates are for one direction."""

    format: Format = 1
    name: str
    """As the driver reports it."""
    capability: Annotated[str, Field(pattern=r"^\d+\.\d$", coerce_numbers_to_str=True)]
    family: Annotated[str, one_of(*FAMILIES)] = "hopper"
    """Whose fitted constants it takes."""
    orders_rdma_writes: bool = True
    """`cudaDevAttrGPUDirectRDMAWritesOrdering` is at least OWNER."""
    num_sms: Annotated[Count, Field(ge=2), sourced]
    memory_gib: Annotated[Positive, sourced]
    shared_memory_kib: Annotated[Count, sourced] = 227
    hbm_gbytes_s: Annotated[Positive, sourced]
    nvlink_gbytes_s: Annotated[NonNegative, workable, sourced] = 0.0
    nvlink_listed_gbytes_s: Annotated[NonNegative, sourced] = 0.0
    """The sum of the link rates that `nvidia-smi nvlink -s` lists, where it is not `nvlink_gbytes_s`."""
    pcie_gbytes_s: Annotated[Positive, sourced]

    @property
    def sm_version(self) -> int:
        """90 for compute capability 9.0."""
        return int(self.capability.replace(".", ""))


class Nic(StrictModel):
    format: Format = 1
    name: str
    gbit: Annotated[Positive, sourced]
    data_direct: bool = False


class NetworkHops(StrictModel):
    nic_latency_us: Annotated[NonNegative, sourced]
    spine_latency_us: Annotated[NonNegative, sourced]


class LinkParameters(StrictModel):
    format: Format
    nvlink_latency_us: Annotated[NonNegative, sourced]
    pcie_latency_us: Annotated[NonNegative, sourced]
    socket_latency_us: Annotated[NonNegative, sourced]
    socket_gbytes_s: Annotated[Positive, sourced]
    networks: dict[str, NetworkHops]


def names_in(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.toml"))


def find(name: str, folder: Path, what: str, *, beside: Path = Path()) -> Path:
    """The shipped file of that name, or else the user's own."""
    known, spelling = names_in(folder), name.strip().lower().replace("_", "-")
    if spelling in known:
        return folder / f"{spelling}.toml"
    if name and exists(beside / name):
        return beside / name
    raise InputError(f"{what} {name!r} is neither a known name nor a file. {suggestion(spelling, known)}")


def gpu(given: object, *, beside: Path = Path()) -> Gpu:
    """A GPU from its name, its file or its keys."""
    if not isinstance(given, str):
        return Gpu.parse(given, "gpu")
    return Gpu.read(find(given, PARTS / "gpus", "gpu", beside=beside))


def gpu_called(name: str) -> str | None:
    """The shipped part for a GPU that the driver calls `name`."""
    words = name.lower().replace("-", " ").split()
    return next((part for part in names_in(PARTS / "gpus") if part in words), None)


def has_known_rates(given: Gpu) -> bool:
    """Whether its memory and NVLink are those of a shipped part."""
    return (given.hbm_gbytes_s, given.nvlink_gbytes_s) in _shipped_rates()


@cache
def _shipped_rates() -> set[tuple[float, float]]:
    return {(part.hbm_gbytes_s, part.nvlink_gbytes_s) for part in map(gpu, names_in(PARTS / "gpus"))}


def nic(name: str, *, beside: Path = Path()) -> Nic:
    return Nic.read(find(name, PARTS / "nics", "nic", beside=beside))


@cache
def links() -> LinkParameters:
    return LinkParameters.read(PARTS / "links.toml")
