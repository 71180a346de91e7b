"""What a software NIC is told to do, and what it reports. Importing this module needs no GPU."""

from epsim.formats.result import FrozenModel


class SoftwareNicSettings(FrozenModel):
    """The settings of each rank's software NIC."""

    gbytes_s: float
    """The rate of its port. A request is never delivered sooner than this rate and `latency_us` allow."""
    latency_us: float
    seed: int = 0
    """Seeds the order in which it serves its QPs."""


class NicFaults(FrozenModel):
    """The faults that one NIC acts out. A signal is an atomic or an inline write, and a peer is a rank."""

    drop_put_doorbell: bool = False
    """Whether the NIC misses every doorbell that follows a put. A later doorbell on the QP still covers the put."""
    drop_signal_doorbell: bool = False
    """Whether the NIC misses every doorbell that follows a signal."""
    puts_late_us: float = 0.0
    """Each put lands this much later than it would, so that the signals after it overtake it."""
    slowdown_by_peer: dict[int, float] = {}
    """The factor by which the rate to a peer is divided."""
    cut_peers: tuple[int, ...] = ()
    """The peers to which nothing is delivered."""


class QpCounters(FrozenModel):
    """How many requests one QP has had posted, announced by a doorbell, and completed."""

    peer: int
    qp: int
    posted: int
    rung: int
    completed: int
