"""The formats of the GPU, NIC and link files in `topologies/parts/`, and the functions that find and read them."""

import os
import re
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from epsim._util import shipped_paths
from epsim._util.errors import InputError, did_you_mean
from epsim._util.user_paths import path_exists
from epsim.formats.scenario import NetworkKind
from epsim.formats.validation import (
    FormatVersion,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrictModel,
    limit_magnitude,
    one_of,
)

PARTS = shipped_paths.TOPOLOGIES / "parts"
GPU_FAMILIES = ("hopper", "blackwell", "cdna")
"""The GPU families that have their own fitted constants."""
_AMD_NAME = re.compile(r"\b(amd|instinct|radeon|mi\d{3}[a-z]?)\b", re.IGNORECASE)

# A driver's name with one of these words is a model with other bandwidths than the part's.
_VARIANTS_WITHOUT_A_PART = {
    "a800": ("pcie", "40gb"),
    "h800": ("pcie", "nvl"),
}
# These are other names that people give to parts, without spaces and hyphens.
_GPU_ALIASES = {
    "gh200hbm3e": "gh200-144g",
    "h20141g": "h20-3e",
    "h20141gb": "h20-3e",
    "rtx6000": "rtx-pro-6000",
    "rtxpro6000": "rtx-pro-6000",
}
_MAKER_OR_MODULE_WORD = re.compile(r"nvidia|amd|instinct|sxm\d?|oam")
# No measurement is of these, so their bandwidths must not pass as calibrated.
_UNMEASURED_GPUS = {
    *("a100-40gb", "a100-pcie", "a100-pcie-40gb", "gh200", "gh200-144g", "h100-nvl", "h100-pcie", "h20-3e"),
    *("mi308x", "mi325x", "mi350x"),
}


class Sourced(StrictModel):
    """A hardware figure together with where it came from. A user's file may give the bare number instead."""

    value: Any
    """The figure, in the unit that its key names."""
    basis: Annotated[str, one_of("datasheet", "measured", "fitted", "guessed")]
    """How the figure was obtained: `datasheet`, `measured`, `fitted` or `guessed`."""
    source: str
    """The document, measurement or reasoning that the figure came from."""


_accept_sourced = BeforeValidator(
    lambda given: Sourced.parse(given).value if isinstance(given, dict) else given,
    json_schema_input_type=float | Sourced,
)


