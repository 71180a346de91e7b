"""Injects a scenario's faults: into the links before a run, and among the verbs during it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from epsim._util.arrays import Bools, Floats
from epsim._util.errors import InputError, suggestion
from epsim.engine import verbs
from epsim.engine.verbs import Verb
from epsim.formats.fault import Fault
from epsim.job.topology.rank_placement import Topology

_LASTING = ("drop_doorbell", "reorder")
"""These act on every step of the call that they match. The others act once."""


class Faults:
    def __init__(self, faults: Sequence[Fault], topology: Topology, launch_us: float) -> None:
        self._faults, self._topology, self._launch_us = faults, topology, launch_us
        self._fired_in: dict[tuple[int, int], str] = {}
        """The call in which each fault fired on each of its ranks."""
        self._seen: dict[int, dict[str, None]] = {rank: {} for fault in faults for rank in fault.rank}
        self._links = {index: self._links_named(fault.link) for index, fault in enumerate(faults) if fault.link}
        if (last := max(self._seen, default=0)) >= topology.num_ranks:
            raise InputError(f"a fault is aimed at rank {last}, and the ranks are 0 to {topology.num_ranks - 1}")
        for index, fault in enumerate(faults):
            if (fault.num_sms or 0) > topology.num_sms:
                raise InputError(
                    f"fault {index + 1} ({fault.kind}) has num_sms = {fault.num_sms}, so its kernel could never start."
                    f" Give it at most the {topology.num_sms} SMs that a rank has"
                )

    def _links_named(self, name: str) -> Bools:
        links = self._topology.links
        named = np.array([name == own or name in ends for own, ends in zip(links.names, links.ends, strict=True)])
        if not named.any():
            devices = {device for ends in links.ends for device in ends}
            hint = suggestion(name, devices) if len(devices) < 12 else "A NIC is named like 'node0/nic3'."
            raise InputError(f"fault.link = {name!r} is neither a link nor a device. {hint}")
        return named

    def slowed(self, gbytes_s: Floats) -> Floats:
        for index, links in self._links.items():
            gbytes_s = np.where(links, gbytes_s / (self._faults[index].factor or 1), gbytes_s)
        return gbytes_s

    def cut(self) -> Bools:
        cuts = [links for index, links in self._links.items() if self._faults[index].kind == "cut_link"]
        return np.any([np.zeros(len(self._topology.links.names), bool), *cuts], axis=0)

    def skips(self, rank: int, call: str) -> bool:
        for index, fault in enumerate(self._faults):
            if fault.kind == "skip_call" and self._is_due(index, rank, call):
                self._fired_in[index, rank] = call
                return True
        return False

    def in_place_of(self, verb: Verb, rank: int, call: str) -> list[Verb]:
        """What the rank does when its program says `verb`."""
        if rank not in self._seen:
            return [verb]
        label = verbs.label(verb)
        self._seen[rank][f"{call}: {label}"] = None
        before: list[Verb] = []
        for index, fault in enumerate(self._faults):
            aimed = self._is_due(index, rank, call) and set(fault.step.lower().split()) <= set(label.lower().split())
            if aimed and (changed := self._apply(fault, verb, rank)):
                self._fired_in[index, rank] = call
                *inserted, verb = changed
                before += inserted
        return [*before, verb]

    def _is_due(self, index: int, rank: int, call: str) -> bool:
        fault = self._faults[index]
        if (index, rank) in self._fired_in:
            return fault.kind in _LASTING and self._fired_in[index, rank] == call
        return rank in fault.rank and fault.call.lower().removesuffix(" 1") in ("", call)

    def _apply(self, fault: Fault, verb: Verb, rank: int) -> list[Verb]:
        """The verbs that stand in for `verb`, the last being itself; none if the fault cannot act on it."""
        time_us = fault.time_us or 0.0
        match fault.kind, verb:
            case "drop_doorbell", verbs.Post() if (verb.qps.via_nic(rank, verb.peers) & verb.ring).any():
                return [replace(verb, ring=False)]
            case "drop_doorbell", verbs.Ring():
                return [verbs.Compute(0)]
            case "reorder", verbs.Put() | verbs.Get() if verb.cargo:
                return [replace(verb, late_us=time_us)]
            case "delay_rank", _:
                return [verbs.Compute(time_us), verb]
            case "kill_rank", _:
                return [verbs.Die(), verb]
            case "take_sms", _:
                work = verbs.Spin() if fault.time_us is None else verbs.Compute(time_us)
                return [*self._on_another_stream("another kernel", work, fault.num_sms or 1, 0.0), verb]
            case "collective", _:
                everyone = range(self._topology.num_ranks)
                if fault.num_sms is None:
                    return [verbs.Barrier(fault.name, everyone), verb]
                barrier = verbs.Barrier(fault.name, everyone, communicator=fault.name)
                return [*self._on_another_stream(fault.name, barrier, fault.num_sms, time_us), verb]
        return []

    def _on_another_stream(self, name: str, work: Verb, num_sms: int, after_us: float) -> list[Verb]:
        kernel = verbs.Launch(name, [iter([work])], num_sms=num_sms)
        return [verbs.Background(iter([verbs.Compute(after_us), kernel])), verbs.Compute(self._launch_us)]

    def check_all_fired(self, links_used: Bools) -> None:
        """A fault that did nothing would make a scenario pass for no reason."""
        for index, fault in enumerate(self._faults):
            name = f"fault {index + 1} ({fault.kind}) never fired"
            if fault.link and not links_used[self._links[index]].any():
                raise InputError(f"{name}: no traffic crosses {fault.link!r}")
            for rank in fault.rank:
                if (index, rank) not in self._fired_in:
                    steps = "; ".join(self._seen[rank])
                    raise InputError(f"{name}: it found no step of rank {rank} to act on. Those were: {steps}")
