"""Simulates one job, and adds to its result the figures that plans and sweeps need."""

import re
from typing import Literal, NamedTuple

from epsim import libraries
from epsim.backends.sim.predict import predict_in_detail
from epsim.engine.verbs import Launch, Verb
from epsim.engine.world import TimelineSpan, World
from epsim.formats.result import Finding, FrozenModel, Result, first_fatal
from epsim.job.job import AnyJob
from epsim.job.topology.rank_placement import Topology

_LINK_KIND_LABELS = {"pcie": "PCIe", "hbm": "HBM", "host": "host memory"}


class Estimate(NamedTuple):
    """A predicted value, and the range in which the true value is likely to lie."""

    value: float
    low: float
    high: float

    def scale(self, factor: float) -> "Estimate":
        """Returns the estimate multiplied by a positive factor."""
        return Estimate(self.value * factor, self.low * factor, self.high * factor)


class CallProfile(FrozenModel):
    """The parts of one call's time. Without a receive hook, the whole call is one part that holds its SMs."""

    num_sms: int
    send_us: float
    flight_us: float = 0.0
    """The time between the sending and the receiving kernel, in which the NICs work and the call holds no SM."""
    receive_us: float = 0.0

    @property
    def time_us(self) -> float:
        return self.send_us + self.flight_us + self.receive_us

    def scale(self, factor: float) -> "CallProfile":
        return self.model_copy(
            update={key: factor * getattr(self, key) for key in ("send_us", "flight_us", "receive_us")}
        )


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
    def fatal_finding(self) -> Finding | None:
        return first_fatal(self.result.findings)

    @property
    def warnings(self) -> list[Finding]:
        """The warnings that a study shows. It varies the cluster, so not every key can matter to every run."""
        warnings = (finding for finding in self.result.findings if finding.severity == "warning")
        return [finding for finding in warnings if finding.id != "cluster-key-ignored"]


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
            name: _profile_call(job, name, phase.time_us or 0.0, record.timeline, kernels)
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


def _profile_call(
    job: AnyJob, name: str, time_us: float, timeline: list[TimelineSpan], kernels: dict[str, Launch]
) -> CallProfile:
    spans = [span for span in timeline if span.call == name and span.end_us is not None]
    launches = [span for span in spans if not span.waiting]
    num_sms = max((kernels[span.name].num_sms for span in launches if kernels[span.name].main), default=1)
    library = libraries.find(job.stack.library)
    has_hook = library.has_receive_hook and (job.workload.mode == "low_latency" or library.modes_share_kernels)
    # Within one NVLink domain the SMs move the bytes themselves, so a hook frees nothing.
    if not (has_hook and job.topology.nvlink_domain_size < job.workload.ep):
        return CallProfile(num_sms=num_sms, send_us=time_us)
    # The hook moves the longest wait of the slowest rank's last kernel out of that kernel.
    last = max(launches, key=lambda span: span.end_us or 0.0)
    waits_us = [
        ((span.end_us or 0.0) - span.start_us, (last.end_us or 0.0) - (span.end_us or 0.0))
        for span in spans
        if span.waiting and span.rank == last.rank and span.start_us >= last.start_us
    ]
    flight_us, receive_us = max((wait for wait in waits_us if wait[1] >= 0), default=(0.0, 0.0))
    send_us = max(time_us - flight_us - receive_us, 0.0)
    return CallProfile(num_sms=num_sms, send_us=send_us, flight_us=flight_us, receive_us=receive_us)
