"""Records how one simulated call uses the slowest rank's SMs, so that a layer can replay it on one GPU."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from epsim import libraries
from epsim.engine.verbs import Launch
from epsim.engine.world import TimelineSpan
from epsim.formats.result import FrozenModel
from epsim.job.job import AnyJob


class CallPart(NamedTuple):
    num_sms: int
    """The SMs that a kernel holds, or 0 between two kernels."""
    time_us: float


class CallProfile(FrozenModel):
    num_sms: int
    """The SMs of the main kernel."""
    parts: tuple[CallPart, ...]
    """The whole call or, if it has a receive hook, what comes before the hook."""
    flight_us: float = 0.0
    """The time between the sending and the receiving kernel, in which the NICs work and the call holds no SM."""
    receive_us: float = 0.0

    @classmethod
    def of_one_kernel(cls, num_sms: int, time_us: float, **hook_us: float) -> "CallProfile":
        return cls(num_sms=num_sms, parts=(CallPart(num_sms, time_us),), **hook_us)

    @property
    def time_us(self) -> float:
        return sum(part.time_us for part in self.parts) + self.flight_us + self.receive_us

    def scale(self, factor: float) -> "CallProfile":
        parts = tuple(CallPart(num_sms, factor * time_us) for num_sms, time_us in self.parts)
        hook_us = {"flight_us": factor * self.flight_us, "receive_us": factor * self.receive_us}
        return CallProfile(num_sms=self.num_sms, parts=parts, **hook_us)


def profile_call(
    job: AnyJob, name: str, time_us: float, timeline: Sequence[TimelineSpan], kernels: Mapping[str, Launch]
) -> CallProfile:
    """Returns the profile of the call `name`, which took `time_us`. `kernels` holds its launches by name."""
    ended = [(span, span.end_us) for span in timeline if span.call == name and span.end_us is not None]
    launches = [(span, end_us) for span, end_us in ended if not span.waiting]
    num_sms = max((kernels[span.name].num_sms for span, _ in launches if kernels[span.name].main), default=1)
    if not launches:
        return CallProfile.of_one_kernel(num_sms, time_us)
    last, last_end_us = max(launches, key=lambda launch: launch[1])
    if _can_use_hook(job):
        # The hook moves the longest wait of the last kernel out of that kernel.
        waits_us = [
            (end_us - span.start_us, last_end_us - end_us)
            for span, end_us in ended
            if span.waiting and span.rank == last.rank and last.start_us <= span.start_us and end_us <= last_end_us
        ]
        flight_us, receive_us = max(waits_us, default=(0.0, 0.0))
        send_us = max(time_us - flight_us - receive_us, 0.0)
        return CallProfile.of_one_kernel(num_sms, send_us, flight_us=flight_us, receive_us=receive_us)
    parts, now_us = [], last_end_us - time_us
    for span, end_us in launches:
        if span.rank == last.rank and end_us > now_us:
            start_us = max(span.start_us, now_us)
            parts += [CallPart(0, start_us - now_us), CallPart(kernels[span.name].num_sms, end_us - start_us)]
            now_us = end_us
    return CallProfile(num_sms=num_sms, parts=tuple(parts))


def _can_use_hook(job: AnyJob) -> bool:
    """Within one NVLink domain the SMs move the bytes themselves, so a hook frees nothing."""
    library = libraries.find(job.stack.library)
    has_hook = library.has_receive_hook and (job.workload.mode == "low_latency" or library.modes_share_kernels)
    return has_hook and job.topology.nvlink_domain_size < job.workload.ep
