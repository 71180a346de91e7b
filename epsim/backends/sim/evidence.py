"""Labels a predicted time as calibrated or extrapolated, and gives it a range."""

import math
from dataclasses import dataclass

from epsim.backends.sim.nearest_measurements import Nearness, RunSetup, find_nearness
from epsim.backends.sim.unmeasured_effects import UnmeasuredEffect, find_unmeasured_effects
from epsim.engine.simulation import SimulationRecord
from epsim.formats.calibration import SCALED_TO_GPU, Calibration, RangeModel, error_group, shipped_calibration
from epsim.formats.result import Evidence, Phase
from epsim.job.job import AnyJob

_WIDEST_CALIBRATED_FACTOR = 1.6
"""A time whose range reaches farther than this factor to one side is not called calibrated."""
_POOR_FIT_FACTOR = 1.33
"""Nine in ten measurements of the same thing by two teams agree within this factor. A fit should do no worse."""
_HOST_WAIT_US = 45.0
"""Hosts and callers differ by about this much in a call in which the CPU waits for the token counts."""
_OWN_PROTOCOL = UnmeasuredEffect(
    "for a protocol of your own, only the link efficiencies and the launch time are calibrated", 2.0, 2.0
)


@dataclass(frozen=True)
class Trust:
    """How far a run's times can be trusted."""

    reasons: tuple[str, ...]
    """Why the times are extrapolated. A calibrated run has no reason."""
    faster: float
    """The factor by which the real time may be shorter."""
    slower: float

    @property
    def evidence(self) -> Evidence:
        return "extrapolated" if self.reasons else "calibrated"

    def range_us(self, time_us: float, host_us: float = 0.0) -> tuple[float, float]:
        """Returns the range of a time, of which `host_us` more or less may be the host's."""
        host = math.log1p(host_us / time_us)
        faster, slower = (math.exp(math.hypot(math.log(factor), host)) for factor in (self.faster, self.slower))
        return time_us / faster, time_us * slower


def judge_trust(nearness: Nearness, effects: list[UnmeasuredEffect], model: RangeModel) -> Trust:
    """Combines the errors seen that far from measurements with the effects that none has, as independent errors."""
    reach = model.base + model.per_distance * nearness.distance + model.per_nearby_error * nearness.nearby_error
    reasons = [*nearness.gaps, *(effect.reason for effect in effects)]
    if not reasons and math.exp(reach) > _WIDEST_CALIBRATED_FACTOR:
        reasons.append(f"the nearest measurements were themselves missed by {math.expm1(nearness.nearby_error):.0%}")
    faster = math.hypot(reach, *(math.log(effect.faster) for effect in effects))
    slower = math.hypot(reach, *(math.log(effect.slower) for effect in effects))
    return Trust(tuple(reasons), math.exp(faster), math.exp(slower))


def _range_model(calibration: Calibration) -> RangeModel:
    """Returns the calibration's model of ranges. A file that was written without one uses the shipped model."""
    model = calibration.range_model or shipped_calibration().range_model
    assert model
    return model


def _host_doubt_us(job: AnyJob, call: str) -> float:
    """Returns how much of a call's time depends on the host, whose speed no scenario states."""
    waits_for_counts = call.startswith("dispatch") and job.workload.mode == "normal" and not job.workload.cached_handle
    return _HOST_WAIT_US if waits_for_counts else 0.0


def assess_evidence(
    job: AnyJob, record: SimulationRecord, setup: RunSetup, *, own_protocol: bool
) -> tuple[Evidence, tuple[str, ...], dict[str, Phase]]:
    """Returns the label, the notes that say why, and the phases with their ranges."""
    nearness = find_nearness(setup, job.calibration.coverage)
    if own_protocol:
        nearness, effects = Nearness(0.0, 0.0, ()), [_OWN_PROTOCOL]
    else:
        effects = find_unmeasured_effects(job, record, setup)
    trust = judge_trust(nearness, effects, _range_model(job.calibration))
    reasons, note = list(trust.reasons), _describe_range(trust.evidence, has_estimates=bool(effects))
    if (misfit := _own_misfit(job)) > min(trust.faster, trust.slower):
        trust = Trust(trust.reasons, max(trust.faster, misfit), max(trust.slower, misfit))
        note = f"9 in 10 of the calibration's own measurements came within {misfit - 1:.0%}"
    if misfit > _POOR_FIT_FACTOR:
        reasons.insert(0, f"the calibration fits badly: it misses its own measurements by a factor of {misfit:.2f}")
    if record.outcome == "corrupt":
        reasons.append("a run that corrupts tokens may finish before its data has arrived")
    phases = dict(record.phases)
    for name, phase in record.phases.items():
        if phase.time_us:
            host_us = 0.0 if own_protocol else _host_doubt_us(job, name)
            phases[name] = phase.model_copy(update={"range_us": trust.range_us(phase.time_us, host_us)})
            if not reasons and host_us > (_POOR_FIT_FACTOR - 1) * phase.time_us:
                reasons.append(f"much of so short a {name} is the host's time, which differs from one host to the next")
    notes = (*reasons, note)
    if SCALED_TO_GPU in job.calibration.fitted_on:
        notes = (*notes, f"the rates and latencies of HBM and the SMs are scaled by {SCALED_TO_GPU}")
    return "extrapolated" if reasons else "calibrated", notes, phases


def _describe_range(evidence: Evidence, *, has_estimates: bool) -> str:
    check = shipped_calibration().range_checks.get("team", {}).get(evidence)
    if has_estimates or not check:
        return "the range includes a guess for what no measurement has"
    return f"such ranges held {check.held:.0%} of the times of teams that were left out of the fit"


def _own_misfit(job: AnyJob) -> float:
    """Returns the p90 error on a user's own rows. Libraries share constants, so a poor fit of one affects all."""
    group = error_group(job.stack.library, job.workload.mode, shares_gpu=job.topology.ranks_share_gpu)
    return max(job.calibration.misfit.get(key, 1.0) for key in ("all", group))
