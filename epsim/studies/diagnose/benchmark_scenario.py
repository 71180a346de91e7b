"""Works out the scenario that a benchmark ran: from its log first, then the user's scenario, then its defaults."""

from dataclasses import dataclass
from typing import Any

from epsim._util.errors import InputError
from epsim.formats.scenario import Scenario
from epsim.inputs.readers.benchmark_log import BenchmarkLog
from epsim.inputs.resolve.workload import resolve_model
from epsim.libraries.benchmark_format import WORKLOAD_SIZES

DEFAULT_TOPOLOGY = "h100-ib"


@dataclass(frozen=True)
class BenchmarkScenario:
    """The scenario that a benchmark ran, with how certain it is."""

    scenario: Scenario
    assumed: dict[str, Any]
    """The values that neither the log nor the user states, by dotted key."""
    notes: tuple[str, ...]
    matches_log: bool
    """Whether the log's figures agree with the scenario's sizes."""


def infer_benchmark_scenario(benchmark: BenchmarkLog, stated: Scenario) -> BenchmarkScenario:
    """Completes the user's scenario from a log that has results. Raises `InputError` if the log has too many ranks."""
    assert benchmark.script
    given = _stated_keys(stated)
    sizes = {f"workload.{name}": benchmark.settings[name] for name in WORKLOAD_SIZES if name in benchmark.settings}
    program = {"stack.library": benchmark.library, "workload.mode": benchmark.script.mode}
    inferred = benchmark.script.infer_scenario(benchmark, given | sizes | program)

    logged: dict[str, Any] = {**sizes, **inferred.implied, **program}
    known = given | logged
    defaults = {"cluster.topology": DEFAULT_TOPOLOGY, **inferred.defaults}
    assumed = {key: value for key, value in defaults.items() if key not in known}
    ep, last_rank = (known | assumed).get("workload.ep"), max(benchmark.ranks, default=0)
    if ep is not None and last_rank >= ep:
        raise InputError(f"workload.ep = {ep}: the log has a result of rank {last_rank}")

    replaced = [
        f"the log has {key} = {value}, which is used in place of the scenario's {given[key]}"
        for key, value in logged.items()
        if given.get(key, value) != value
    ]
    return BenchmarkScenario(
        scenario=stated.model_copy(update={"expect": None}).override({**inferred.hard_coded, **assumed, **logged}),
        assumed=assumed,
        notes=(*replaced, *inferred.notes, *inferred.contradictions),
        matches_log=not inferred.contradictions,
    )


def _stated_keys(stated: Scenario) -> dict[str, Any]:
    """Returns the values that the user's scenario gives, by dotted key. Naming a model gives its sizes."""
    tables = {"cluster": stated.cluster, "stack": stated.stack, "workload": stated.workload}
    given = {f"{name}.{key}": value for name, table in tables.items() for key, value in table if value is not None}
    given |= {f"stack.options.{key}": value for key, value in stated.stack.options.items()}
    if stated.workload.model:
        model = resolve_model(stated.workload, "normal")
        given |= {f"workload.{key}": getattr(model, key) for key in ("hidden", "experts", "topk")}
    return given