class Gpu(StrictModel):
    """A type of GPU."""

    format: FormatVersion = 1
    """The version of the file format, which is 1."""
    name: str
    """The GPU's name as the driver reports it, such as "NVIDIA H200"."""
    vendor: Annotated[str, one_of("nvidia", "amd")] = "nvidia"
    """The maker, which is `nvidia` or `amd`; by default `amd` if the name or the capability is one of AMD's."""
    capability: Annotated[str, Field(pattern=r"^(\d+\.\d|gfx[0-9a-f]+)$", coerce_numbers_to_str=True)]
    """The CUDA compute capability, such as "9.0", or AMD's architecture, such as "gfx942"."""
    family: Annotated[str, one_of(*GPU_FAMILIES)] = "hopper"
    """The family whose fitted constants the GPU uses: `hopper` (the default), `blackwell`, or `cdna` for AMD."""
    orders_rdma_writes: bool = True
    """Whether `cudaDevAttrGPUDirectRDMAWritesOrdering` is at least OWNER, as it is by default."""
    num_sms: Annotated[PositiveInt, Field(ge=2), _accept_sourced]
    """The number of SMs, or of AMD's compute units."""
    memory_gib: Annotated[PositiveFloat, _accept_sourced]
    """The size of the GPU's memory, in GiB."""
    shared_memory_kib: Annotated[PositiveInt, _accept_sourced] = 227
    """The most shared memory that one thread block can use, in KiB; by default 227."""
    hbm_gbytes_s: Annotated[PositiveFloat, _accept_sourced]
    """The memory bandwidth in GB/s, which reads and writes share."""
    nvlink_gbytes_s: Annotated[NonNegativeFloat, limit_magnitude, _accept_sourced] = 0.0
    """The total NVLink or xGMI bandwidth in GB/s per direction; the default of 0 means that there is none."""
    mesh_links: Annotated[NonNegativeInt, _accept_sourced] = 0
    """The number of links that share that bandwidth if each leads straight to one peer; by default 0, or 7 for AMD."""
    nvlink_listed_gbytes_s: Annotated[NonNegativeFloat, _accept_sourced] = 0.0
    """The sum of the rates that `nvidia-smi nvlink -s` lists, in GB/s; the default of 0 means `nvlink_gbytes_s`."""
    pcie_gbytes_s: Annotated[PositiveFloat, _accept_sourced]
    """The PCIe bandwidth in GB/s per direction."""
    bf16_tflops: Annotated[NonNegativeFloat, limit_magnitude, _accept_sourced] = 0.0
    """The dense BF16 peak in TFLOP/s, without sparsity; by default that of the shipped GPU with the same name."""
    fp8_tflops: Annotated[NonNegativeFloat, limit_magnitude, _accept_sourced] = 0.0
    """The dense FP8 peak in TFLOP/s; the default of 0 means that the GPU computes FP8 weights in BF16."""
    fp4_tflops: Annotated[NonNegativeFloat, limit_magnitude, _accept_sourced] = 0.0
    """The dense FP4 peak in TFLOP/s; the default of 0 means that the GPU computes 4-bit weights in BF16."""

    @model_validator(mode="before")
    @classmethod
    def _recognise_amd(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if _AMD_NAME.search(str(given.get("name"))) or str(given.get("capability")).startswith("gfx"):
            given = {"vendor": "amd"} | given
        return {"family": "cdna", "mesh_links": 7} | given if given.get("vendor") == "amd" else given

    @property
    def sm_version(self) -> int:
        """The CUDA compute capability as an integer, such as 90 for 9.0. It is 0 for a GPU of another vendor."""
        return int(self.capability.replace(".", "")) if self.vendor == "nvidia" and "." in self.capability else 0

    @property
    def warp_size(self) -> int:
        return 32 if self.vendor == "nvidia" else 64

    @property
    def scale_up_name(self) -> str:
        """The vendor's name for the links between GPUs."""
        return "NVLink" if self.vendor == "nvidia" else "xGMI"


class Nic(StrictModel):
    """A type of NIC."""

    format: FormatVersion = 1
    """The version of the file format, which is 1."""
    name: str
    """The product name, such as "ConnectX-7"."""
    gbit: Annotated[PositiveFloat, _accept_sourced]
    """The rate in Gb/s per direction."""
    network: NetworkKind | None = None
    """The only type of network that it runs on, which replaces that of a `base`; by default it runs on any."""
    data_direct: bool = False
    """Whether the NIC has Data Direct; by default not."""
    gpu_can_post: bool | None = None
    """Whether a GPU can post requests to it, by default as is usual for the network."""
    mlx5_queues: bool | None = None
    """Whether it takes ConnectX's work queues, which IBGDA and GDAKI write; by default as is usual for the network."""


class NetworkProperties(StrictModel):
    """What one type of scale-out network can do, and the latency of each of its hops."""

    rdma: bool = True
    """Whether a NIC reads and writes memory by itself. If not, the network carries only TCP."""
    lossless: bool = False
    """Whether the links have credits, so that the network needs no congestion control to avoid losing packets."""
    ordered_delivery: bool = True
    """Whether the requests of one QP take effect in order."""
    atomics: bool = True
    """Whether a NIC can add to a word of a peer's memory."""
    gpu_can_post: bool = True
    """Whether a GPU can post requests to the NIC without a CPU thread."""
    mlx5_queues: bool = True
    """Whether the NICs take ConnectX's work queues, which IBGDA and GDAKI write."""
    million_messages_s: dict[int, Annotated[PositiveFloat, _accept_sourced]] = {}
    """One NIC's message rate in millions per second, by its rate in Gb/s. It is empty if that is never the limit."""

    @property
    def supports_ibgda(self) -> bool:
        """Whether a GPU can write ConnectX's work queues and signal by atomics, as IBGDA and GDAKI need."""
        return self.mlx5_queues and self.gpu_can_post and self.atomics

    nic_latency_us: Annotated[NonNegativeFloat, _accept_sourced]
    """The latency between a NIC and its leaf switch, in microseconds."""
    spine_latency_us: Annotated[NonNegativeFloat, _accept_sourced]
    """The latency between a leaf switch and a spine, in microseconds."""


class LinkParameters(StrictModel):
    """The latencies and bandwidths that do not depend on the type of GPU or NIC, from `links.toml`."""

    format: FormatVersion
    """The version of the file format, which is 1."""
    nvlink_latency_us: Annotated[NonNegativeFloat, _accept_sourced]
    """The latency between a GPU and an NVSwitch, in microseconds."""
    pcie_latency_us: Annotated[NonNegativeFloat, _accept_sourced]
    """The latency of one PCIe hop, in microseconds."""
    socket_latency_us: Annotated[NonNegativeFloat, _accept_sourced]
    """The latency between two CPU sockets, in microseconds."""
    socket_gbytes_s: Annotated[PositiveFloat, _accept_sourced]
    """The bandwidth between two CPU sockets, in GB/s per direction."""
    shared_memory_gbytes_s: dict[int, Annotated[PositiveFloat, _accept_sourced]]
    """The rate at which a node's GPUs together exchange data through host memory, by their PCIe rate. Both are GB/s."""
    networks: dict[str, NetworkProperties]
    """The properties of each type of scale-out network."""


def list_shipped_names(folder: Path) -> list[str]:
    """Returns the names of the presets or parts in a shipped folder, in alphabetical order."""
    return sorted(entry.name.removesuffix(".toml") for entry in os.scandir(folder) if entry.name.endswith(".toml"))


def find_shipped_or_user_file(name: str, folder: Path, key: str, *, beside: Path = Path()) -> Path:
    """Returns the shipped file of that name in `folder`, or else the user's file, relative to the folder `beside`.

    Raises `InputError` if there is neither. Its message names `key`, which is the setting that gave the name.
    """
    known, normalized = list_shipped_names(folder), name.strip().lower().replace("_", "-")
    if normalized in known:
        return folder / f"{normalized}.toml"
    if name and path_exists(beside / name):
        return beside / name
    raise InputError(f"{key} {name!r} is neither a known name nor a file. {did_you_mean(normalized, known)}")


def load_gpu(given: object, *, beside: Path = Path()) -> Gpu:
    """Returns the GPU given by a part's or a product's name, a file's path or a table of keys. Raises `InputError`."""
    if not isinstance(given, str):
        return Gpu.parse(given, "gpu")
    try:
        return Gpu.read(find_shipped_or_user_file(given, PARTS / "gpus", "gpu", beside=beside))
    except InputError:
        if path_exists(beside / given) or not (gpu := _gpu_of_product_name(given)):
            raise
        return gpu


def _gpu_of_product_name(name: str) -> Gpu | None:
    """Returns the part only if it accounts for every word, so that a slip or an unknown variant is refused."""
    if not (part := match_shipped_gpu(name)):
        return None
    gpu = load_gpu(part)
    other_words = set(_model_words(name)) - set(_model_words(f"{part} {gpu.name}"))
    return gpu if not other_words or "".join(_model_words(name)) in _GPU_ALIASES else None


def gpu_part_name(name: str) -> str:
    """Returns the part's name for a product's, such as `h100` for "NVIDIA H100 80GB HBM3", and any other unchanged."""
    return (" " in name and _gpu_of_product_name(name) and match_shipped_gpu(name)) or name


def match_shipped_gpu(driver_name: str) -> str | None:
    """Returns the shipped part that matches a name from the driver, such as `h200` for "NVIDIA H200", or None.

    The part that shares the most words with the name wins, so "NVIDIA H100 PCIe" is `h100-pcie` and not `h100`.
    """
    words = _model_words(driver_name)
    matches = [
        part
        for part in list_shipped_names(PARTS / "gpus")
        if set(part.split("-")).issubset(words) and set(words).isdisjoint(_VARIANTS_WITHOUT_A_PART.get(part, ()))
    ]
    return _GPU_ALIASES.get("".join(words)) or max(matches, key=lambda part: part.count("-"), default=None)


def _model_words(name: str) -> list[str]:
    return [word for word in re.findall(r"[^\s_-]+", name.lower()) if not _MAKER_OR_MODULE_WORD.fullmatch(word)]


@lru_cache(maxsize=64)
def has_shipped_bandwidths(given: Gpu) -> bool:
    """Returns whether this GPU has the HBM and NVLink bandwidths of a shipped GPU other than an unmeasured one."""
    if (namesake := match_shipped_gpu(given.name)) in _UNMEASURED_GPUS:
        return False
    measured = set(list_shipped_names(PARTS / "gpus")) - _UNMEASURED_GPUS
    # The part of the same name is read first, since it usually settles the question.
    parts = map(load_gpu, sorted(measured, key=lambda name: name != namesake))
    bandwidths = given.hbm_gbytes_s, given.nvlink_gbytes_s
    return any((part.hbm_gbytes_s, part.nvlink_gbytes_s) == bandwidths for part in parts)


def load_nic(name: str, *, beside: Path = Path()) -> Nic:
    """Returns the NIC given by a shipped part's name or a file's path. Raises `InputError`."""
    return Nic.read(find_shipped_or_user_file(name, PARTS / "nics", "nic", beside=beside))


def nearest_key(table: dict[int, float], wanted: float) -> int:
    """Returns the key that is the smallest factor away from `wanted`."""
    return min(table, key=lambda key: max(key / wanted, wanted / key))


@cache
def load_link_parameters() -> LinkParameters:
    return LinkParameters.read(PARTS / "links.toml")
