"""Lists the deployments that a plan tries: every combination of topology, EP size, library and mode."""

from collections.abc import Iterator
from dataclasses import dataclass

from epsim import libraries
from epsim._util.errors import InputError
from epsim.formats.scenario import MAX_RANKS
from epsim.formats.validation import error_context
from epsim.inputs.load_topology import read_cluster_description
from epsim.job.compute.step_shape import StepPhase
from epsim.job.topology.cluster_layout import ClusterLayout
from epsim.studies.plan.placement import ClusterDescription, count_groups, gpus_per_unit, has_fixed_size
from epsim.studies.plan.request import PlanRequest
from epsim.studies.step.step_setup import StepSetup

_MODES = ("low_latency", "normal")
_MIN_DEFAULT_EP = 8


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """One way to run the model, at any batch."""

    topology: str
    ep: int
    library: str
    mode: str | None
    """The mode is None if the library uses the same kernels in both modes."""

    def make_setup(self, request: PlanRequest, batch: int, phase: StepPhase) -> StepSetup:
        """Returns the set-up of a step with that batch per GPU. Raises `InputError` if its job is invalid.

        Unless the user placed the experts, it adds the fewest redundant experts that give every rank the same number.
        """
        workload, cluster = request.base.workload, read_cluster(request, self.topology)
        num_redundant = request.model.redundant_experts_for(self.ep, workload.redundant_experts or 0)
        counts_others = isinstance(cluster, ClusterLayout) and cluster.nodes and not request.base.cluster.ep_groups
        settings = {
            "cluster.topology": self.topology,
            "cluster.ep_groups": count_groups(cluster, self.ep, request.gpus) if counts_others else None,
            "stack.library": self.library,
            "workload.mode": self.mode,
            "workload.ep": self.ep,
            "workload.redundant_experts": None if workload.placement else num_redundant,
        }
        setup = StepSetup(
            scenario=request.base.override({key: value for key, value in settings.items() if value}),
            model=request.model,
            shape=request.step_shape(self.topology, batch, phase),
            overlaps=request.overlaps,
            attention_profile=request.attention_profiles.get(self.topology),
            expert_profile=request.expert_profiles.get(self.topology),
            counts_compute=not request.communication_only,
        )
        with error_context(f"{self.library} at EP{self.ep} on {self.topology}"):
            _ = setup.job
        return setup


def list_deployments(request: PlanRequest) -> list[Deployment]:
    """Returns the deployments. Another vendor's library is tried only if the request names it."""
    libraries_and_modes = list(dict.fromkeys(_libraries_and_modes(request)))
    vendors = {topology: read_cluster(request, topology).gpu.vendor for topology in request.topologies}
    return [
        Deployment(topology=topology, ep=ep, library=library, mode=mode)
        for topology in request.topologies
        for ep in _ep_sizes_for_attention(request, topology)
        for library, mode in libraries_and_modes
        if request.libraries or vendors[topology] in libraries.find(library).vendors
    ]


def read_cluster(request: PlanRequest, topology: str) -> ClusterDescription:
    return read_cluster_description(request.base.cluster.model_copy(update={"topology": topology}))


def _libraries_and_modes(request: PlanRequest) -> Iterator[tuple[str, str | None]]:
    """Yields each library with each mode. Raises InputError if an option is set that only some libraries have."""
    selected, stack = list(map(libraries.find, request.libraries or libraries.names())), request.base.stack
    for table in ("options", "features"):
        for key in getattr(stack, table):
            with_key = [library.name for library in selected if key in getattr(library, table).model_fields]
            if 0 < len(with_key) < len(selected):
                raise InputError(f"not every library has stack.{table}.{key}. Add --library {','.join(with_key)}")
    for library in selected:
        modes = [mode for mode in _MODES if mode in library.protocols and request.base.workload.mode in (None, mode)]
        if request.stated_phase in ("prefill", "training") and "normal" in modes:
            modes = ["normal"]
        yield from ((library.name, None if library.modes_share_kernels else mode) for mode in modes)


def _ep_sizes_for_attention(request: PlanRequest, topology: str) -> list[int]:
    """Returns the EP sizes whose GPUs divide into the groups that split attention. Raises `InputError` if none does."""
    tp, sizes = request.attention_tp.get(topology, 1), _ep_sizes(request, topology)
    unsuitable = [ep for ep in sizes if ep % tp]
    if unsuitable and (request.ep_sizes or unsuitable == sizes):
        raise InputError(f"--attention-tp {tp} does not divide the EP size {unsuitable[0]} on {topology}")
    return [ep for ep in sizes if ep not in unsuitable]


def _ep_sizes(request: PlanRequest, topology: str) -> list[int]:
    """Returns the requested EP sizes. The defaults are the powers of two, one NVLink domain, and the whole budget."""
    cluster = read_cluster(request, topology)
    max_ep, domain_size = min(request.gpus, MAX_RANKS), gpus_per_unit(cluster)
    if isinstance(cluster, ClusterLayout):
        max_ep = max_ep // cluster.gpus_per_node * cluster.gpus_per_node or max_ep
    if has_fixed_size(cluster):
        max_ep = min(max_ep, cluster.num_gpus)
        if request.ep_sizes and min(request.ep_sizes) > cluster.num_gpus:
            raise InputError(f"--ep {min(request.ep_sizes)}: {topology} has only {cluster.num_gpus} GPUs")
        if request.ep_sizes:
            return sorted({ep for ep in request.ep_sizes if ep <= cluster.num_gpus})
    max_ep = min(max_ep, request.model.experts + (request.base.workload.redundant_experts or 0))
    defaults = {max_ep, domain_size, *(_MIN_DEFAULT_EP << doublings for doublings in range(max_ep.bit_length()))}
    return sorted(set(request.ep_sizes) or {ep for ep in defaults if min(_MIN_DEFAULT_EP, max_ep) <= ep <= max_ep})
