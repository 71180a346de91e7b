"""The simulation backend: the library's rules first, then its programs on the engine."""

from epsim import libraries
from epsim.engine.simulation import Verdict, simulate
from epsim.engine.world import World
from epsim.job import AnyJob
from epsim.libraries.rules import check_all
from epsim.resolve import filled_in
from epsim.result import Result


def predict(job: AnyJob, world: World | None = None) -> Result:
    library = libraries.find(job.stack.library)
    broken = check_all(library.rules, job)
    if any(finding.severity == "fatal" for finding in broken):
        verdict = Verdict("abort", phases={}, findings=[], traffic_bytes={})
    else:
        world = world or World(job)
        verdict = simulate(world, library.protocols[job.workload.mode](job, world))
    findings = [*verdict.findings, *broken, *job.warnings]
    return Result(
        outcome=verdict.outcome,
        phases=verdict.phases,
        evidence="extrapolated",
        evidence_notes=("the constants are first estimates, not yet fitted to measurements",),
        buffer_bytes=library.buffer_bytes(job),
        findings=tuple(sorted(findings, key=lambda finding: finding.severity != "fatal")),
        filled_in=filled_in(job),
    )
