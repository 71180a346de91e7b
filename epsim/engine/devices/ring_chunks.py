"""The timed model of a pipeline's ring buffers that follows every chunk and every credit.

It is the slow reference that the flow model is tested against.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from epsim._util.arrays import Floats
from epsim.engine.devices.pipeline import Pipeline
from epsim.engine.devices.pipeline_hops import OnLanesFinished, PipelineHop, StarvedRing, with_queueing
from epsim.engine.devices.ring_endpoints import RingEndpoint, build_endpoints
from epsim.engine.devices.shared_devices import Devices
from epsim.engine.devices.trace import Origin, TraceEvent
from epsim.engine.simpy_events import call_at
from epsim.fabric.flow_paths import FlowPaths


@dataclass(eq=False)
class _TimedEndpoint(RingEndpoint):
    started: int = 0
    awaits_credit: bool = False


class RingChunkModel:
    """Moves one pipeline's tokens chunk by chunk. Each rank's endpoints start when that rank joins."""

    def __init__(
        self, devices: Devices, pipeline: Pipeline, hops: list[PipelineHop], on_finished: OnLanesFinished
    ) -> None:
        self._devices, self._env, self._on_finished = devices, devices.env, on_finished
        self._joined: dict[int, Origin] = {}
        self._least_us = {id(hop): _least_us(hop, devices.network.capacities) for hop in hops}
        self._endpoints = build_endpoints(_TimedEndpoint, hops, pipeline.channels)
        self._num_endpoints_left = np.bincount([endpoint.lane for endpoint in self._endpoints])

    def join(self, origin: Origin, event: TraceEvent | None, token_tag: int) -> None:
        self._joined[origin.rank] = origin
        for endpoint in self._endpoints:
            if endpoint.rank == origin.rank:
                self._try_to_send(endpoint)

    def starved_rings(self) -> list[StarvedRing]:
        return [ring for endpoint in self._endpoints if (ring := endpoint.as_starved())]

    def _try_to_send(self, endpoint: _TimedEndpoint) -> None:
        """Starts the endpoint's next transfer if it is idle, and has both tokens and credit."""
        hop, num_tokens = endpoint.hop, endpoint.next_chunk
        if endpoint.rank not in self._joined or not num_tokens or endpoint.started > endpoint.sent:
            return
        if endpoint.credited < endpoint.credit_needed:
            self._wait_for_credit(endpoint)
            return
        endpoint.started += num_tokens
        earliest_us = self._env.now + self._least_us[id(hop)][endpoint.leg] * num_tokens / endpoint.total
        self._devices.network.send(
            FlowPaths(hop.links[:, [endpoint.leg]], hop.token_bytes[:, [endpoint.leg]]),
            np.array([float(num_tokens)]),
            lambda _, sent_us: call_at(self._env, max(sent_us[0], earliest_us), partial(self._on_sent, endpoint)),
        )

    def _on_sent(self, endpoint: _TimedEndpoint) -> None:
        endpoint.sent = endpoint.started
        landing_us = self._env.now + endpoint.hop.latency_us[endpoint.leg]
        call_at(self._env, landing_us, partial(self._on_landed, endpoint, endpoint.sent))
        for producer in endpoint.producers:
            self._return_credit(producer)
        self._try_to_send(endpoint)

    def _on_landed(self, endpoint: _TimedEndpoint, tail: int) -> None:
        endpoint.landed = tail
        self._return_credit(endpoint)
        for consumer in endpoint.consumers:
            self._try_to_send(consumer)
            if consumer.hop.waits_for_full_chunk:  # Staging a token frees its slot before the chunk is sent.
                for producer in consumer.producers:
                    self._return_credit(producer)
        if tail == endpoint.total:
            self._num_endpoints_left[endpoint.lane] -= 1
            if not self._num_endpoints_left[endpoint.lane]:
                self._on_finished(np.array([endpoint.lane]), np.array([self._env.now]))

    def _return_credit(self, sender: _TimedEndpoint) -> None:
        if not (num_freed := sender.free_slots()):
            return
        if heads := sender.hop.stage.heads:
            post_id = self._devices.new_post_id(self._joined.get(sender.target) or self._joined[sender.source])
            heads.qps.post(sender.credit_request(num_freed, post_id), None)
        else:
            arrival_us = self._env.now + sender.hop.latency_us[sender.leg]
            call_at(self._env, arrival_us, partial(self._on_credit, sender, sender.returned))

    def _wait_for_credit(self, sender: _TimedEndpoint) -> None:
        # Without `Heads` there is no flag to wait on, because `_return_credit` calls the sender itself.
        if (heads := sender.hop.stage.heads) and not sender.awaits_credit:
            sender.awaits_credit, head = True, int(sender.credit_needed)
            reached = heads.flags.wait(sender.source, np.array([sender.head_word]), head)
            reached.callbacks.append(lambda _: self._on_credit(sender, head))

    def _on_credit(self, sender: _TimedEndpoint, head: int) -> None:
        sender.credited, sender.awaits_credit = max(sender.credited, head), False
        self._try_to_send(sender)


def _least_us(hop: PipelineHop, capacities: Floats) -> Floats:
    """Returns the time that each leg's warps need. This model does not follow their accesses either."""
    if not hop.has_warps:
        return np.zeros_like(hop.latency_us)
    return with_queueing(*hop.warps_and_hbm_us(hop.link_us(capacities)))
