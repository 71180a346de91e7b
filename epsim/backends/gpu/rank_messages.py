"""The plan that the parent process gives the ranks, and the reports that they return.

Both are JSON files in the run's folder.
"""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from epsim.backends.gpu.buffer_layout_and_limits import BufferLayout, LowLatencyLayout, NormalLayout
from epsim.backends.gpu.launch.launcher_env import LauncherEnv
from epsim.backends.gpu.nic.settings_and_counters import NicFaults, QpCounters, SoftwareNicSettings
from epsim.libraries.gpu_backend_settings import Startup

CALLS = ("dispatch", "combine")

WaitKind = Literal[
    "barrier", "dispatch", "combine", "layout", "normal dispatch", "normal combine", "credit", "send queue"
]
"""What one of epsim's kernels was waiting for, in the order of `WaitKind` in kernels/watchdog.cuh."""


class RankMessage(BaseModel):
    """The base of the models that are passed to and from the ranks."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class AdapterClass(RankMessage):
    """Where a rank finds an adapter."""

    module: str
    name: str
    file: Path | None = None
    """The module's file, for a module that cannot be imported by name, such as a test or a script."""
    import_path: tuple[str, ...] = ()
    """The folders to search after the rank's own."""

    def __str__(self) -> str:
        return f"{self.module}:{self.name}"


OWN_ADAPTER = AdapterClass(module="epsim.backends.gpu.rank.own_kernels.adapter", name="OwnKernels")


class TrialShape(RankMessage):
    """The sizes of a trial. `max_tokens` is per rank."""

    mode: str
    ep: int
    max_tokens: int
    hidden: int
    experts: int
    topk: int
    use_fp8: bool
    cached_handle: bool = False


class Rings(RankMessage):
    """The ring buffers of epsim's normal-mode kernels, as in `NormalLayout`."""

    num_channels: int
    chunk_tokens: int
    num_stages: int


class QpCheck(RankMessage):
    """DeepEP's low-latency dispatch asserts that it has a QP for each local expert."""

    only_with_rdma: bool = False
    """Whether the check is skipped when every peer is mapped."""
    num_emulated_qps: int | None = None
    """The QP count to check if the NICs are emulated. With None, a kernel reads the count from NVSHMEM's state."""


class OwnKernelSettings(RankMessage):
    """The settings of epsim's own kernels."""

    rings: Rings | None = None
    """This is set in normal mode."""
    qps_per_peer: int = 1
    """The number of a software NIC's QPs to each peer."""
    qp_check: QpCheck | None = None
    needs_ibgda: bool = False
    """Whether real NICs carry the traffic, and the library would post to IBGDA's QPs itself."""
    wait_deadline_s: float = 10.0
    """The deadline of each wait on the device."""


class RankFault(RankMessage):
    """What a fault makes one rank do in one call."""

    delay_s: float = 0.0
    passes_deadline: bool = False
    """Whether the delay is longer than the library waits."""
    skips_call: bool = False
    """Whether the rank does not make the call at all."""
    nic: NicFaults = NicFaults()


class Trial(RankMessage):
    """One dispatch and combine workload to check and time."""

    shape: TrialShape
    topk_idx: list[list[list[int]]]
    """The experts of each token as [rank][token][k], with -1 for none. Ranks may have different numbers of tokens."""
    adapter: AdapterClass = OWN_ADAPTER
    own: OwnKernelSettings = OwnKernelSettings()
    options: dict[str, Any] = {}
    """The options of any other adapter."""
    seed: int = 0
    num_repeats: int = 9
    calls_per_repeat: int = 5
    check_again: bool = True
    """Whether to check one more round, with other counts, after the timed calls."""
    deadline_s: float = 120.0
    """How long the host waits for the set-up, and for each call."""
    p2p_groups: list[int] | None = None
    """A group number per rank. Ranks of one group store into each other's memory, and others use puts and signals."""
    nic: SoftwareNicSettings | None = None
    """If it is set, software NICs carry those puts and signals."""
    faults: dict[int, dict[str, RankFault]] = {}
    """The injected faults, by rank and by call name."""

    @property
    def ep(self) -> int:
        return self.shape.ep

    @property
    def runs_own_kernels(self) -> bool:
        return self.adapter == OWN_ADAPTER

    @property
    def has_remote_peers(self) -> bool:
        return len(set(self.p2p_groups or ())) > 1

    @property
    def is_emulated(self) -> bool:
        """Whether any traffic crosses a software NIC."""
        return self.nic is not None and self.has_remote_peers

    @property
    def layout(self) -> BufferLayout:
        """The buffer layout of epsim's own kernels."""
        sizes = self.shape.model_dump(exclude={"mode", "cached_handle"})
        return NormalLayout(**sizes, **dict(self.own.rings)) if self.own.rings else LowLatencyLayout(**sizes)

    @property
    def buffer_bytes(self) -> int | None:
        return self.layout.buffer_bytes if self.runs_own_kernels else None


