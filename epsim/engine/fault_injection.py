"""Injects a scenario's faults into the simulation: link faults before the run, and rank faults as verbs are yielded."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from epsim._util.arrays import Bools, Floats
from epsim._util.errors import InputError, did_you_mean
from epsim.engine import verbs
from epsim.engine.verbs import Verb
from epsim.formats.fault import Fault
from epsim.job.topology.rank_placement import Topology

_REPEATING_KINDS = ("drop_doorbell", "reorder")
"""These faults act on every matching step of one call. The others act once per rank."""


class FaultInjector:
    """Applies the faults of one run, and records which of them fired. Raises `InputError` for one that cannot."""

    def __init__(self, faults: Sequence[Fault], topology: Topology, launch_us: float) -> None:
        self._faults, self._topology, self._launch_us = faults, topology, launch_us
        self._fired_in: dict[tuple[int, int], str] = {}
        """By fault index and rank, the call in which the fault fired."""
        self._steps_seen: dict[int, dict[str, None]] = {rank: {} for fault in faults for rank in fault.rank}
        """For each rank with a fault, the labels of its steps in order, for the error if the fault never fires."""
        self._link_masks = {index: self._match_links(fault.link) for index, fault in enumerate(faults) if fault.link}
        if (last := max(self._steps_seen, default=0)) >= topology.num_ranks:
            raise InputError(f"a fault is aimed at rank {last}, but the ranks are 0 to {topology.num_ranks - 1}")
        for index, fault in enumerate(faults):
            if (fault.num_sms or 0) > topology.num_sms:
                raise InputError(
                    f"fault {index + 1} ({fault.kind}) has num_sms = {fault.num_sms}, so its kernel could never start."
                    f" Give it at most the {topology.num_sms} SMs that a rank has"
                )

    def _match_links(self, name: str) -> Bools:
        """Returns a mask of the link with this name, or of all links of the device with this name."""
        links = self._topology.links
        mask = np.array([name == link or name in ends for link, ends in zip(links.names, links.ends, strict=True)])
        if not mask.any():
            devices = {device for ends in links.ends for device in ends}
            nic = next(filter(None, self._topology.nics[3:]), "node0/nic3")
            hint = did_you_mean(name, devices) if len(devices) < 12 else f"A NIC is named like {nic!r}."
            if self._topology.graph.nodes.get(nic, {}).get("count", 1) > 1:
                hint += " This library stripes over a GPU's NICs, so they count as one."
            raise InputError(f"fault.link = {name!r} is neither a link nor a device. {hint}")
        return mask

    def apply_slow_links(self, gbytes_s: Floats) -> Floats:
        """Returns each link's bandwidth after the `slow_link` faults."""
        for index, mask in self._link_masks.items():
            gbytes_s = np.where(mask, gbytes_s / (self._faults[index].factor or 1), gbytes_s)
        return gbytes_s

    def cut_link_mask(self) -> Bools:
        """Returns a mask of the links that `cut_link` faults take down."""
        masks = [mask for index, mask in self._link_masks.items() if self._faults[index].kind == "cut_link"]
        return np.any([np.zeros(len(self._topology.links.names), bool), *masks], axis=0)

    def skips_call(self, rank: int, call: str) -> bool:
        """Returns whether a `skip_call` fault fires on this rank and call, and records it if so."""
        for index, fault in enumerate(self._faults):
            if fault.kind == "skip_call" and self._can_fire(index, rank, call):
                self._fired_in[index, rank] = call
                return True
        return False

    def apply_to_verb(self, verb: Verb, rank: int, call: str) -> list[Verb]:
        """Returns the verbs that the rank runs when its program yields `verb`."""
        if rank not in self._steps_seen:
            return [verb]
        label = verb.label
        self._steps_seen[rank][f"{call}: {label}"] = None
        label_words = set(label.lower().split())
        before: list[Verb] = []
        for index, fault in enumerate(self._faults):
            matches = self._can_fire(index, rank, call) and set(fault.step.lower().split()) <= label_words
            if matches and (replacement := self._inject(fault, verb, rank)):
                self._fired_in[index, rank] = call
                *inserted, verb = replacement
                before += inserted
        return [*before, verb]

    def _can_fire(self, index: int, rank: int, call: str) -> bool:
        fault = self._faults[index]
        if (index, rank) in self._fired_in:
            return fault.kind in _REPEATING_KINDS and self._fired_in[index, rank] == call
        return rank in fault.rank and fault.call.lower().removesuffix(" 1") in ("", call)

    def _inject(self, fault: Fault, verb: Verb, rank: int) -> list[Verb]:
        """Returns the verbs to insert, followed by `verb` or its replacement. Returns none if the fault cannot act."""
        time_us = fault.time_us or 0.0
        match fault.kind, verb:
            case "drop_doorbell", verbs.Post() if (verb.qps.via_nic(rank, verb.peers) & verb.ring).any():
                return [replace(verb, ring=False)]
            case "drop_doorbell", verbs.RingDoorbell():
                return [verbs.Compute(0)]
            case "reorder", verbs.Put() | verbs.Get() if verb.cargo:
                return [replace(verb, late_us=time_us)]
            case "delay_rank", _:
                return [verbs.Compute(time_us), verb]
            case "kill_rank", _:
                return [verbs.Die(), verb]
            case "take_sms", _:
                body = verbs.Spin() if fault.time_us is None else verbs.Compute(time_us)
                return [*self._launch_on_another_stream("another kernel", body, fault.num_sms or 1, 0.0), verb]
            case "collective", _:
                all_ranks = range(self._topology.num_ranks)
                if fault.num_sms is None:
                    return [verbs.Barrier(fault.name, all_ranks), verb]
                barrier = verbs.Barrier(fault.name, all_ranks, communicator=fault.name)
                return [*self._launch_on_another_stream(fault.name, barrier, fault.num_sms, time_us), verb]
        return []

    def _launch_on_another_stream(self, name: str, body: Verb, num_sms: int, after_us: float) -> list[Verb]:
        kernel = verbs.Launch(name, [iter([body])], num_sms=num_sms)
        return [verbs.Background(iter([verbs.Compute(after_us), kernel])), verbs.Compute(self._launch_us)]

    def check_all_fired(self, links_used: Bools) -> None:
        """Raises `InputError` for a fault that had no effect, because its scenario would pass without testing it."""
        for index, fault in enumerate(self._faults):
            problem = f"fault {index + 1} ({fault.kind}) never fired"
            if fault.link and not links_used[self._link_masks[index]].any():
                raise InputError(f"{problem}: no traffic crosses {fault.link!r}")
            for rank in fault.rank:
                if (index, rank) not in self._fired_in:
                    steps = "; ".join(self._steps_seen[rank])
                    raise InputError(f"{problem}: it found no step of rank {rank} to act on. The steps were: {steps}")
