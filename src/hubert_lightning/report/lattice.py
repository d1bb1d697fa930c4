"""A Kohonen lattice, with each neuron coloured by its likeliest phone."""

import numpy as np

from hubert_lightning.report.plots import WIDE_INCHES, new_figure, shortened, to_svg

MAX_CELL_INCHES, MAX_HEIGHT_INCHES, MIN_NAMED_INCHES = 0.55, 9.0, 0.2
LEGEND_ROWS, MAX_LEGEND_PHONES = 22, 66
FAINTEST = 0.3


def phone_colours(joint: np.ndarray) -> np.ndarray:
    """(phones, 3) RGB, from (phones, units) counts. Phones that share units get neighbouring hues."""
    from matplotlib.colors import hsv_to_rgb

    # The angle in the first two axes of a correspondence analysis needs no knowledge of the language.
    scaled = joint / np.sqrt(np.outer(joint.sum(1), joint.sum(0)).clip(1))
    axes = np.pad(np.linalg.svd(scaled, full_matrices=False)[0], ((0, 0), (0, 2)))[:, 1:3]
    axes *= np.where(axes[joint.sum(1).argmax()] < 0, -1, 1)  # a singular vector's sign is arbitrary
    ranks = np.argsort(np.argsort(np.arctan2(*axes.T), kind="stable"))
    return hsv_to_rgb(np.stack([ranks / len(ranks), 0.75 - 0.25 * (ranks % 2), 0.8 + 0.18 * (ranks % 2)], 1))


def lattice_plot(joint: np.ndarray, names: list[str], rows: int, columns: int) -> str:
    """A neuron is paler the smaller its phone's share, and white if it won no frame."""
    from matplotlib.patches import Patch

    totals, likeliest, colours = joint.sum(0), joint.argmax(0), phone_colours(joint)
    strength = np.where(totals > 0, FAINTEST + (1 - FAINTEST) * joint.max(0) / totals.clip(1), 0)
    picture = 1 - strength[:, None] * (1 - colours[likeliest])
    cell = min(MAX_CELL_INCHES, (WIDE_INCHES - 3) / columns, MAX_HEIGHT_INCHES / rows)
    shown = np.unique(likeliest[totals > 0])
    shown = shown[np.argsort(-joint.sum(1)[shown], kind="stable")][:MAX_LEGEND_PHONES]
    with new_figure(WIDE_INCHES, 0.3 + max(cell * rows, 0.2 * min(len(shown), LEGEND_ROWS))) as figure:
        axes = figure.subplots()
        axes.imshow(picture.reshape(rows, columns, 3), interpolation="none")
        axes.set_anchor("NW")
        axes.set_axis_off()
        if cell >= MIN_NAMED_INCHES:
            axes.hlines(np.arange(rows + 1) - 0.5, -0.5, columns - 0.5, "white", linewidth=1)
            axes.vlines(np.arange(columns + 1) - 0.5, -0.5, rows - 0.5, "white", linewidth=1)
            for unit in np.flatnonzero(totals):
                name = shortened(names[likeliest[unit]])
                size = min(10, 100 * cell / max(3, len(name)))
                axes.text(unit % columns, unit // columns, name, ha="center", va="center", size=size, in_layout=False)
        keys = [Patch(color=colours[phone]) for phone in shown]
        look = {"ncols": -(-len(shown) // LEGEND_ROWS), "loc": "upper left", "bbox_to_anchor": (1.01, 1)}
        axes.legend(keys, [shortened(names[phone]) for phone in shown], handlelength=1, borderaxespad=0, **look)
        return to_svg(figure)