class Microbenchmark(RankMessage):
    """One micro-benchmark. `num_sms` and `size_bytes` are per rank."""

    kind: Literal["copy", "read", "write", "sum", "ping_pong", "rendezvous"]
    num_sms: int = 1
    size_bytes: int = 0
    count: int = 1
    """The number of terms of a sum, or of rounds of signals."""


class MicrobenchmarkSet(RankMessage):
    """The micro-benchmarks to time with one number of ranks. `points` holds them by name."""

    ep: int
    points: dict[str, Microbenchmark]
    num_warmups: int = 3
    num_repeats: int = 9
    deadline_s: float = 120.0
    wait_deadline_s: float = 10.0
    buffer_bytes: int = 4096


class RunPlan(RankMessage):
    """Everything that the rank processes do between their start and their exit."""

    trials: list[Trial | MicrobenchmarkSet]
    gpu_by_rank: list[int]
    ranks_per_gpu: int
    max_sms: int
    """Each rank's share of the SMs, so that the grids of all ranks on a GPU are resident together."""
    startup: Startup
    library: Path | None = None
    """epsim's own kernels, if they run."""
    nic_library: Path | None = None
    launcher: LauncherEnv | None = None
    run_idx: int = 0
    """Numbers the runs of one torchrun or Slurm job, so that each has its own keys in the store."""


class Stall(RankMessage):
    """A wait in one of epsim's kernels that reached its deadline."""

    wait_kind: WaitKind
    index: int
    """The expert, channel or QP that was waited on, or -1 for a whole rank."""
    src_rank: int
    seen: int
    """The last value that the wait read."""


class Abort(RankMessage):
    """A start-up step or check of epsim's kernels that failed as it would for the real library."""

    step: Literal["fabric-handle", "no-rdma", "qp-check", "no-ibgda"]
    message: str


class CallTimes(RankMessage):
    """One rank's times for one call, with one entry per repeat."""

    call_us: list[float]
    kernel_us: list[float] = []
    """The time from the main kernel's start to its end. Only epsim's own kernels record it."""
    late_us: float = 0.0
    """The part of `call_us` that an injected delay took."""


class RankReport(RankMessage):
    """What one rank observed in one trial."""

    rank: int
    ending: Literal["finished", "failed", "overdue", "stopped"] = "finished"
    """A rank is overdue if its step passed the deadline, and is stopped because another rank could not go on."""
    is_last: bool = False
    """Whether the rank exits after this trial, with others left to run."""
    has_faults: bool = False
    """Whether the rank got as far as the round with the injected faults."""
    step: str = ""
    """What a rank that did not finish was doing."""
    waited_for: list[int] = []
    """The ranks that had not arrived, if it was in a barrier."""
    failed_at_s: float = 0.0
    """The wall-clock time of its failure."""
    stall: Stall | None = None
    abort: Abort | None = None
    exception: list[str] = []
    """The line that raised an exception, followed by the exception's own lines."""
    output: list[str] = []
    """The last lines that a rank which did not finish printed during the trial."""
    unfinished_qps: list[QpCounters] = []
    """The software NIC's QPs with requests that were posted and did not complete."""
    nic_problems: list[str] = []
    """The software NIC's error and overruns."""
    nic_bytes: dict[str, list[int]] = {}
    """By call, the payload bytes that the software NIC carried to each rank."""
    wrong: dict[str, str] = {}
    """The first difference from the reference, by call."""
    times: dict[str, CallTimes] = {}
    notes: list[str] = []
    """What ran, and what the start-up steps found."""


def plan_path(folder: Path) -> Path:
    return folder / "plan.json"


def report_path(folder: Path, trial_idx: int, rank: int) -> Path:
    return folder / f"trial{trial_idx}.rank{rank}.json"


def unavailable_reason_path(folder: Path, rank: int) -> Path:
    """Returns the file in which a rank says, as plain text, why this machine cannot run the plan."""
    return folder / f"unavailable.rank{rank}.txt"


def bad_input_reason_path(folder: Path, rank: int) -> Path:
    """Returns the file in which a rank says, as plain text, what is wrong with the user's adapter."""
    return folder / f"bad_input.rank{rank}.txt"
