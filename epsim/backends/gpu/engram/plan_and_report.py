"""The plan that the process of an Engram fetch is given, and the report that it returns."""

from pathlib import Path

from epsim.backends.gpu.nic.settings_and_counters import SoftwareNicSettings
from epsim.backends.gpu.rank_messages import RankMessage

ENTRIES_PER_RANK = 512
"""The size of each rank's share of the table, which a scenario does not describe."""


class FetchPlan(RankMessage):
    """The settings of one Engram fetch. Those without a description are as in `FetchPattern`."""

    kernel_library: Path
    nic_library: Path
    nic: SoftwareNicSettings
    peers: list[list[int]]
    ranks_per_peer: int
    num_contexts: int
    qp_depth: int
    entry_bytes: int
    gets_per_doorbell: int
    gets_per_block: int
    ring_last_get: bool
    use_mcst: bool
    nic_handler: int
    """The value of a QP's `nic_handler`."""
    cpu_proxy: bool
    """Whether that handler leaves it to the CPU to ring the doorbell."""
    seed: int

    @property
    def table_entries(self) -> int:
        """The number of entries that can be read through one peer."""
        return ENTRIES_PER_RANK * self.ranks_per_peer


class StuckKernel(RankMessage):
    """A kernel that was still running when no QP had moved for `idle_s`."""

    rank: int
    kernel: str
    idle_s: float


class FetchReport(RankMessage):
    """What an Engram fetch observed. It is repeated, and stops at the first run that fails."""

    counters: list[list[list[list[int]]]]
    """Each QP's numbers of posted, rung and completed requests in the last run, as [rank][peer][context][3]."""
    stuck: StuckKernel | None = None
    wrong: str | None = None
    """The first fetched entry that differs from the peer's table, if any does."""
    times_us: list[float] = []
