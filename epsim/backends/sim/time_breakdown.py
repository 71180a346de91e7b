"""Splits a predicted time into wire, SM, waiting and empirical parts.

The parts overlap in a real call, so they are defined by removing one after another and simulating again. A cost that
is hidden behind a slower one counts for nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from epsim import libraries
from epsim.backends.sim.predict import run_protocol
from epsim.engine.world import World
from epsim.job.job import AnyJob
from epsim.job.time_model_constants import EFFICIENCY, MESSAGE_RATE_SHARE, Constant

_SPEED_UP = 1e6
"""A cost is removed by making it this many times smaller, since the engine takes no infinite rate."""


@dataclass(frozen=True, kw_only=True)
class TimeParts:
    """The parts of one call's time, which add up to it."""

    wire_us: float
    """The time that the busiest NVLink, PCIe or network link needs for its bytes."""
    sm_us: float
    """The time that kernel launches, and the limited rates of the SMs, HBM and CPU proxies, add."""
    waiting_us: float
    """The rest: latency, barriers, ring credits and late ranks."""
    empirical_us: float
    """The time that the empirical constants add. They are fitted delays with no simulated mechanism."""


def time_breakdown(job: AnyJob) -> dict[str, TimeParts]:
    """Returns the parts of each call's time, for a job that runs in program order and lists no `workload.calls`.

    Listed calls overlap each other, so the bytes on a link cannot be assigned to one of them.
    """
    library, world = libraries.find(job.stack.library), World(job)
    record = run_protocol(job, library, world, audit=False)
    is_wire = np.array([kind != "hbm" for kind in job.topology.links.kinds])
    link_constants = {job.efficiency_constant(kind).name for kind in EFFICIENCY if kind != "hbm"}
    link_constants |= {name for name in job.constants_used if name.startswith(MESSAGE_RATE_SHARE.name)}

    def times_without(is_removed: Callable[[Constant], bool]) -> dict[str, float]:
        faster = {
            name: job.calibration.constants.get(name, constant.initial) / _SPEED_UP**constant.power
            for name, constant in job.constants_used.items()
            if is_removed(constant)
        }
        calibration = job.calibration.model_copy(update={"constants": job.calibration.constants | faster})
        phases = run_protocol(replace(job, calibration=calibration), library, audit=False).phases
        return {name: phase.time_us or 0.0 for name, phase in phases.items()}

    simulated_us = times_without(lambda constant: constant.empirical)
    links_only_us = times_without(lambda constant: constant.name not in link_constants)
    parts = {}
    for name, phase in record.phases.items():
        total_us, link_bytes = phase.time_us or 0.0, record.traffic_bytes[name]
        # The fabric solver has a tolerance, so removing a hidden cost can lengthen a time slightly.
        without_empirical_us = min(simulated_us[name], total_us)
        without_sms_us = min(links_only_us[name], without_empirical_us)
        link_us = link_bytes / world.network.capacities[: len(link_bytes)]
        wire_us = min(float(link_us[is_wire].max()), without_sms_us)
        parts[name] = TimeParts(
            wire_us=wire_us,
            sm_us=without_empirical_us - without_sms_us,
            waiting_us=without_sms_us - wire_us,
            empirical_us=total_us - without_empirical_us,
        )
    return parts
