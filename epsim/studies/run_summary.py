"""One simulation, with what a study needs to know beside its result."""

import re
from collections import defaultdict
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from epsim.backends.sim.predict import predict_in_detail
from epsim.engine.simulation import SimulationRecord
from epsim.engine.verbs import Launch, Verb
from epsim.engine.world import World
from epsim.formats.result import Finding, Result, first_fatal
from epsim.job.job import AnyJob
from epsim.job.topology.links import Links

_WIRES = {"nvlink": "NVLink", "pcie": "PCIe", "hbm": "HBM"}


class Estimate(NamedTuple):
    """A figure, and the range in which it is likely to lie."""

    value: float
    low: float
    high: float

    def times(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, self.low * factor, self.high * factor)

    def overlaps(self, other: "Estimate") -> bool:
        return self.low <= other.high and other.low <= self.high


class RunSummary(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    result: Result
    limit: str | None = None
    """The kind of thing that limits the slowest call: NIC, spine, NVLink, PCIe, HBM or SMs."""
    num_sms: int | None = None
    """Those that the main kernels hold."""
    gpu_us: float | None = None
    """What the calls take from computing beside them: each kernel's time, by its share of the SMs."""
    max_over_mean_load: float | None = None

    @property
    def time_us(self) -> Estimate | None:
        """All calls together, if it runs and is timed."""
        if self.result.outcome != "ok" or not any(phase.time_us for phase in self.result.phases.values()):
            return None
        calls = [(phase.time_us or 0.0, *(phase.range_us or (0.0, 0.0))) for phase in self.result.phases.values()]
        return Estimate(*map(sum, zip(*calls, strict=True)))

    @property
    def cause(self) -> Finding | None:
        return first_fatal(self.result.findings)


def simulate_and_summarise(job: AnyJob) -> RunSummary:
    kernels: dict[str, Launch] = {}

    def note_kernel(_: int, verb: Verb) -> Verb:
        if isinstance(verb, Launch):
            kernels[verb.name] = verb
        return verb

    result, verdict = predict_in_detail(job, World(job, rewrite=note_kernel))
    if (point := RunSummary(result=result)).time_us is None:
        return point
    slowest = max(result.phases.values(), key=lambda phase: phase.time_us or 0.0)
    return RunSummary(
        result=result,
        limit=slowest.bottleneck and kind_of_limit(slowest.bottleneck, job.topology.links),
        num_sms=max((kernel.num_sms for kernel in kernels.values() if kernel.main), default=0),
        gpu_us=_gpu_us(job, verdict, kernels),
        max_over_mean_load=job.routing.max_over_mean_load if job.workload.experts else None,
    )


def kind_of_limit(name: str, links: Links) -> str:
    if name not in links.names:
        return "SMs" if "SM" in name else re.sub(r"^rank \d+ ", "", name)
    wire = links.kinds[links.names.index(name)]
    return _WIRES.get(wire) or ("spine" if " -> " in name else "NIC")


def _gpu_us(job: AnyJob, verdict: SimulationRecord, kernels: dict[str, Launch]) -> float:
    """On the busiest rank. A receive hook gives the SMs back while the NICs work, and overlap would use it."""
    has_hook = job.workload.mode == "low_latency" and hasattr(job.options, "return_recv_hook")
    # Over NVLink alone it is the SMs that move the bytes.
    has_hook &= job.topology.nvlink_domain_size < job.workload.ep
    widest = max((kernel.num_sms for kernel in kernels.values()), default=0)
    sm_us: dict[int, float] = defaultdict(float)
    for span in verdict.timeline:
        time_us = (span.end_us or span.start_us) - span.start_us
        if not span.waiting and span.name in kernels:
            sm_us[span.rank] += time_us * kernels[span.name].num_sms
        elif span.waiting and has_hook:
            sm_us[span.rank] -= time_us * widest
    return max([0.0, *sm_us.values()]) / job.topology.num_sms
