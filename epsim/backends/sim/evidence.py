"""Labels a predicted time as calibrated or extrapolated, and gives it an error range."""

from collections.abc import Iterable, Sequence

from epsim import libraries
from epsim.formats.calibration import SCALED_TO_GPU, Coverage, error_group
from epsim.formats.result import Phase
from epsim.job.job import AnyJob
from epsim.job.topology import part_catalogue

_NEAR_FACTOR = 2.0
"""A quantity counts as measured if it is within this factor of the measured range."""
_LEAST_EXTRAPOLATED_FACTOR = 2.0
"""The range of an extrapolated time reaches at least this factor to each side."""
_POOR_FIT_FACTOR = 1.33
"""Nine in ten measurements of the same thing by two teams agree within this factor. A fit should do no worse."""
_PCIE_SLOWDOWN_FACTOR = 10.0
"""All-to-all through a CPU's root complex has been reported to slow down by this factor."""

_ARCHITECTURES = {80: "Ampere", 86: "Ampere", 89: "Ada", 90: "Hopper", 100: "Blackwell", 103: "Blackwell"}


def kind_of_run(job: AnyJob) -> str:
    """Returns the key under which a calibration records its coverage. Measurements count only for their own kind."""
    gpu = job.topology.gpu
    architecture = _ARCHITECTURES.get(gpu.sm_version, f"sm_{gpu.sm_version}")
    reach = "across a network" if _crosses_network(job) else "within a node or NVLink domain"
    if job.topology.ranks_share_gpu:
        reach = "with all ranks on one GPU" if len(set(job.topology.gpus)) == 1 else f"with shared GPUs {reach}"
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
        "num_sms": getattr(job.options, "num_sms", 0) if shape.mode == "normal" else 0,
    }
    if _crosses_network(job):
        quantities |= {
            "NVLink domain size": topology.nvlink_domain_size,
            "NIC Gb/s for each GPU": topology.gbit_per_gpu,
        }
    return {name: value for name, value in quantities.items() if value}


def widen_coverage(coverage: Sequence[Coverage], measured: Iterable[AnyJob]) -> tuple[Coverage, ...]:
    """Returns the coverage with its ranges extended to include the `measured` jobs."""
    kinds = {entry.kind: entry for entry in coverage}
    for job in measured:
        known = kinds.get(kind := kind_of_run(job), Coverage(kind=kind, spans={}))
        spans = dict(known.spans)
        for name, value in _quantities(job).items():
            low, high = spans.get(name, (value, value))
            spans[name] = min(low, value), max(high, value)
        networks = set(known.networks)
        if _crosses_network(job):
            networks.add(job.topology.hosts.network)
        kinds[kind] = Coverage(kind=kind, networks=tuple(sorted(networks)), spans=spans)
    return tuple(entry for _, entry in sorted(kinds.items()))


