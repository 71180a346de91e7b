"""The charts of times for a plan, a sweep and a validation."""

from collections.abc import Iterable, Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from epsim.report.console import printable
from epsim.report.html.svg_chart import COLOURS, DARK_GREY, LIGHT_GREY, MID_GREY, Chart, styled_figure
from epsim.report.plan.formatting import deployment_label
from epsim.report.sweep import describe_changes
from epsim.studies.calibrate.prediction_errors import RowPrediction
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.planner import Plan
from epsim.studies.plan.selection import best_per, group_by, topology_and_ep
from epsim.studies.run_summary import Estimate
from epsim.studies.sweep import Variant

_MAX_BARS = 60
_MAX_LABEL_CHARS = 70


def step_time_chart(plan: Plan, batch_curves: Sequence[Sequence[Candidate]]) -> Chart:
    """Draws the step time against the batch on the left, and against the EP size on the right.

    The right side uses the first requested batch at which a candidate works.
    """
    request, tokens = plan.request, min(plan.candidates, key=lambda each: bool(each.failure)).tokens
    best_per_ep = best_per((each for each in plan.candidates if each.tokens == tokens), topology_and_ep)
    colours = {topology: COLOURS[index % len(COLOURS)] for index, topology in enumerate(request.topologies)}
    with styled_figure(3.9) as figure:
        by_batch, by_ep = figure.subplots(1, 2, sharey=True)
        for curve in batch_curves:
            times = {each.tokens: each.step_ms for each in curve if not each.failure}
            _plot_with_range(by_batch, times, colours[curve[0].deployment.topology], deployment_label(curve[0]))
        for topology, curve in group_by(best_per_ep, lambda each: each.deployment.topology).items():
            _plot_with_range(by_ep, {each.deployment.ep: each.step_ms for each in curve}, colours[topology], None)
        _set_log_axes(by_batch, "tokens per GPU", [each.tokens for curve in batch_curves for each in curve])
        ep_label = f"EP size, with the best library at {tokens:,} tokens per GPU"
        _set_log_axes(by_ep, ep_label, [each.deployment.ep for each in best_per_ep])
        by_batch.set_ylabel("TPOT (ms)" if request.has_compute_times else "communication per step (ms)")
        if request.target_ms:
            for axes in by_batch, by_ep:
                axes.axhline(request.target_ms, color=DARK_GREY, linestyle="--", linewidth=1, label="target")
        figure.legend(*by_batch.get_legend_handles_labels(), loc="outside upper center", ncols=3)
        caption = (
            "Each colour is one topology, and its band is the likely range. "
            "Topologies whose bands overlap cannot be told apart."
        )
        return Chart.from_figure(figure, caption)


def _plot_with_range(axes: Axes, times: Mapping[int, Estimate], colour: str, label: str | None) -> None:
    if xs := sorted(times):
        values, lows, highs = zip(*(times[x] for x in xs), strict=True)
        # Matplotlib leaves a label that starts with an underscore out of the legend, so a space goes first.
        axes.plot(xs, values, marker="o", markersize=4, color=colour, label=label and f" {label}")
        # The band of a single point has no width, so it needs a thick outline to be visible.
        axes.fill_between(xs, lows, highs, color=colour, alpha=0.14, linewidth=8 if len(xs) == 1 else 0)


def _set_log_axes(axes: Axes, x_label: str, x_ticks: Sequence[int] = ()) -> None:
    axes.set(xscale="log", yscale="log", xlabel=x_label)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axis.set_minor_formatter(NullFormatter())
    if x_ticks:
        axes.set_xticks(sorted(set(x_ticks)))
        axes.xaxis.set_minor_locator(NullLocator())
    axes.grid()
    axes.set_axisbelow(True)


def sweep_chart(group: Sequence[Variant], bottleneck_kinds: Sequence[str | None]) -> Chart:
    """Draws a bar for each variant. Its colour follows from `bottleneck_kinds`, which all charts of a page share."""
    timed = [(variant, total_us) for variant in group if (total_us := variant.median.total_us)][:_MAX_BARS]
    with styled_figure(0.9 + 0.27 * len(timed)) as figure:
        axes = figure.subplots()
        for row, (variant, (value, low, high)) in enumerate(timed):
            kind = variant.median.bottleneck_kind
            colour = COLOURS[bottleneck_kinds.index(kind) % len(COLOURS)]
            axes.barh(row, value, 0.7, color=colour, label=f"limited by {kind}")
            axes.errorbar(value, row, xerr=[[value - low], [high - value]], color=MID_GREY, capsize=2, linewidth=1)
            if len(variant.samples) > 1 and variant.worst.total_us:
                axes.plot(variant.worst.total_us.value, row, "D", color=DARK_GREY, markersize=4, label="worst run")
        labels = [describe_changes(variant, group[0])[:_MAX_LABEL_CHARS] for variant, _ in timed]
        axes.set_yticks(range(len(timed)), labels)
        axes.set(xlabel="time per layer (us)", ylim=(len(timed) - 0.5, -0.5))
        handles_by_label = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
        figure.legend(
            handles_by_label.values(), handles_by_label.keys(), loc="outside upper right", ncols=len(handles_by_label)
        )
        caption = "The error bars show the likely range."
        if len(timed) == _MAX_BARS:
            caption += f" Only the first {_MAX_BARS} variants are drawn."
        return Chart.from_figure(figure, caption)


def accuracy_chart(rows: Iterable[tuple[str, float | None, float | None]], unit: str) -> Chart:
    """Draws rows of a group's name, a measured time and a predicted time. At least one row must have both times."""
    times_by_group: dict[str, list[tuple[float, float]]] = {}
    for group, measured, predicted in rows:
        if measured and predicted:
            times_by_group.setdefault(printable(group), []).append((measured, predicted))
    all_measured = [pair[0] for pairs in times_by_group.values() for pair in pairs]
    ends = min(all_measured) / 1.5, max(all_measured) * 1.5
    with styled_figure(5.2) as figure:
        axes = figure.subplots()
        lows, highs = [0.8 * end for end in ends], [1.2 * end for end in ends]
        axes.fill_between(ends, lows, highs, color=LIGHT_GREY, label="within 20%")
        for group, pairs in sorted(times_by_group.items()):
            axes.plot(*zip(*pairs, strict=True), "o", markersize=3.5, alpha=0.7, label=group)
        _set_log_axes(axes, f"measured time ({unit})")
        axes.set_ylabel(f"predicted time ({unit})")
        axes.legend(loc="upper left")
        return Chart.from_figure(figure, "Each dot is one row of the table of measurements.")
