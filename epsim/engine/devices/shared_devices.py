"""The devices and settings of one run that QPs, barriers and pipelines all use."""

from dataclasses import dataclass, field

import simpy

from epsim.engine.devices.flags import Flags
from epsim.engine.devices.message_costs import MessageCosts
from epsim.engine.devices.network import Network
from epsim.engine.devices.token_ledger import TokenLedger
from epsim.engine.devices.trace import Origin, Trace
from epsim.engine.scheduling.scheduler import Scheduler
from epsim.job.topology.rank_placement import Topology


@dataclass(frozen=True, slots=True)
class Devices:
    """The part of the `World` that a device is given."""

    env: simpy.Environment
    topology: Topology
    network: Network
    message_costs: MessageCosts
    ledger: TokenLedger
    scheduler: Scheduler | None
    """It is None in a timed run, whose trace stays empty."""
    trace: Trace
    flags: list[Flags] = field(default_factory=list)
    """All flags that the protocol has allocated, indexed by `Flags.number`."""
    posts: list[Origin] = field(default_factory=list)
    """Every step that has posted requests, indexed by their `POST_ID`."""

    def new_post_id(self, origin: Origin) -> int:
        self.posts.append(origin)
        return len(self.posts) - 1
