"""The page of `epsim plan`: the recommendation, a chart of cost against latency, and then the details."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes

from epsim.report.blocks import Block
from epsim.report.console import heading, printable
from epsim.report.html.command_pages import simulate_and_chart
from epsim.report.html.page import write_page
from epsim.report.html.svg_chart import COLOURS, DARK_GREY, Chart, set_log_axes, styled_figure
from epsim.report.plan.formatting import deployment_label, latency_name, model_label
from epsim.report.plan.sections import input_blocks
from epsim.report.run_result import result_tables
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.planner import Plan
from epsim.studies.step.error_sources import with_range


def write_plan_page(
    path: Path,
    plan: Plan,
    *,
    headline: str,
    answer: Sequence[Block],
    details: Sequence[Block],
    best: Candidate | None,
    curves: Sequence[Sequence[Candidate]],
) -> None:
    """Writes the page. `best` is the recommended candidate, and `curves` holds each topology's over several batches."""
    blocks: list[Block | Chart] = [*answer, *input_blocks(plan), *details]
    if curves:
        first_table = next((index for index, block in enumerate(answer) if not isinstance(block, str)), len(answer))
        blocks.insert(first_table, cost_chart(plan, curves, best))
    if best:
        blocks += [heading(f"One dispatch and combine of {deployment_label(best)}")]
        blocks += [*result_tables(best.run.result, verbose=True), *simulate_and_chart(best.job)]
    write_page(path, plan.request.base.title or f"A plan for {model_label(plan.request)}", headline, blocks)


def cost_chart(plan: Plan, curves: Sequence[Sequence[Candidate]], best: Candidate | None) -> Chart:
    """Draws each curve's cost against its latency. Without prices, the cost is in GPU-hours."""
    request = plan.request
    with styled_figure(4.0) as figure:
        axes = figure.subplots()
        for curve in curves:
            _plot_curve(axes, curve, COLOURS[request.topologies.index(curve[0].topology) % len(COLOURS)])
        if request.target_ms:
            axes.axvline(request.target_ms, color=DARK_GREY, linestyle="--", linewidth=1, label="target")
        if best:
            axes.plot(best.latency_ms.value, best.score, "*", color=DARK_GREY, markersize=13, label="recommended")
        set_log_axes(axes, f"{latency_name(request)} (ms)")
        unit = printable(request.currency) if request.prices else "GPU-hours"
        axes.set_ylabel(f"{unit} per million tokens of {request.phase}")
        figure.legend(loc="outside right upper")
        caption = (
            "Each line is one topology's recommended deployment, and each dot is a simulated batch that fits in memory."
            " Lower is cheaper. The bar on a line's last dot within the target is the likely range at that batch."
            " A dashed line is extrapolated."
        )
        return Chart.from_figure(figure, caption)


def _plot_curve(axes: Axes, curve: Sequence[Candidate], colour: str) -> None:
    chosen = max(curve, key=lambda each: (each.meets_target, each.tokens if each.meets_target else -each.tokens))
    axes.plot(
        [each.latency_ms_of(each.step.fastest.step_ms) for each in curve],
        [each.score for each in curve],
        marker="o",
        markersize=4,
        color=colour,
        linestyle="--" if chosen.evidence.reasons else "-",
        # Matplotlib leaves a label that starts with an underscore out of the legend, so a space goes first.
        label=f" {deployment_label(chosen)}",
    )
    # At a fixed batch, a slower step raises the latency and the cost alike.
    ends = with_range(1.0, chosen.evidence.sources)[1:]
    latencies_ms, scores = ([value * end for end in ends] for value in (chosen.latency_ms.value, chosen.score))
    axes.plot(latencies_ms, scores, color=colour, alpha=0.25, linewidth=6, solid_capstyle="butt")
