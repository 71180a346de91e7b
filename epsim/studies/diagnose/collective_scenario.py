"""Works out the scenario that moves the same bytes as one size of an nccl-tests run."""

from dataclasses import dataclass
from typing import Any

from epsim import libraries
from epsim._util.errors import InputError
from epsim._util.units_and_rounding import ceil_div
from epsim.backends.run import run
from epsim.formats.result import Result
from epsim.formats.scenario import MAX_RANKS, Scenario, Stack, Workload
from epsim.inputs.load_topology import read_cluster_description
from epsim.inputs.readers.nccl_tests_run import CollectiveRun
from epsim.job.topology.part_catalogue import match_shipped_gpu
from epsim.studies.diagnose.benchmark_scenario import DEFAULT_TOPOLOGY

_MAX_HIDDEN, _BF16_BYTES = 2**20, 2
_MEASURED_HIDDEN = 4096
"""The measurements of nccl-tests that epsim was fitted to are written as tokens of this size."""
_MAX_TOTAL_TOKENS = 2**18
"""With more, the simulation would be slow. Larger tokens then carry the same bytes."""
_REDUCING_COLLECTIVES = ("reduce_scatter", "all_reduce")


@dataclass(frozen=True)
class CollectiveScenario:
    """The hardware and the library of one run. The workload depends on the size."""

    collective: str
    ranks: int
    base: Scenario
    assumed: dict[str, Any]
    notes: tuple[str, ...]

    def for_size(self, size_bytes: int) -> Scenario:
        """A block is the size over the ranks. A rank has one block, or in an all-to-all one for each rank."""
        elements = max(size_bytes // (self.ranks * _BF16_BYTES), 1)
        num_blocks = self.ranks if self.collective == "alltoall" else 1
        per_block = min(elements // _MEASURED_HIDDEN, _MAX_TOTAL_TOKENS // (num_blocks * self.ranks))
        per_block = max(per_block, ceil_div(elements, _MAX_HIDDEN))
        workload = Workload(
            mode="normal",
            ep=self.ranks,
            tokens=per_block * num_blocks,
            hidden=elements // per_block,
            experts=self.ranks,
            topk=1,
            routing="balanced",
            dispatch_dtype="bf16",
            cached_handle=True,
        )
        return self.base.model_copy(update={"workload": workload})

    def predict(self, size_bytes: int, overrides: dict[str, Any]) -> tuple[Result, tuple[float, float, float]]:
        """Returns the result, and the low, expected and high time in us. Raises `InputError` if the run fails."""
        result = run(self.for_size(size_bytes).override(overrides))
        if result.outcome != "ok":
            raise InputError(f"it fails when simulated ({result.findings[0].id}: {result.findings[0].message})")
        phase = result.phases["combine" if self.collective in _REDUCING_COLLECTIVES else "dispatch"]
        # A combine by all-reduce ends with a copy, which nccl-tests does not make.
        time_us = (phase.kernel_us if self.collective == "all_reduce" else phase.time_us) or 0.0
        low_us, high_us = (bound_us * time_us / (phase.time_us or 1) for bound_us in phase.range_us or (1, 1))
        return result, (low_us, time_us, high_us)


def infer_collective_scenario(logged: CollectiveRun, stated: Scenario) -> CollectiveScenario:
    """Completes the user's scenario from a run that has rows. Raises `InputError` with the reason if epsim cannot."""
    (collective, *others), ranks = logged.collectives, logged.ranks or stated.workload.ep
    if others:
        names = " or ".join(f"{name}_perf" for name in logged.collectives)
        raise InputError(f"the rows may be from {names}; put the command line above them")
    program = f"{collective}_perf"
    if not (library := next((each for each in libraries.find_all() if program in each.variants), None)):
        raise InputError(f"epsim has no model of {program}; run alltoall_perf, which is closest to expert parallelism")
    if not ranks:
        raise InputError("the log does not tell the number of ranks; give --ep")
    if not 1 < ranks <= MAX_RANKS:
        raise InputError(f"epsim compares runs of 2 to {MAX_RANKS} ranks, and this has {ranks}")
    if logged.num_groups > 1:
        raise InputError(f"it ran {logged.num_groups} communicators at once, which epsim does not model")

    variant: Any = library.variants[program]
    stack = Stack(library=library.name, options=variant["options"], env=stated.stack.env, nccl=stated.stack.nccl)
    base = Scenario(cluster=stated.cluster, stack=stack, calibration=stated.calibration)
    gpu = match_shipped_gpu(logged.gpu_names[0]) if len(logged.gpu_names) == 1 else None
    assumed = {}
    if stated.cluster.topology is None:
        assumed["cluster.topology"] = "nvl72" if (gpu or "").startswith("gb") else DEFAULT_TOPOLOGY
    hardware, notes = _logged_hardware(logged, gpu, base.override(assumed), is_stated=not assumed)
    if stated.workload.ep not in (None, ranks):
        notes.append(f"the log has {ranks} ranks, which is used in place of the scenario's {stated.workload.ep}")
    return CollectiveScenario(collective, ranks, base.override(assumed | hardware), assumed, tuple(notes))


def _logged_hardware(
    logged: CollectiveRun, gpu: str | None, scenario: Scenario, *, is_stated: bool
) -> tuple[dict[str, Any], list[str]]:
    """Returns the keys in which the log's header differs from the scenario's cluster, and notes about them."""
    cluster, per_host = read_cluster_description(scenario.cluster), logged.ranks_by_host
    keys: dict[str, Any] = {}
    if len(set(per_host.values())) > 1:
        raise InputError("its hosts have different numbers of ranks, which epsim does not model")
    if gpu and (gpu != match_shipped_gpu(cluster.gpu.name) or cluster.has_assumed_gpu):
        keys["cluster.gpu"] = gpu
    gpus_per_node, ranks_per_host = getattr(cluster, "gpus_per_node", None), max(per_host.values(), default=0)
    if gpus_per_node and (ranks_per_host > gpus_per_node or (ranks_per_host < gpus_per_node and len(per_host) > 1)):
        keys["cluster.gpus_per_node"] = ranks_per_host
    notes = [f"the log has {key} = {value}, which is used in place of the scenario's" for key, value in keys.items()]
    notes = notes if is_stated else []
    if logged.gpu_names and not gpu:
        notes.append(f"the log's GPUs are {' and '.join(logged.gpu_names)}, and the {cluster.gpu.name} is simulated")
    if not per_host:
        notes.append("the log does not list the hosts, so the ranks are taken to fill each node in turn")
    return keys, notes
