"""Describes a run as a calibration records it, and finds how far it is from the nearest measured series."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from epsim import libraries
from epsim.engine.simulation import SimulationRecord
from epsim.formats.calibration import ANY_MODE, Coverage
from epsim.job.job import AnyJob

ACROSS_A_NETWORK, OVER_PCIE, WITHIN_A_DOMAIN = "across a network", "over PCIe", "within a node or NVLink domain"
NEAR_FACTOR = 2.0
"""A quantity counts as measured if it is within this factor of a measured series."""

_ARCHITECTURES = {80: "Ampere", 86: "Ampere", 89: "Ada", 90: "Hopper", 100: "Blackwell", 103: "Blackwell"}
# Distances are chosen and not fitted. What a unit of distance does to the error is fitted.
_DISTANCE_PER_DOUBLING = {
    "ep": 0.5,
    "tokens": 0.2,
    "hidden": 0.2,
    "topk": 0.2,
    "num_sms": 0.3,
    "NVLink domain size": 0.3,
    "NIC Gb/s for each GPU": 0.5,
    "HBM GB/s": 0.3,
    "NVLink GB/s": 0.3,
}
_DISTANCE_IF_DIFFERENT = (3.0, 1.5, 1.0, 1.5)
"""The distance that another library, mode, GPU architecture and path add."""
_OTHER_NETWORK_DISTANCE, _SIMILAR_NETWORK_DISTANCE = 2.0, 0.5
_SIMILAR_NETWORKS = {"infiniband", "roce"}
_FAR_DISTANCE = 8.0
"""Beyond this, one measured series says as little as another."""
_SAME_WEIGHT_DISTANCE = 0.5
"""A series that is this much farther than another has 1/e of its weight."""


@dataclass(frozen=True)
class RunSetup:
    """What a run must share with measurements for them to count."""

    library: str
    mode: str
    architecture: str
    path: str
    """Where the traffic went, such as `ACROSS_A_NETWORK`."""
    network: str | None
    """The type of network, if the traffic crossed one."""
    link_name: str
    """The network, or else the kind of link between the GPUs."""
    quantities: dict[str, float]

    @cached_property
    def kind(self) -> str:
        return f"{self.library} {self.mode} on {self.architecture} {self.path}"


@dataclass(frozen=True)
class Nearness:
    distance: float
    """The distance to the nearest series, which is 0 inside one."""
    nearby_error: float
    """The mean |log(predicted / measured)| of the nearby series, each predicted by a fit without it."""
    gaps: tuple[str, ...]
    """Each way in which even the best series is too different. There is none if the run counts as measured."""


def describe_run(job: AnyJob, record: SimulationRecord) -> RunSetup:
    """Returns the run's set-up. Its path is the one that the traffic took, whatever else the cluster has."""
    topology, shape, gpu = job.topology, job.workload, job.topology.gpu
    library = libraries.find(job.stack.library)
    link_bytes = sum(record.traffic_bytes.values(), np.zeros(len(topology.links.kinds)))
    used_kinds = {topology.links.kinds[link] for link in np.flatnonzero(link_bytes)}
    crosses_network = "network" in used_kinds if used_kinds else len(set(topology.peer_domain.tolist())) > 1
    path = ACROSS_A_NETWORK if crosses_network else WITHIN_A_DOMAIN if topology.has_full_nvlink else OVER_PCIE
    link_name = topology.network_name if crosses_network else gpu.scale_up_name if topology.has_full_nvlink else "PCIe"
    if topology.ranks_share_gpu:
        path = "with all ranks on one GPU" if len(set(topology.gpus)) == 1 else f"with shared GPUs {path}"
    mode = library.measured_mode(shape.mode)
    quantities = {
        "ep": shape.ep,
        "tokens": shape.tokens,
        "hidden": shape.hidden,
        "topk": 0 if library.ignores_routing else shape.topk,
        "num_sms": getattr(job.options, "num_sms", 0) if mode in ("normal", ANY_MODE) else 0,
        "HBM GB/s": gpu.hbm_gbytes_s,
        "NVLink GB/s": gpu.nvlink_gbytes_s,
        "NVLink domain size": crosses_network and topology.nvlink_domain_size,
        "NIC Gb/s for each GPU": crosses_network and topology.gbit_per_gpu,
    }
    architecture = _ARCHITECTURES.get(gpu.sm_version, f"sm_{gpu.sm_version}") if gpu.sm_version else gpu.capability
    network = topology.network_name if crosses_network else None
    stated = {name: float(value) for name, value in quantities.items() if value}
    return RunSetup(job.stack.library, mode, architecture, path, network, link_name, stated)


