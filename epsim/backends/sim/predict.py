"""Predicts a job: checks the library's rules, and if they hold, runs its programs on the engine."""

from collections.abc import Callable
from functools import partial

from epsim import libraries
from epsim._util.errors import InputError, UnavailableError, did_you_mean
from epsim.backends.sim.evidence import assess_evidence
from epsim.engine.simulation import SimulationRecord, simulate
from epsim.engine.world import World
from epsim.formats.result import Finding, Result
from epsim.inputs.resolve import filled_in
from epsim.job.job import AnyJob
from epsim.libraries.library import AnyLibrary, ProtocolFactory
from epsim.libraries.rule import check_all

# A simulation takes about this much memory per selected expert, and per pair of ranks.
_SELECTION_BYTES, _PAIR_BYTES = 100, 1000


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
    shape = job.workload
    selections = shape.ep * shape.tokens * (shape.topk or shape.entries_per_token)
    raise UnavailableError(
        f"this machine has too little memory to simulate {shape.ep} ranks of {shape.tokens} tokens, which takes about"
        f" {(selections * _SELECTION_BYTES + shape.ep**2 * _PAIR_BYTES) / 1e9:.1f} GB; lower workload.tokens or ep"
    )


def _predict(
    job: AnyJob, world: World | None, protocol: ProtocolFactory | None, search: SeedSearch
) -> tuple[Result, SimulationRecord]:
    library, stated = libraries.find(job.stack.library), job.stated
    broken = [] if protocol else _broken_rules(job, library)
    seed, tried = None, 0
    if any(finding.severity == "fatal" for finding in broken):
        record = SimulationRecord("abort")
    elif stated.schedule is not None and not stated.schedules:
        seed, tried = stated.schedule, 1
        record = run_protocol(job, library, World(job, schedule=seed), protocol=protocol)
    else:
        record = run_protocol(job, library, world, protocol=protocol)
        if record.outcome == "ok" and stated.schedules:
            seeds = range(stated.schedule or 0, (stated.schedule or 0) + stated.schedules)
            seed, tried = search(job, seeds), len(seeds)
            if seed is not None:
                tried = seeds.index(seed) + 1
                record = run_protocol(job, library, World(job, schedule=seed), protocol=protocol)
    calibrated, notes, phases = assess_evidence(job, record.phases, own_protocol=protocol is not None)
    findings = [*record.findings, *broken, *job.warnings]
    result = Result(
        outcome=record.outcome,
        phases=phases,
        evidence="calibrated" if calibrated else "extrapolated",
        evidence_notes=notes,
        buffer_bytes=None if protocol else library.buffer_bytes(job),
        findings=tuple(sorted(findings, key=lambda finding: finding.severity != "fatal")),
        filled_in=filled_in(job),
        seed=seed,
        schedules=tried,
    )
    return result, record


def _broken_rules(job: AnyJob, library: AnyLibrary) -> list[Finding]:
    unchecked, known = job.stated.stack.unchecked, {rule.id for rule in library.rules}
    for name in unchecked:
        if name not in known:
            raise InputError(
                f"stack.unchecked has {name!r}, which is not a rule of {library.name}. {did_you_mean(name, known)}"
            )
    if unchecked and job.workload.experts % job.workload.ep:
        raise InputError("stack.unchecked: nothing can be simulated unless workload.ep divides the experts")
    return check_all((rule for rule in library.rules if rule.id not in unchecked), job)


def failing_seed(job: AnyJob, seeds: range, protocol: ProtocolFactory | None = None) -> int | None:
    library = libraries.find(job.stack.library)
    for seed in seeds:
        if run_protocol(job, library, World(job, schedule=seed), protocol=protocol).outcome != "ok":
            return seed
    return None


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
    return simulate(world, (protocol or library.protocols[job.workload.mode])(job, world), audit=audit)