def _why_extrapolated(job: AnyJob) -> list[str]:
    """Returns each way in which the job differs from what was measured. A calibrated job has none."""
    topology, reasons = job.topology, []
    known = next((entry for entry in job.calibration.coverage if entry.kind == kind_of_run(job)), None)
    if known is None:
        reasons.append(f"nothing was measured for {kind_of_run(job)}")
    else:
        for name, value in _quantities(job).items():
            low, high = known.spans.get(name, (value, value))
            if not low / _NEAR_FACTOR <= value <= high * _NEAR_FACTOR:
                measured = f"{low:g}" if low == high else f"{low:g} to {high:g}"
                shown = name.replace("for each", "per")  # The name itself is a key of stored calibrations.
                reasons.append(f"{shown} is {value:g}, and was measured at {measured} for this kind of run")
        if known.networks and topology.hosts.network not in known.networks:
            reasons.append(f"this kind of run was measured on {' and '.join(known.networks)} only")
    if job.workload.is_uneven:
        reasons.append("no published measurement has skewed routing, padding or a placement of experts")
    if job.workload.load and not job.workload.load.routes:
        reasons.append("counts do not say which experts a token selects together, so it selects them independently")
    if any(line.startswith("gpu:") for line in topology.hosts.assumed):
        reasons.append("the GPU model is assumed")
    if not part_catalogue.has_shipped_bandwidths(topology.gpu):
        reasons.append("no measurement is of a GPU with this memory and NVLink")
    if job.stated.fault or job.stated.workload.calls:
        reasons.append("no measurement has faults, or calls that overlap")
    if _crosses_network(job) and topology.hosts.network_routing == "ecmp":
        reasons.append("no measurement has ECMP, and this is one seed of its hash")
    if _crosses_network(job) and not topology.hosts.gpudirect_rdma:
        reasons.append("staging through host memory without GPUDirect RDMA is not modelled, and only adds time")
    if topology.ranks_share_gpu and job.workload.mode == "low_latency":
        reasons.append("ranks share a GPU, and in low-latency mode such predictions of small calls have been too short")
    if not topology.has_full_nvlink:
        reasons.append(
            f"PCIe peer traffic was not measured, and on some hosts is {_PCIE_SLOWDOWN_FACTOR:g} times slower"
        )
    if _crosses_network(job) and topology.oversubscription > 1:
        reasons.append("no measurement has an oversubscribed network, and congestion is not modelled")
    return [*reasons, *libraries.find(job.stack.library).why_extrapolated(job)]


def _held_out_error(job: AnyJob) -> float | None:
    """Returns the p90 error on the series that were left out of the fit.

    A library with few rows may look better than it is, so none is given less than all rows together.
    """
    errors = job.calibration.series_left_out
    return max((errors[key].p90 for key in _error_groups(job) if key in errors), default=None)


def _fit_error_factor(job: AnyJob) -> float:
    """Returns the p90 error on a user's own rows. Libraries share constants, so a poor fit of one affects all."""
    return max(job.calibration.misfit.get(key, 1.0) for key in _error_groups(job))


def _error_groups(job: AnyJob) -> tuple[str, str]:
    return "all", error_group(job.stack.library, job.workload.mode, shares_gpu=job.topology.ranks_share_gpu)


def assess_evidence(
    job: AnyJob, phases: dict[str, Phase], *, own_protocol: bool
) -> tuple[bool, tuple[str, ...], dict[str, Phase]]:
    """Returns whether the times are calibrated, the notes that say why, and the phases with their ranges."""
    reasons, error, fit_factor = _why_extrapolated(job), _held_out_error(job), _fit_error_factor(job)
    if own_protocol:
        reasons = ["for a protocol of your own, only the link efficiencies and the launch time are calibrated"]
    if error is None:
        reasons.append("the calibration has no held-out errors")
    if fit_factor > _POOR_FIT_FACTOR:
        reasons.append(f"the calibration fits badly: it misses its own measurements by a factor of {fit_factor:.2f}")
    if reasons or error is None:
        below = above = max(_LEAST_EXTRAPOLATED_FACTOR, 1 + (error or 0), fit_factor)
        notes = (*reasons, "the range is a guess")
    elif fit_factor > 1 + error:
        below, above = fit_factor, max(fit_factor, 1 / (1 - error))
        notes = (f"9 in 10 of the calibration's own measurements came within {fit_factor - 1:.0%}",)
    else:
        below, above = 1 + error, 1 / (1 - min(error, 0.5))
        notes = (f"9 in 10 held-out measurements came within {error:.0%}",)
    if SCALED_TO_GPU in job.calibration.fitted_on:
        notes = (*notes, f"the rates and latencies of HBM and the SMs are scaled by {SCALED_TO_GPU}")
    if not job.topology.has_full_nvlink:
        above = max(above, _PCIE_SLOWDOWN_FACTOR)
    ranged = {
        name: phase.model_copy(update={"range_us": (phase.time_us / below, phase.time_us * above)})
        if phase.time_us
        else phase
        for name, phase in phases.items()
    }
    return not reasons, notes, ranged
