"""Simulates one job, and adds to its result the figures that plans and sweeps need."""

import re
from typing import Literal, NamedTuple

from epsim._util.garbage_collection import paused_garbage_collection
from epsim.backends.sim.predict import predict_in_detail
from epsim.engine.verbs import Launch, Verb
from epsim.engine.world import World
from epsim.formats.result import Finding, FrozenModel, Result, first_fatal
from epsim.job.job import AnyJob
from epsim.job.topology.rank_placement import Topology
from epsim.studies.step.call_profile import CallProfile, profile_call

_LINK_KIND_LABELS = {"pcie": "PCIe", "hbm": "HBM", "host": "host memory"}


class Estimate(NamedTuple):
    """A predicted value, and the range in which the true value is likely to lie."""

    value: float
    low: float
    high: float

    def scale(self, factor: float) -> "Estimate":
        """Returns the estimate multiplied by a positive factor."""
        return Estimate(self.value * factor, self.low * factor, self.high * factor)


class RunSummary(FrozenModel):
    """The result of one simulation, with derived figures. They are None if the run fails or has no times."""

    format: Literal[1] = 1
    result: Result
    bottleneck_kind: str | None = None
    """The kind of resource that limits the slowest call: NIC, spine, NVLink or xGMI, PCIe, HBM or SMs."""
    num_sms: int | None = None
    """The largest number of SMs that a main kernel occupies."""
    calls: dict[str, CallProfile] = {}
    """How each call uses the slowest rank's SMs."""
    max_over_mean_load: float | None = None
    """The load of the busiest rank, divided by the mean load of all ranks."""

    @property
    def total_us(self) -> Estimate | None:
        """The sum of the times of all calls, or None if the run fails or has no times."""
        if self.result.outcome != "ok" or not any(phase.time_us for phase in self.result.phases.values()):
            return None
        calls = [(phase.time_us or 0.0, *(phase.range_us or (0.0, 0.0))) for phase in self.result.phases.values()]
        return Estimate(*map(sum, zip(*calls, strict=True)))

    @property
    def reasons(self) -> tuple[str, ...]:
        """Why the times are extrapolated. A prediction's last note is on its range instead."""
        return self.result.evidence_notes[:-1] if self.result.evidence == "extrapolated" else ()

    @property
    def fatal_finding(self) -> Finding | None:
        return first_fatal(self.result.findings)

    @property
    def warnings(self) -> list[Finding]:
        """The warnings that a study shows. It varies the cluster, so not every key can matter to every run."""
        warnings = (finding for finding in self.result.findings if finding.severity == "warning")
        return [finding for finding in warnings if finding.id != "cluster-key-ignored"]


@paused_garbage_collection()
def simulate_and_summarise(job: AnyJob) -> RunSummary:
    """Simulates a job once. Worker processes call this, so its argument and its result can be pickled."""
    kernels: dict[str, Launch] = {}

    def record_launch(_: int, verb: Verb) -> Verb:
        if isinstance(verb, Launch):
            kernels[verb.name] = verb
        return verb

    result, record = predict_in_detail(job, World(job, rewrite=record_launch))
    if (summary := RunSummary(result=result)).total_us is None:
        return summary
    slowest = max(result.phases.values(), key=lambda phase: phase.time_us or 0.0)
    return RunSummary(
        result=result,
        bottleneck_kind=slowest.bottleneck and _classify_bottleneck(slowest.bottleneck, job.topology),
        num_sms=max((kernel.num_sms for kernel in kernels.values() if kernel.main), default=0),
        calls={
            name: profile_call(job, name, phase.time_us or 0.0, record.timeline, kernels)
            for name, phase in result.phases.items()
        },
        max_over_mean_load=job.routing.max_over_mean_load if job.workload.experts else None,
    )


def _classify_bottleneck(name: str, topology: Topology) -> str:
    """Returns the kind of the named link or rate limit, such as "NIC" or "SMs"."""
    links = topology.links
    if name not in links.names:
        return "SMs" if "SM" in name else re.sub(r"^(rank \d+|\S+/\S+) ", "", name)
    link_kind = links.kinds[links.names.index(name)]
    if link_kind == "nvlink":
        return topology.gpu.scale_up_name
    return _LINK_KIND_LABELS.get(link_kind) or ("spine" if " -> " in name else "NIC")
