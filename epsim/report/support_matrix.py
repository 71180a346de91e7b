"""Which library runs on which preset, with nothing stated but the model and the number of ranks."""

from collections.abc import Mapping

from epsim.backends.sim.predict import predict
from epsim.formats.result import first_fatal
from epsim.formats.scenario import Scenario
from epsim.inputs.cluster_graph import presets
from epsim.inputs.resolve import resolve
from epsim.libraries.library import AnyLibrary
from epsim.libraries.rule import check_all

MODEL = "deepseek-v3"
WIDTHS = (8, 16)
"""One node, and two. On NVL72 they are two trays and four."""
RUNS = "runs"


def support(library: AnyLibrary) -> dict[str, dict[str, dict[int, str]]]:
    """By mode, preset and `ep`: `RUNS`, or the id of the finding that stops it."""
    topologies = presets()
    return {
        mode: {topology: {ep: _answer(library, mode, topology, ep) for ep in WIDTHS} for topology in topologies}
        for mode in library.protocols
    }


def summary(answers: Mapping[int, str]) -> str:
    narrow, wide = (answers[ep] for ep in WIDTHS)
    return f"{RUNS} at {WIDTHS[0]}, then {wide}" if narrow == RUNS != wide else narrow


def _answer(library: AnyLibrary, mode: str, topology: str, ep: int) -> str:
    workload = {"model": MODEL, "mode": mode, "ep": ep}
    scenario = Scenario.parse(
        {"cluster": {"topology": topology}, "stack": {"library": library.name}, "workload": workload}
    )
    job = resolve(scenario)
    findings = check_all(library.rules, job)
    # Simulating every cell would take seconds. With these defaults only missing NVLink defeats a job that passes
    # the rules, and a test holds the table to whole runs.
    if not job.topology.has_full_nvlink:
        findings += predict(resolve(scenario.override({"workload.tokens": 1}))).findings
    return cause.id if (cause := first_fatal(findings)) else RUNS
