"""Predicts a job: checks the library's rules, and if they hold, runs its programs on the engine."""

from collections.abc import Callable
from functools import partial

from epsim import libraries
from epsim._util.errors import InputError, UnavailableError, did_you_mean
from epsim._util.garbage_collection import paused_garbage_collection
from epsim.backends.sim.evidence import assess_evidence
from epsim.backends.sim.idle_start import starting_from_idle_gpu
from epsim.backends.sim.memory_estimate import describe_lack_of_memory
from epsim.backends.sim.nearest_measurements import describe_run
from epsim.backends.sim.schedule_search import DEFAULT_EXHAUSTIVE_SCHEDULES, SearchResult, search_exhaustively
from epsim.engine.scheduling.priorities import RandomScheduler
from epsim.engine.scheduling.scheduler import Scheduler
from epsim.engine.scheduling.step_graph import StepGraph, StepGraphRunner
from epsim.engine.scheduling.step_recorder import record_step_graph
from epsim.engine.simulation import SimulationRecord, simulate, trace_spans
from epsim.engine.world import World
from epsim.formats.result import Finding, Result
from epsim.inputs.resolve import filled_in
from epsim.job.job import AnyJob
from epsim.libraries.library import AnyLibrary, ProtocolFactory
from epsim.libraries.vendor import check_vendor_and_rules

_EFFECTS_OF_RACES = ("program-raised", "wrong-tokens", "wrong-counts")
"""A timed run sees only these effects. A schedule can name their cause."""
_MIN_SCHEDULES_FOR_GRAPH = 4

SeedSearch = Callable[[AnyJob, range], int | None]
"""Returns the first of the seeds whose schedule makes the job fail, or None."""


def predict(
    job: AnyJob,
    world: World | None = None,
    *,
    protocol: ProtocolFactory | None = None,
    search: SeedSearch | None = None,
) -> Result:
    return predict_in_detail(job, world, protocol=protocol, search=search)[0]


def predict_in_detail(
    job: AnyJob,
    world: World | None = None,
    *,
    protocol: ProtocolFactory | None = None,
    search: SeedSearch | None = None,
) -> tuple[Result, SimulationRecord]:
    """Returns the result and the engine's record. If the scenario asks for schedules, both are of the first that fails.

    Pass a `world` to inspect its devices afterwards. A `protocol` replaces the library and its rules.
    """
    try:
        return _predict(job, world, protocol, search or partial(failing_seed, protocol=protocol))
    except MemoryError:
        pass  # Leaving the handler frees the arrays that the traceback holds.
    raise UnavailableError(describe_lack_of_memory(job))


def _predict(
    job: AnyJob, world: World | None, protocol: ProtocolFactory | None, search: SeedSearch
) -> tuple[Result, SimulationRecord]:
    library, found = libraries.find(job.stack.library), SearchResult()
    broken = [] if protocol else _broken_rules(job, library)
    if any(finding.severity == "fatal" for finding in broken):
        record = SimulationRecord("abort")
    else:
        record, found = _run_and_search(job, world, protocol, search)
    setup = describe_run(job, record)
    evidence, notes, phases = assess_evidence(job, record, setup, own_protocol=protocol is not None)
    findings = [*record.findings, *broken, *job.warnings]
    result = Result(
        outcome=record.outcome,
        phases=phases,
        evidence=evidence,
        evidence_notes=notes,
        buffer_bytes=None if protocol else library.buffer_bytes(job),
        findings=tuple(sorted(findings, key=lambda finding: finding.severity != "fatal")),
        filled_in=filled_in(job),
        blocked=tuple(record.blocked),
        **vars(found),
    )
    return result, record


