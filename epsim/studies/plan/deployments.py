"""The ways to run a model on a topology: a library, its mode, and a width."""

from collections.abc import Iterator
from dataclasses import dataclass

from epsim import libraries
from epsim._util.errors import InputError
from epsim.formats.scenario import MAX_RANKS
from epsim.formats.validation import error_context
from epsim.inputs.cluster_graph import describe
from epsim.inputs.resolve import resolve
from epsim.job.job import AnyJob
from epsim.job.topology.cluster_layout import Layout
from epsim.studies.plan.request import PlanRequest

_MODES = ("low_latency", "normal")
_NARROWEST = 8


@dataclass(frozen=True, kw_only=True)
class Deployment:
    topology: str
    ep: int
    library: str
    mode: str | None
    """None where the library has the same kernels for every batch."""

    def job(self, request: PlanRequest, tokens: int, *, max_tokens: int | None = None) -> AnyJob:
        workload = request.base.workload
        spare = workload.redundant_experts or 0
        settings = {
            "cluster.topology": self.topology,
            "stack.library": self.library,
            "workload.mode": self.mode,
            "workload.ep": self.ep,
            "workload.tokens": tokens,
            "workload.max_tokens": max_tokens,
            "workload.redundant_experts": not workload.placement and spare + -(request.model.experts + spare) % self.ep,
        }
        with error_context(f"{self.library} at EP{self.ep} on {self.topology}"):
            return resolve(request.base.override({key: value for key, value in settings.items() if value}))


def deployments(request: PlanRequest) -> list[Deployment]:
    kernels = list(dict.fromkeys(_kernels(request)))
    return [
        Deployment(topology=topology, ep=ep, library=library, mode=mode)
        for topology in request.topologies
        for ep in _widths(request, topology)
        for library, mode in kernels
    ]


def _kernels(request: PlanRequest) -> Iterator[tuple[str, str | None]]:
    candidates, stack = list(map(libraries.find, request.libraries or libraries.names())), request.base.stack
    for table in ("options", "features"):
        for key in getattr(stack, table):
            owners = [library.name for library in candidates if key in getattr(library, table).model_fields]
            if 0 < len(owners) < len(candidates):
                raise InputError(f"not every library has stack.{table}.{key}. Add --library {','.join(owners)}")
    for library in candidates:
        modes = [mode for mode in _MODES if mode in library.protocols and request.base.workload.mode in (None, mode)]
        differ = len({library.protocols.get(mode) for mode in _MODES}) > 1
        yield from ((library.name, mode if differ else None) for mode in modes)


def _widths(request: PlanRequest, topology: str) -> list[int]:
    """Those asked for; or else powers of two, a whole NVLink domain, and the whole budget."""
    cluster = describe(request.base.override({"cluster.topology": topology}).cluster)
    room, domain = min(request.gpus, MAX_RANKS), cluster.num_gpus
    if isinstance(cluster, Layout):
        domain = cluster.nodes_per_nvlink_domain * cluster.gpus_per_node
        room = room // cluster.gpus_per_node * cluster.gpus_per_node or room
    if not isinstance(cluster, Layout) or cluster.nodes or not cluster.nics_per_node:
        room = min(room, cluster.num_gpus)
        if request.widths and min(request.widths) > cluster.num_gpus:
            raise InputError(f"--ep {min(request.widths)}: {topology} has only {cluster.num_gpus} GPUs")
        if request.widths:
            return sorted({ep for ep in request.widths if ep <= cluster.num_gpus})
    room = min(room, request.model.experts + (request.base.workload.redundant_experts or 0))
    natural = {room, domain, *(_NARROWEST << doublings for doublings in range(room.bit_length()))}
    return sorted(set(request.widths) or {ep for ep in natural if min(_NARROWEST, room) <= ep <= room})
