"""Reports the bytes that crossed NICs in a simulation, to compare with what a NIC really carried."""

import numpy as np

from epsim._util.arrays import Ints
from epsim.engine.world import World


def nic_bytes(world: World) -> dict[str, Ints]:
    """Returns, by call name, the payload bytes that crossed NICs, as source ranks x target ranks.

    Pass the world that `predict` was given. Puts, gets and the stages of pipelines count, and signals do not. Calls
    that `workload.calls` lists may overlap, so each gets their mean. The result is empty if nothing ran on this world,
    because a rule refused the job or the scenario names a schedule.
    """
    return {name: size_bytes.round().astype(np.int64) for name, size_bytes in world.nic_bytes.items()}
