"""Works out which library runs on which topology preset, when a scenario sets only the model and the EP size."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from epsim.backends.sim.predict import predict
from epsim.formats.result import first_fatal
from epsim.formats.scenario import Scenario
from epsim.inputs.resolve import resolve
from epsim.libraries.library import AnyLibrary
from epsim.libraries.vendor import check_vendor_and_rules

MODEL = "deepseek-v3"
EP_SIZES = (8, 16)
"""The EP sizes of one node and of two. On NVL72 they are two trays and four."""
RUNS = "runs"


def build_support_matrix(library: AnyLibrary, topologies: Collection[str]) -> dict[str, dict[str, dict[int, str]]]:
    """Returns `RUNS` or the id of the first fatal finding, keyed by mode, then by preset, then by EP size."""
    return {
        mode: {
            topology: {ep: _runs_or_finding_id(library, mode, topology, ep) for ep in EP_SIZES}
            for topology in topologies
        }
        for mode in library.protocols
    }


def group_support(matrix: Mapping[str, Mapping[str, Mapping[int, str]]]) -> Iterator[tuple[str, str, list[str]]]:
    """Yields modes, an answer and the presets that give it. Modes with the same answers everywhere are joined."""
    modes_by_answers = defaultdict[tuple[tuple[str, str], ...], list[str]](list)
    for mode, by_topology in matrix.items():
        modes_by_answers[tuple((name, _summarise(answers)) for name, answers in by_topology.items())].append(mode)
    for answers, modes in modes_by_answers.items():
        for answer in sorted({answer for _, answer in answers}, key=lambda each: (not each.startswith(RUNS), each)):
            yield ", ".join(modes), answer, [name for name, its_answer in answers if its_answer == answer]


def _summarise(answers: Mapping[int, str]) -> str:
    """Returns a preset's answers at both EP sizes as one phrase."""
    one_node, two_nodes = (answers[ep] for ep in EP_SIZES)
    if one_node == RUNS and two_nodes != RUNS:
        return f"{RUNS} at {EP_SIZES[0]}, then {two_nodes}"
    return one_node


def _runs_or_finding_id(library: AnyLibrary, mode: str, topology: str, ep: int) -> str:
    workload = {"model": MODEL, "mode": mode, "ep": ep}
    scenario = Scenario.parse(
        {"cluster": {"topology": topology}, "stack": {"library": library.name}, "workload": workload}
    )
    job = resolve(scenario)
    findings = check_vendor_and_rules(job)
    # Simulating every cell would take seconds. With these defaults, a job that passes the rules fails only where
    # NVLink is missing. A test compares each kind of hardware with a full simulation.
    if not (job.topology.has_full_nvlink or first_fatal(findings)):
        findings += predict(resolve(scenario.override({"workload.tokens": 1}))).findings
    return cause.id if (cause := first_fatal(findings)) else RUNS
