"""The charts of times for a sweep and a validation."""

from collections.abc import Iterable, Sequence

from epsim.report.console import printable
from epsim.report.html.svg_chart import COLOURS, DARK_GREY, LIGHT_GREY, MID_GREY, Chart, set_log_axes, styled_figure
from epsim.report.sweep import describe_changes
from epsim.studies.sweep import Variant

_MAX_BARS = 60
_MAX_LABEL_CHARS = 70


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
        set_log_axes(axes, f"measured time ({unit})")
        axes.set_ylabel(f"predicted time ({unit})")
        axes.legend(loc="upper left")
        return Chart.from_figure(figure, "Each dot is one row of the table of measurements.")
