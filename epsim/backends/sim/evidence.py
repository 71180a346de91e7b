"""How far to trust a predicted time: whether any measurement is near, and the error to expect."""

from collections.abc import Iterable, Sequence

from epsim.formats.calibration import Coverage
from epsim.formats.result import Phase
from epsim.job.job import AnyJob
from epsim.job.topology import part_catalogue

NEAR = 2.0
"""A quantity is near what was measured within this factor."""
GUESS = 2.0
"""The least factor by which an extrapolated time may be off."""
POOR_FIT = 1.33
"""Nine in ten measurements of the same thing by two teams agree within this factor. A fit should do no worse."""
PCIE_COLLAPSE = 10.0
"""All-to-all through a CPU's root complex has been seen to fall by this factor."""

_ARCHITECTURES = {80: "Ampere", 86: "Ampere", 89: "Ada", 90: "Hopper", 100: "Blackwell", 103: "Blackwell"}


def kind_of(job: AnyJob) -> str:
    """Measurements of one kind say nothing about another."""
    gpu = job.topology.gpu
    architecture = _ARCHITECTURES.get(gpu.sm_version, f"sm_{gpu.sm_version}")
    reach = "across a network" if _crosses_network(job) else "within a node or NVLink domain"
    return f"{job.stack.library} {job.workload.mode} on {architecture} {reach}"


def _crosses_network(job: AnyJob) -> bool:
    return len(set(job.topology.peer_domain.tolist())) > 1


def _quantities(job: AnyJob) -> dict[str, float]:
    topology, shape = job.topology, job.workload
    quantities = {
        "ep": shape.ep,
        "tokens": shape.tokens,
        "hidden": shape.hidden,
        "topk": shape.topk,
        "num_sms": getattr(job.options, "num_sms", 0) * (shape.mode == "normal"),
    }
    if _crosses_network(job):
        quantities |= {
            "NVLink domain size": topology.nvlink_domain_size,
            "NIC Gb/s for each GPU": topology.gbit_per_gpu,
        }
    return {name: value for name, value in quantities.items() if value}


def widen_coverage(coverage: Sequence[Coverage], measured: Iterable[AnyJob]) -> tuple[Coverage, ...]:
    kinds = {entry.kind: entry for entry in coverage}
    for job in measured:
        known = kinds.get(kind := kind_of(job), Coverage(kind=kind, spans={}))
        spans = dict(known.spans)
        for name, value in _quantities(job).items():
            low, high = spans.get(name, (value, value))
            spans[name] = min(low, value), max(high, value)
        networks = {*known.networks, *[job.topology.hosts.network] * _crosses_network(job)}
        kinds[kind] = Coverage(kind=kind, networks=tuple(sorted(networks)), spans=spans)
    return tuple(entry for _, entry in sorted(kinds.items()))


def _why_extrapolated(job: AnyJob) -> list[str]:
    """Empty where measurements are near."""
    topology, reasons = job.topology, []
    known = next((entry for entry in job.calibration.coverage if entry.kind == kind_of(job)), None)
    if known is None:
        reasons.append(f"nothing was measured for {kind_of(job)}")
    else:
        for name, value in _quantities(job).items():
            low, high = known.spans.get(name, (value, value))
            if not low / NEAR <= value <= high * NEAR:
                measured = f"{low:g}" if low == high else f"{low:g} to {high:g}"
                reasons.append(f"{name} is {value:g}, and was measured at {measured} for this kind of run")
        if known.networks and topology.hosts.network not in known.networks:
            reasons.append(f"this kind of run was measured on {' and '.join(known.networks)} only")
    if job.workload.is_uneven:
        reasons.append("no measurement has skewed routing, padding or a placement of experts")
    if job.workload.load and not job.workload.load.routes:
        reasons.append("counts do not say which experts a token selects together, so it selects them independently")
    if any(line.startswith("gpu:") for line in topology.hosts.assumed):
        reasons.append("the GPU model is assumed")
    if not part_catalogue.has_known_rates(topology.gpu):
        reasons.append("no measurement is of a GPU with this memory and NVLink")
    if job.stated.fault or job.stated.workload.calls:
        reasons.append("no measurement has faults, or calls that overlap")
    if _crosses_network(job) and topology.hosts.network_routing == "ecmp":
        reasons.append("no measurement has ECMP, and this is one seed of its hash")
    if _crosses_network(job) and not topology.hosts.gpudirect_rdma:
        reasons.append("staging through host memory without GPUDirect RDMA is not modelled, and only adds time")
    if topology.ranks_per_gpu > 1:
        reasons.append("ranks share a GPU")
    if not topology.has_full_nvlink:
        reasons.append(f"PCIe peer traffic was not measured, and on some hosts is {PCIE_COLLAPSE:g} times slower")
    if _crosses_network(job) and topology.oversubscription > 1:
        reasons.append("no measurement has an oversubscribed network, and congestion is not modelled")
    return reasons


def _held_out_error(job: AnyJob) -> float | None:
    """What nine in ten rows of series that were left out of the fit came within.

    A library with few rows may look better than it is, so none is given less than all rows together.
    """
    errors = job.calibration.series_left_out
    return max((errors[key].p90 for key in _groups(job) if key in errors), default=None)


def _misfit(job: AnyJob) -> float:
    """Libraries share constants, so a poor fit for one bears on all."""
    return max(job.calibration.misfit.get(key, 1.0) for key in _groups(job))


def _groups(job: AnyJob) -> tuple[str, str]:
    return "all", f"{job.stack.library} {job.workload.mode}"


def assess(
    job: AnyJob, phases: dict[str, Phase], *, own_protocol: bool
) -> tuple[bool, tuple[str, ...], dict[str, Phase]]:
    """Whether the times are calibrated, the notes that say why, and the phases with their ranges."""
    reasons, error, misfit = _why_extrapolated(job), _held_out_error(job), _misfit(job)
    if own_protocol:
        reasons = ["a protocol of your own has only the links' and the launch's constants"]
    if error is None:
        reasons.append("the calibration has no held-out errors")
    if misfit > POOR_FIT:
        reasons.append(f"the calibration fits badly: it misses its own measurements by a factor of {misfit:.2f}")
    if reasons or error is None:
        below = above = max(GUESS, 1 + (error or 0), misfit)
        notes = (*reasons, "the range is a guess")
    elif misfit > 1 + error:
        below, above = misfit, max(misfit, 1 / (1 - error))
        notes = (f"9 in 10 of the calibration's own measurements came within {misfit - 1:.0%}",)
    else:
        below, above = 1 + error, 1 / (1 - min(error, 0.5))
        notes = (f"9 in 10 held-out measurements came within {error:.0%}",)
    if not job.topology.has_full_nvlink:
        above = max(above, PCIE_COLLAPSE)
    ranged = {
        name: phase.model_copy(update={"range_us": (phase.time_us / below, phase.time_us * above)})
        if phase.time_us
        else phase
        for name, phase in phases.items()
    }
    return not reasons, notes, ranged
