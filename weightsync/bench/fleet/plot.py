"""The results as bars."""

from matplotlib.figure import Figure

from weightsync.bench.report import Report
from weightsync.units import format_bytes, format_seconds


def draw(report: Report) -> Figure:
    cases = report.figures["cases"]
    seconds = [case["p50_seconds"] for case in cases]
    figure = Figure(figsize=(7, 0.8 + 0.35 * len(cases)), layout="constrained")
    axes = figure.subplots()
    colours = ["0.65" if case["changed"] is None else "tab:blue" for case in cases]
    bars = axes.barh([case["name"] for case in cases], seconds, color=colours)
    labels = [f"{format_seconds(case['p50_seconds'])}, {format_bytes(case['nbytes'])} sent" for case in cases]
    axes.bar_label(bars, labels, padding=4)
    axes.set(xlim=(0, 1.6 * max(seconds)), xticks=[])
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)
    figure.suptitle(report.title, fontsize="medium")
    return figure