def _run_and_search(
    job: AnyJob, world: World | None, protocol: ProtocolFactory | None, search: SeedSearch
) -> tuple[SimulationRecord, SearchResult]:
    """Returns the record of the schedule that the scenario names or that fails, and else that of the timed run."""
    library, stated = libraries.find(job.stack.library), job.stated
    found = SearchResult(schedules=1, seed=stated.schedule, choices=stated.choices)
    if (is_search := stated.schedules or stated.exhaustive) or found.schedule is None:
        record, found = run_protocol(job, library, world, protocol=protocol), SearchResult()
        if is_search and (record.outcome == "ok" or record.findings[0].id in _EFFECTS_OF_RACES):
            found = _search(job, protocol, search)
        if found.schedule is None:
            if protocol and found.schedules:  # The shipped libraries have slots wherever a race is in doubt.
                record.findings += [each for each in run_under(job, protocol, 0).findings if each.id == "possible-race"]
            return record, found if record.outcome == "ok" else SearchResult()
    world = World(job, schedule=found.schedule)
    record = run_protocol(job, library, world, protocol=protocol)
    if is_search and record.outcome == "ok":
        raise InputError(
            "a schedule failed, and then passed when it was repeated. Seed the protocol's random numbers, and create"
            " its state inside the protocol function"
        )
    record.timeline += trace_spans(world)
    return record, found


def _search(job: AnyJob, protocol: ProtocolFactory | None, search: SeedSearch) -> SearchResult:
    stated = job.stated
    if stated.exhaustive:
        return search_exhaustively(partial(run_under, job, protocol), stated.schedules or DEFAULT_EXHAUSTIVE_SCHEDULES)
    seeds = range(stated.schedule or 0, (stated.schedule or 0) + (stated.schedules or 0))
    seed = search(job, seeds)
    return SearchResult(schedules=len(seeds) if seed is None else seeds.index(seed) + 1, seed=seed)


def _broken_rules(job: AnyJob, library: AnyLibrary) -> list[Finding]:
    unchecked, known = job.stated.stack.unchecked, {rule.id for rule in library.rules}
    for name in unchecked:
        if name not in known:
            raise InputError(
                f"stack.unchecked has {name!r}, which is not a rule of {library.name}. {did_you_mean(name, known)}"
            )
    if unchecked and job.workload.experts % job.workload.ep:
        raise InputError("stack.unchecked: nothing can be simulated unless workload.ep divides the experts")
    findings = check_vendor_and_rules(job, unchecked)
    fatal = [finding for finding in findings if finding.severity == "fatal"]
    if fatal and all(finding.id in library.unmodelled_rule_ids for finding in fatal):
        raise UnavailableError(f"{fatal[0].message}. {fatal[0].fix}")
    return findings


def failing_seed(job: AnyJob, seeds: range, protocol: ProtocolFactory | None = None) -> int | None:
    # A user's programs may share Python state, so they are run in every schedule.
    return first_failing_seed(job, seeds, protocol, None if protocol else record_library_steps(job, len(seeds)))


def first_failing_seed(
    job: AnyJob, seeds: range, protocol: ProtocolFactory | None, graph: StepGraph | None
) -> int | None:
    """Runs each seed's schedule on the graph if there is one, and on the engine unless it repeats the recorded run."""
    runner = StepGraphRunner(graph) if graph else None
    unknown = (seed for seed in seeds if not (runner and runner.repeats_the_run(RandomScheduler(seed))))
    return next((seed for seed in unknown if run_under(job, protocol, seed).outcome != "ok"), None)


@paused_garbage_collection()
def record_library_steps(job: AnyJob, num_schedules: int) -> StepGraph | None:
    """Returns the graph of the library's programs, if they have one and so many schedules are worth its recording."""
    if num_schedules < _MIN_SCHEDULES_FOR_GRAPH:
        return None
    return record_step_graph(job, partial(run_protocol, job, libraries.find(job.stack.library)))


@paused_garbage_collection()
def run_under(job: AnyJob, protocol: ProtocolFactory | None, schedule: Scheduler | int) -> SimulationRecord:
    return run_protocol(job, libraries.find(job.stack.library), World(job, schedule=schedule), protocol=protocol)


@paused_garbage_collection()
def run_protocol(
    job: AnyJob,
    library: AnyLibrary,
    world: World | None = None,
    *,
    protocol: ProtocolFactory | None = None,
    audit: bool = True,
) -> SimulationRecord:
    """Runs the programs without checking the rules. With `audit`, it also checks that each token arrived once."""
    world = world or World(job)
    programs = (protocol or library.protocols[job.workload.mode])(job, world)
    if job.stated.workload.from_idle_gpu:
        programs = starting_from_idle_gpu(job, library, programs)
    return simulate(world, programs, audit=audit)
