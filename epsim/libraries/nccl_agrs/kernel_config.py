"""Which protocol a ring collective uses, and the times that follow from it.

NCCL takes the protocol for which its planner expects the shortest time. This module does the same with epsim's times.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from epsim._util.errors import InputError
from epsim.libraries.nccl_agrs.options_and_features import AgRsJob
from epsim.libraries.nccl_agrs.rings import RingHops
from epsim.libraries.shared import nccl_transport
from epsim.libraries.shared.kernel_timing import copy_us
from epsim.libraries.shared.nccl_transport_channels import LL, LL128, SIMPLE, Channels, WireProtocol

Collective = Literal["all_gather", "reduce_scatter", "all_reduce"]

_LL_NETWORK_GBYTES_S = 20
"""Between nodes, LL's FIFOs are in host memory, where the proxy checks each flag. This is the planner's rate."""


@dataclass(frozen=True, kw_only=True)
class RingPlan:
    """One collective as NCCL would run it."""

    collective: Collective
    protocol: WireProtocol
    num_steps: int
    step_bytes: float
    """What a rank sends in one step, with the protocol's flags."""
    busy_us: float
    """The time that a rank's channels need for all steps."""
    transfer_us: float
    """An estimate of the time for which the slowest link, thread or channel is busy."""
    waiting_us: float
    """The time that the steps' latencies add to that."""


class RingPlanner:
    def __init__(self, job: AgRsJob, hops: RingHops) -> None:
        topology, groups = job.topology, nccl_transport.local_groups(job)
        self._job, self._channels, self._num_groups = job, Channels(job), len(set(groups.tolist()))
        via_nic = groups[hops.senders] != groups[hops.receivers]
        routes, links = topology.routes(hops.senders, hops.receivers, via_nic), topology.links
        loads = np.bincount(routes.ravel(), np.tile(hops.shares, len(routes)))
        self._us_per_byte = max(
            (
                copy_us(loads[link], links.gbytes_s[link] * job.constant(job.efficiency_constant(links.kinds[link])))
                for link in np.flatnonzero(loads[1:]) + 1
            ),
            default=0.0,
        )
        self._network_us = self._post_us = 0.0
        if via_nic.any():
            proxy = nccl_transport.make_proxy(job)
            self._network_us = links.latency_us[routes[:, via_nic]].sum(axis=0).mean() + proxy.latency_us
            self._post_us = proxy.command_us
            if proxy.gbytes_s:
                ends = np.concatenate([hops.senders[via_nic], hops.receivers[via_nic]])
                load = np.bincount(ends, np.tile(hops.shares[via_nic], 2)).max()
                self._us_per_byte = max(self._us_per_byte, copy_us(load, proxy.threads * proxy.gbytes_s))

    def plan(self, collective: Collective, block_bytes: int) -> RingPlan:
        """Returns the quickest plan. `block_bytes` is one rank's part of the whole tensor."""
        plans = (self._plan_with(each, collective, block_bytes) for each in allowed_protocols(self._job, collective))
        return min(plans, key=lambda plan: plan.transfer_us + plan.waiting_us)

    def _plan_with(self, protocol: WireProtocol, collective: Collective, block_bytes: int) -> RingPlan:
        num_laps, channels = 2 if collective == "all_reduce" else 1, self._channels
        num_steps, num_network_steps = num_laps * (self._job.workload.ep - 1), num_laps * (self._num_groups - 1)
        step_bytes = block_bytes * protocol.wire_bytes_per_byte
        # The last block that a rank receives is only copied, and not sent on.
        sent_bytes = num_steps * step_bytes
        busy_us = max(channels.send_us(sent_bytes), channels.pcie_us(sent_bytes)) + channels.local_copy_us(block_bytes)
        if protocol is LL and num_network_steps:
            busy_us = max(busy_us, copy_us(num_steps * block_bytes, _LL_NETWORK_GBYTES_S))
        transfer_us = max(busy_us, sent_bytes * self._us_per_byte)
        step_us = channels.step_us(protocol)
        # The engine itself adds the latency of one network hop. Simple pays each twice, since the receiver flushes.
        num_latencies = max(num_network_steps * (2 if protocol is SIMPLE else 1) - 1, 0)
        waiting_us = num_steps * max(step_us, self._post_us) + num_latencies * self._network_us
        if protocol is SIMPLE:
            # A chunk has two slices, so one is sent while the other is on its way.
            waiting_us = max(step_us, waiting_us - transfer_us / 2) + channels.last_chunk_us(block_bytes)
        return RingPlan(
            collective=collective,
            protocol=protocol,
            num_steps=num_steps,
            step_bytes=step_bytes,
            busy_us=busy_us,
            transfer_us=transfer_us,
            waiting_us=waiting_us,
        )


def allowed_protocols(job: AgRsJob, collective: Collective) -> list[WireProtocol]:
    """Returns the protocols that NCCL may use. `NCCL_PROTO` is a list such as `^LL128` or `LL,Simple;allgather:LL`."""
    topology, by_name = job.topology, {each.name.lower(): each for each in (LL, LL128, SIMPLE)}
    is_staged = topology.stages_through_host and nccl_transport.crosses_network(job)
    allowed = [LL, LL128, SIMPLE] if topology.has_full_nvlink and not is_staged else [LL, SIMPLE]
    value = job.stack.env.get("NCCL_PROTO", "")
    for entry in filter(None, value.lower().replace(" ", "").split(";")):
        function, _, listing = entry.rpartition(":")
        names = listing.removeprefix("^").split(",")
        chosen = [each for name, each in by_name.items() if (name in names) != listing.startswith("^")]
        if not (chosen and set(names) <= by_name.keys()):
            raise InputError(f"stack.env.NCCL_PROTO = {value!r}: it must allow one or more of LL, LL128 and Simple")
        if function in ("", collective.replace("_", "")):
            allowed = chosen
    return allowed
