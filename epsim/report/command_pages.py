"""What each command puts on its page."""

from collections.abc import Sequence
from pathlib import Path

from epsim.backends.case_runner import CaseRunner
from epsim.backends.sim.predict import predict_in_detail
from epsim.formats.calibration import Calibration
from epsim.formats.result import Result
from epsim.formats.scenario import Scenario
from epsim.inputs.resolve import resolve
from epsim.job.job import AnyJob
from epsim.report import plan_recommendation
from epsim.report import sweep as sweeps
from epsim.report.accuracy import error_table, error_tables
from epsim.report.console import Block, heading, printable
from epsim.report.html_page import Chart, write_page
from epsim.report.plan_details import inputs, plan_blocks
from epsim.report.plan_tables import name_of
from epsim.report.run_charts import run_charts
from epsim.report.run_result import MEANING, details, microseconds, side_by_side
from epsim.report.time_charts import accuracy_chart, latency_chart, sweep_chart
from epsim.studies.calibrate.validation import Prediction, errors_of
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.ranking import Plan
from epsim.studies.sweep import Sweep


def write_plan_page(path: Path, plan: Plan, curves: Sequence[Sequence[Candidate]], *, every: bool) -> None:
    blocks: list[Block | Chart] = [*plan_blocks(plan, every=every), *inputs(plan)]
    if curves:
        first_heading = next(index for index, block in enumerate(blocks) if not isinstance(block, str))
        blocks.insert(first_heading, latency_chart(plan, curves))
    for best in plan.contenders[:1]:
        blocks += [heading(f"A closer look at {name_of(best)}"), *details(best.point.result, verbose=True)]
        blocks += _anatomy(best.job)
    title = f"{Path(plan.request.base.workload.model or '').name} on up to {plan.request.gpus:,} GPUs"
    write_page(path, plan.request.base.title or title, plan_recommendation.answer(plan), blocks)


def write_sweep_page(path: Path, sweep: Sweep) -> None:
    limits = list(dict.fromkeys(variant.point.limit for group in sweep.groups for variant in group))
    blocks: list[Block | Chart] = []
    for group in sweep.groups:
        blocks += sweeps.group_blocks(sweep, group)
        blocks += [sweep_chart(group, limits)] if any(variant.point.time_us for variant in group) else []
        blocks += sweeps.findings(group)
    write_page(
        path,
        sweep.scenario.title or _subject(sweep.scenario),
        sweeps.answer(sweep),
        [*blocks, *sweeps.notes(sweep)],
    )


def write_run_page(path: Path, suite: CaseRunner) -> None:
    results = {case: suite.result(case) for case in suite.chosen}
    several = len(results) > 1
    blocks: list[Block | Chart] = [side_by_side(results)] if several else []
    for case, result in results.items():
        blocks += [heading(f"{case}: {_verdict(result)}")] if several else []
        blocks += details(result, verbose=True)
        blocks += [f"FAILED: {printable(miss)}" for miss in suite.unmet(case) if suite.cases[case].expect]
        blocks += [] if result.predicted else _anatomy(resolve(suite.cases[case]))
    failing = [f"{printable(case)} ({_failure(result)})" for case, result in results.items() if result.outcome != "ok"]
    answer = f"{len(results) - len(failing)} of {len(results)} cases run"
    answer += f". Failing: {', '.join(failing)}." if failing else "."
    first = suite.chosen[0]
    write_page(
        path, suite.title or _subject(suite.cases[first]), answer if several else _verdict(results[first]), blocks
    )


def write_validation_page(
    path: Path, predictions: Sequence[Prediction], calibration: Calibration, *, is_published: bool
) -> None:
    errors = errors_of(predictions)
    answer = "No row has both a measured and a predicted time."
    blocks: list[Block | Chart] = []
    if errors:
        answer = f"Half of {errors.rows} rows come within {errors.median:.1%}, and 9 in 10 within {errors.p90:.1%}."
        if is_published and (unseen := calibration.series_left_out.get("all")):
            blocks.append(f"The chart and the first two tables are of the fit to all rows, and flatter it. {answer}")
            answer = f"Left out of the fit, half of {unseen.rows} rows come within {unseen.median:.1%}"
            answer += f", and 9 in 10 within {unseen.p90:.1%}."
        blocks += [accuracy_chart(predictions), heading("Errors: median / 90th percentile"), *error_tables(predictions)]
    held_out = {"a series left out": calibration.series_left_out, "a team left out": calibration.teams_left_out}
    if tables := [error_table(name, epsim=group) for name, group in held_out.items() if group]:
        blocks += [heading("Held-out errors of the calibration: fits without the rows predicted"), *tables]
    if skipped := sum(bool(prediction.reason) for prediction in predictions):
        blocks.append(f"{skipped} rows were not predicted; --csv says why.")
    write_page(path, "Predicted against measured times", answer, blocks)


def _subject(scenario: Scenario) -> str:
    """A title, from the chief things that were stated."""
    workload, topology = scenario.workload, scenario.cluster.topology
    names = [Path(name).name for name in (workload.model, topology, scenario.stack.library) if isinstance(name, str)]
    sizes = [workload.ep and f"EP{workload.ep}", workload.tokens and f"{workload.tokens:,} tokens a GPU"]
    return ", ".join(map(str, filter(None, [*names, *sizes]))) or "epsim"


def _verdict(result: Result) -> str:
    if result.outcome == "ok":
        times = ", ".join(f"{call} {microseconds(phase.time_us)}" for call, phase in result.phases.items())
        return f"It runs: {times} ({result.evidence})."
    cause = f": {result.findings[0].id}" if result.findings else ""
    return f"{MEANING[result.outcome].capitalize()}{cause}."


def _failure(result: Result) -> str:
    return ": ".join([result.outcome, *(printable(finding.id) for finding in result.findings[:1])])


def _anatomy(job: AnyJob) -> list[Block | Chart]:
    return list(run_charts(job.topology, predict_in_detail(job)[1]))
