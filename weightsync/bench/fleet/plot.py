"""The results as bars."""

from matplotlib.figure import Figure

from weightsync.bench.fleet.report import Report
from weightsync.units import format_bytes, format_seconds


def draw(report: Report) -> Figure:
    cases, results = list(report.results), list(report.results.values())
    figure = Figure(figsize=(7, 0.8 + 0.35 * len(cases)), layout="constrained")
    axes = figure.subplots()
    colours = ["0.65" if case.changed is None else "tab:blue" for case in cases]
    bars = axes.barh(list(map(str, cases)), [each.seconds for each in results], color=colours)
    labels = [f"{format_seconds(each.seconds)}, {format_bytes(each.nbytes)} sent" for each in results]
    axes.bar_label(bars, labels, padding=4)
    axes.set(xlim=(0, 1.6 * max(each.seconds for each in results)), xticks=[])
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)
    figure.suptitle(report.title, fontsize="medium")
    return figure
