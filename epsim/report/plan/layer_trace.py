"""Writes the timeline of a few layers of a candidate, on its busiest GPU."""

from dataclasses import replace
from pathlib import Path

from epsim.engine.world import TimelineSpan
from epsim.report.exports import write_trace
from epsim.report.plan.formatting import batch_label, deployment_label
from epsim.studies.plan.candidate import Candidate

_TRACKS = ("compute", "communication kernels", "network")


def write_layer_trace(path: Path, candidate: Candidate) -> None:
    step, schedule = candidate.step, candidate.step.fastest.schedule
    record, calls = step.run_layers(schedule)[2], tuple(step.whole.run.calls)

    def on_its_track(span: TimelineSpan) -> TimelineSpan:
        track = 2 if span.name.endswith("in flight") else 1 if span.name.startswith(calls) else 0
        return replace(span, rank=track, call=span.call if track else "compute")

    timeline = [on_its_track(span) for span in record.timeline if not span.waiting]
    title = f"{deployment_label(candidate)}, {batch_label(candidate)}, {schedule.title}"
    write_trace(path, replace(record, timeline=timeline), [0] * len(_TRACKS), title, _TRACKS)