def cover_series(setups: Sequence[RunSetup], errors: Iterable[float]) -> Coverage:
    """Returns what one series covers. Its set-ups are of one kind, and `errors` are its rows' held-out log errors."""
    names = dict.fromkeys(name for setup in setups for name in setup.quantities)
    values = {name: [setup.quantities[name] for setup in setups if name in setup.quantities] for name in names}
    sizes = [abs(error) for error in errors]
    return Coverage(
        kind=setups[0].kind,
        networks=tuple(filter(None, [setups[0].network])),
        spans={name: (min(each), max(each)) for name, each in values.items()},
        error=round(sum(sizes) / len(sizes), 3) if sizes else None,
    )


def find_nearness(setup: RunSetup, coverage: Sequence[Coverage]) -> Nearness:
    distances = [_distance(setup, series) for series in coverage]
    known = [(distance, series.error) for distance, series in zip(distances, coverage, strict=True) if series.error]
    weights = [math.exp(-distance / _SAME_WEIGHT_DISTANCE) for distance, _ in known]
    nearby_error = float(np.average([error for _, error in known], weights=weights)) if known else 0.0
    same_kind = sorted(
        (entry for entry in zip(distances, coverage, strict=True) if entry[1].kind == setup.kind), key=lambda e: e[0]
    )
    gaps = min((_gaps(setup, series) for _, series in same_kind), key=len, default=None)
    gaps = (f"nothing was measured for {setup.kind.replace(f' {ANY_MODE}', '')}",) if gaps is None else gaps
    return Nearness(min(distances, default=_FAR_DISTANCE), nearby_error, gaps)


def _split_kind(kind: str) -> tuple[str, ...]:
    """Returns the library, the mode, the GPU architecture and the path."""
    library, mode, _, architecture, path = (*kind.split(" ", 4), "", "", "", "")[:5]
    return library, mode, architecture, path


@cache
def _distance_between_kinds(kind: str, other_kind: str) -> float:
    parts = zip(_split_kind(kind), _split_kind(other_kind), _DISTANCE_IF_DIFFERENT, strict=True)
    return sum(cost for ours, theirs, cost in parts if ours != theirs)


def _distance(setup: RunSetup, series: Coverage) -> float:
    distance, spans = _distance_between_kinds(setup.kind, series.kind), series.spans
    if setup.network and series.networks and setup.network not in series.networks:
        is_similar = {setup.network, *series.networks} <= _SIMILAR_NETWORKS
        distance += _SIMILAR_NETWORK_DISTANCE if is_similar else _OTHER_NETWORK_DISTANCE
    for name, value in setup.quantities.items():
        if (span := spans.get(name)) and not span[0] <= value <= span[1]:
            distance += _DISTANCE_PER_DOUBLING[name] * math.log2(_factor_outside(value, span))
    return min(distance, _FAR_DISTANCE)


def _factor_outside(value: float, span: tuple[float, float] | None) -> float:
    return max(span[0] / value, value / span[1], 1.0) if span else 1.0


def _gaps(setup: RunSetup, series: Coverage) -> tuple[str, ...]:
    gaps = []
    for name, value in setup.quantities.items():
        if _factor_outside(value, series.spans.get(name)) > NEAR_FACTOR:
            low, high = series.spans[name]
            measured = f"{low:g}" if low == high else f"{low:g} to {high:g}"
            shown = name.replace("for each", "per")  # The name itself is a key of stored calibrations.
            gaps.append(f"{shown} is {value:g}, and the nearest measurements are at {measured}")
    if series.networks and setup.network not in series.networks:
        gaps.append(f"the nearest measurements are on {' and '.join(series.networks)} only")
    return tuple(gaps)
