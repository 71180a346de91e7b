"""Charts of times: against batch and width, across a sweep, and against measurements."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from epsim.report.console import printable
from epsim.report.html_page import COLOURS, FAINT, INK, MUTED, Chart, drawing
from epsim.report.plan_tables import name_of
from epsim.report.sweep import changes
from epsim.studies.calibrate.validation import Prediction
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.ranking import Plan, best_of, grouped
from epsim.studies.run_summary import Estimate
from epsim.studies.sweep import Variant

_MOST_BARS = 60


def latency_chart(plan: Plan, batch_curves: Sequence[Sequence[Candidate]]) -> Chart:
    request, tokens = plan.request, min(plan.candidates, key=lambda each: bool(each.obstacle)).tokens
    at_batch = (each for each in plan.candidates if each.tokens == tokens)
    widths = best_of(at_batch, lambda each: (each.deployment.topology, each.deployment.ep))
    colours = {topology: COLOURS[index % len(COLOURS)] for index, topology in enumerate(request.topologies)}
    with drawing(3.9) as figure:
        by_batch, by_width = figure.subplots(1, 2, sharey=True)
        for curve in batch_curves:
            times = {each.tokens: each.step_ms for each in curve if not each.obstacle}
            _band(by_batch, times, colours[curve[0].deployment.topology], name_of(curve[0]))
        for topology, curve in grouped(widths, lambda each: each.deployment.topology).items():
            _band(by_width, {each.deployment.ep: each.step_ms for each in curve}, colours[topology], None)
        _log_axes(by_batch, "tokens a GPU", [each.tokens for curve in batch_curves for each in curve])
        _log_axes(by_width, f"EP, with the best library at {tokens:,} tokens a GPU", [c.deployment.ep for c in widths])
        by_batch.set_ylabel("communication, ms a step" if request.is_floor else "ms a step")
        for axes in (by_batch, by_width) if request.target_ms else ():
            axes.axhline(request.target_ms, color=INK, linestyle="--", linewidth=1, label="target")
        figure.legend(*by_batch.get_legend_handles_labels(), loc="outside upper center", ncols=3)
        caption = "A colour is a topology, and a band its likely range. Where bands overlap, they cannot be told apart."
        return Chart.of(figure, caption)


def _band(axes: Axes, times: Mapping[int, Estimate], colour: str, label: str | None) -> None:
    if steps := sorted(times):
        values, lows, highs = zip(*(times[step] for step in steps), strict=True)
        # A leading space keeps a name that starts with an underscore in the legend.
        axes.plot(steps, values, marker="o", markersize=4, color=colour, label=label and f" {label}")
        axes.fill_between(steps, lows, highs, color=colour, alpha=0.14, linewidth=8 * (len(steps) == 1))


def _log_axes(axes: Axes, label: str, ticks: Sequence[int] = ()) -> None:
    axes.set(xscale="log", yscale="log", xlabel=label)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axis.set_minor_formatter(NullFormatter())
    if ticks:
        axes.set_xticks(sorted(set(ticks)))
        axes.xaxis.set_minor_locator(NullLocator())
    axes.grid()
    axes.set_axisbelow(True)


def sweep_chart(group: Sequence[Variant], limits: Sequence[str | None]) -> Chart:
    """`limits` gives each kind of bottleneck its colour, the same in every chart of a page."""
    timed = [(variant, time_us) for variant in group if (time_us := variant.point.time_us)][:_MOST_BARS]
    with drawing(0.9 + 0.27 * len(timed)) as figure:
        axes = figure.subplots()
        for row, (variant, (value, low, high)) in enumerate(timed):
            colour = COLOURS[limits.index(variant.point.limit) % len(COLOURS)]
            axes.barh(row, value, 0.7, color=colour, label=f"limited by {variant.point.limit}")
            axes.errorbar(value, row, xerr=[[value - low], [high - value]], color=MUTED, capsize=2, linewidth=1)
            if len(variant.samples) > 1 and variant.worst.time_us:
                axes.plot(variant.worst.time_us.value, row, "D", color=INK, markersize=4, label="worst")
        axes.set_yticks(range(len(timed)), [changes(variant, group[0])[:70] for variant, _ in timed])
        axes.set(xlabel="us a layer", ylim=(len(timed) - 0.5, -0.5))
        handles = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
        figure.legend(handles.values(), handles.keys(), loc="outside upper right", ncols=len(handles))
        cut = f" Only the first {_MOST_BARS} settings are drawn." * (len(timed) == _MOST_BARS)
        return Chart.of(figure, f"A whisker is the likely range.{cut}")


def accuracy_chart(predictions: Sequence[Prediction]) -> Chart:
    kernels: dict[str, list[tuple[float, float]]] = {}
    for each in predictions:
        if each.predicted_us and each.row.measured_us:
            kernels.setdefault(printable(each.row.kernel), []).append((each.row.measured_us, each.predicted_us))
    measured_us = [pair[0] for pairs in kernels.values() for pair in pairs]
    ends = min(measured_us) / 1.5, max(measured_us) * 1.5
    with drawing(5.2) as figure:
        axes = figure.subplots()
        axes.fill_between(
            ends, [0.8 * end for end in ends], [1.2 * end for end in ends], color=FAINT, label="within 20%"
        )
        for kernel, pairs in sorted(kernels.items()):
            axes.plot(*zip(*pairs, strict=True), "o", markersize=3.5, alpha=0.7, label=kernel)
        _log_axes(axes, "measured, us")
        axes.set_ylabel("predicted, us")
        axes.legend(loc="upper left")
        return Chart.of(figure, "One dot for each row of the table.")
