"""The report's plots, each as an SVG element whose text the browser sets, so that any script can be read."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

COLOURS = ("#0b6fb0", "#d9611c", "#14916b", "#a5479b", "#b38b00", "#4aa8d8")
GREY = "#6b7480"
PANEL_INCHES, WIDE_INCHES = (3.6, 2.5), 11.0
MAX_POINTS, MAX_MARKED_POINTS = 500, 30
MAX_PHONES, MAX_NAMED_UNITS, MAX_NAME = 80, 60, 24
# matplotlib's own ticks follow the height of the axes, so they may change after the layout and be cut off.
ROUND_STEPS = (1, 2, 5, 10)
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "report",  # without it, ids are random
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
    "legend.fontsize": 8,
}


@dataclass(frozen=True)
class Line:
    name: str
    points: dict[int, float]
    colour: str = COLOURS[0]
    is_baseline: bool = False
    css_class: str | None = None


@contextmanager
def new_figure(width: float, height: float) -> Iterator[Any]:
    """Draw and call `to_svg` inside, where the user's matplotlibrc has no say."""
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield Figure((width, height), layout="constrained")


def to_svg(figure: Any) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", dpi=150, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    svg = svg.replace('<g id="class:', '<g class="')
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])  # every plot has the same group ids


def shortened(name: str) -> str:
    return name if len(name) <= MAX_NAME else f"{name[: MAX_NAME - 1]}…"


def line_plot(lines: Sequence[Line], across: str, percent: bool = False, alone: bool = True) -> str:
    """Unless it stands `alone`, it has no legend, and a percentage's axis need not start at 0."""
    from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

    with new_figure(*PANEL_INCHES) as figure:
        axes, handles = figure.subplots(), []
        for line in lines:
            points = np.array(sorted(line.points.items()), dtype=float)
            # A long run's points are averaged with their neighbours.
            x, y = np.array([part.mean(0) for part in np.array_split(points, min(len(points), MAX_POINTS))]).T
            dashes, width = ("--", 1) if line.is_baseline else ("-", 1.5)
            marker = "o" if len(x) <= MAX_MARKED_POINTS else ""
            handles += axes.plot(x, y, dashes + marker, color=line.colour, linewidth=width, markersize=2 * width)
            handles[-1].set_gid(line.css_class and f"class:{line.css_class}")
        ticks = MaxNLocator(6, steps=ROUND_STEPS, integer=True, min_n_ticks=1)
        axes.xaxis.set(major_locator=ticks, major_formatter=EngFormatter(sep=""))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=ROUND_STEPS))
        if percent and alone:
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        if percent:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_xlabel(across)
        axes.grid(axis="y")
        names = [shortened(line.name) for line in lines]
        columns = next((count for count in (5, 4, 3) if sum(len(name) + 6 for name in names[:count]) < 54), 2)
        if alone:
            figure.legend(handles, names, loc="outside upper center", ncols=columns, columnspacing=1, handlelength=1.5)
        return to_svg(figure)


def bar_plot(values: dict[str, float], across: str) -> str:
    with new_figure(PANEL_INCHES[0], max(PANEL_INCHES[1], 0.25 * len(values))) as figure:
        axes = figure.subplots()
        bars = axes.barh(range(len(values)), list(values.values()), 0.6, color=COLOURS[0])
        axes.bar_label(bars, fmt="%.3f", padding=4)
        axes.set_yticks(range(len(values)), map(shortened, values))
        axes.set(xlim=(0, 1), ylim=(len(values) - 0.3, -0.7), xlabel=across)
        return to_svg(figure)


def usage_plot(counts: np.ndarray) -> str:
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    with new_figure(*PANEL_INCHES) as figure:
        axes = figure.subplots()
        axes.stairs(np.sort(counts)[::-1] / counts.sum(), fill=True, color=COLOURS[0])
        axes.axhline(1 / len(counts), color=COLOURS[1], linestyle="--", linewidth=1, label="even use")
        axes.set(xlim=(0, len(counts)), xlabel="units, commonest first", ylabel="share of frames")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.yaxis.set(major_locator=MaxNLocator(6, steps=ROUND_STEPS), major_formatter=PercentFormatter(1))
        axes.legend(loc="upper right")
        return to_svg(figure)


def diagonal_order(joint: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of (phones, units) counts: phones and units in use, so that each unit's likeliest phone is on a diagonal."""
    totals = joint.sum(1)
    phones = np.argsort(-totals, kind="stable")[: min(MAX_PHONES, np.count_nonzero(totals))]
    units = np.flatnonzero(joint[phones].any(0))
    shares = joint[np.ix_(phones, units)] / joint[:, units].sum(0)
    has_no_unit = ~np.isin(np.arange(len(phones)), shares.argmax(0))
    return phones[np.argsort(has_no_unit, kind="stable")], units[np.lexsort((-shares.max(0), shares.argmax(0)))]


def phone_map(joint: np.ndarray, names: list[str]) -> str:
    from matplotlib.colors import PowerNorm

    phones, units = diagonal_order(joint)
    with new_figure(WIDE_INCHES, 0.9 + 0.11 * len(phones)) as figure:
        axes = figure.subplots()
        shares = joint[np.ix_(phones, units)] / joint[:, units].sum(0)
        # Columns narrower than a pixel are blended, where a browser would drop some. Repeated rows stay sharp.
        blend = "none" if len(units) <= 600 else "antialiased"
        extent = (-0.5, len(units) - 0.5, len(phones) - 0.5, -0.5)
        colours = {"cmap": "Blues", "norm": PowerNorm(0.6, 0, 1)}
        image = axes.imshow(shares.repeat(8, 0), aspect="auto", extent=extent, interpolation=blend, **colours)
        axes.set_yticks(range(len(phones)), [shortened(names[phone]) for phone in phones], fontsize=7.5)
        named = units.tolist() if len(units) <= MAX_NAMED_UNITS else []
        axes.set_xticks(range(len(named)), map(str, named), fontsize=7)
        axes.tick_params(length=0)
        axes.set_xlabel(f"{len(units)} units, grouped by their likeliest phone")
        figure.colorbar(image, label="P(phone | unit)", pad=0.015, fraction=0.02, aspect=30).outline.set_visible(False)
        return to_svg(figure)
