"""The simulation backend: the library's rules first, then its programs on the engine."""

from epsim import libraries
from epsim.engine.simulation import Verdict, simulate
from epsim.engine.world import World
from epsim.job import AnyJob
from epsim.libraries.library import AnyLibrary
from epsim.libraries.rules import check_all
from epsim.resolve import filled_in
from epsim.result import Result
from epsim.runner.evidence import assess


def predict(job: AnyJob, world: World | None = None) -> Result:
    library = libraries.find(job.stack.library)
    broken = check_all(library.rules, job)
    if any(finding.severity == "fatal" for finding in broken):
        verdict = Verdict("abort", phases={}, findings=[], traffic_bytes={})
    else:
        verdict = run_protocol(job, library, world)
    calibrated, notes, phases = assess(job, verdict.phases)
    findings = [*verdict.findings, *broken, *job.warnings]
    return Result(
        outcome=verdict.outcome,
        phases=phases,
        evidence="calibrated" if calibrated else "extrapolated",
        evidence_notes=notes,
        buffer_bytes=library.buffer_bytes(job),
        findings=tuple(sorted(findings, key=lambda finding: finding.severity != "fatal")),
        filled_in=filled_in(job),
    )


def run_protocol(job: AnyJob, library: AnyLibrary, world: World | None = None, *, audit: bool = True) -> Verdict:
    """The engine's verdict, whatever the rules say."""
    world = world or World(job)
    return simulate(world, library.protocols[job.workload.mode](job, world), audit=audit)
