"""Lists the warnings and failures of a plan's candidates, each with its cause and its fix."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from epsim.engine.known_failures import is_known_failure
from epsim.formats.result import Finding
from epsim.report.blocks import Block
from epsim.report.console import heading, printable, table
from epsim.report.plan.formatting import join_with_and, library_label, topology_label
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.planner import Plan
from epsim.studies.plan.selection import group_by

_MAX_SUMMARISED = 3


def summarise_warnings(shown: Sequence[Candidate]) -> Iterator[str]:
    """Yields one sentence for each kind of warning among the candidates, and only names the kinds past a few."""
    first: dict[str, tuple[Candidate, Finding]] = {}
    for each in shown:
        first |= {finding.id: (each, finding) for finding in each.warnings if finding.id not in first}
    for each, finding in list(first.values())[:_MAX_SUMMARISED]:
        yield f"Warning for {topology_label(each)}: {printable(finding.message.splitlines()[0]).removesuffix('.')}."
    if others := list(first)[_MAX_SUMMARISED:]:
        yield f"The details have further warnings: {join_with_and(others)}."


def finding_blocks(plan: Plan, shown: Sequence[Candidate]) -> Iterator[Block]:
    """Yields the warnings of the candidates that the tables show, and then the failures of all candidates."""
    yield from _section("Warnings", plan, shown, lambda each: each.warnings)
    # The user did not ask for the batch at which the search starts, so a failure that a smaller one avoids is no news.
    works = set() if plan.request.stated_batches else {each.deployment for each in plan.at_largest_batch}
    others = [each for each in plan.candidates if each.deployment not in works]
    yield from _section("What does not work", plan, others, lambda each: filter(None, [each.failure]))


def _section(
    title: str, plan: Plan, candidates: Sequence[Candidate], get_findings: Callable[[Candidate], Iterable[Finding]]
) -> Iterator[Block]:
    """Lists each finding once per topology, with the message of the candidate that has the smallest EP size."""
    topologies = plan.request.topologies
    occurrences: dict[tuple[str, str], list[tuple[Candidate, Finding]]] = defaultdict(list)
    for each in sorted(candidates, key=lambda each: (topologies.index(each.topology), each.deployment.ep)):
        for finding in get_findings(each):
            occurrences[topology_label(each), finding.id].append((each, finding))
    grid = table(columns=3)
    for (topology, finding_id), pairs in occurrences.items():
        finding = pairs[0][1]
        grid.add_row(topology, "what", f"{_name_candidates(plan, [each for each, _ in pairs])} ({finding_id})")
        grid.add_row("", "why", printable(finding.message.partition("\n")[0]))
        if is_known_failure(finding):
            grid.add_row("", "note", "This is a known failure, which epsim looks up and does not simulate.")
        if finding.fix:
            grid.add_row("", "fix", printable(finding.fix))
    if occurrences:
        yield heading(title)
        yield grid


def _name_candidates(plan: Plan, candidates: Sequence[Candidate]) -> str:
    """Names exactly these candidates. Libraries are listed together only if their EP sizes and batches are the same."""
    ep_sizes: dict[tuple[str, str], list[int]] = defaultdict(list)
    for (library, ep), group in group_by(candidates, lambda each: (library_label(each), each.deployment.ep)).items():
        batches = ""
        if len(group) < len(plan.request.batches) or (plan.request.searches_batches and group[0].failure):
            batches = f" with {join_with_and(str(each.tokens) for each in group)} tokens per GPU"
        ep_sizes[library, batches].append(ep)
    libraries: dict[str, list[str]] = defaultdict(list)
    for (library, batches), sizes in ep_sizes.items():
        libraries[join_with_and(f"EP{ep}" for ep in sizes) + batches].append(library)
    num_libraries = len(set(map(library_label, plan.candidates)))
    return "; ".join(
        f"{'every library' if len(names) == num_libraries > 1 else join_with_and(names)} at {where}"
        for where, names in libraries.items()
    )
