"""The devices and settings of one run that QPs, barriers and pipelines all use."""

from dataclasses import dataclass

import simpy

from epsim.engine.devices.flags import Flags, PendingAdds
from epsim.engine.devices.network import Network
from epsim.engine.devices.token_ledger import TokenLedger
from epsim.engine.seeded_schedule import Schedule
from epsim.job.topology.rank_placement import Topology


@dataclass(frozen=True, slots=True)
class Devices:
    """The part of the `World` that a device is given."""

    env: simpy.Environment
    topology: Topology
    network: Network
    ledger: TokenLedger
    flags: list[Flags]
    """All flags that the protocol has allocated, indexed by `Flags.number`."""
    schedule: Schedule | None
    pending_adds: PendingAdds
