"""The report's section on the quality of units and layers. A plot holds only scores for equal numbers of units."""

from collections import defaultdict
from itertools import cycle

from hubert_lightning.evaluation.layers import CLUSTERS, Rows
from hubert_lightning.report import page, plots

LAYER_SCORES = {
    "pnmi": "PNMI",
    "phone_purity": "Phone purity",
    "symbol_nmi": "Symbol NMI",
    "probe_loss": "Probe loss",
    "effective_rank": "Effective rank",
}
EXPLANATIONS = {
    "pnmi": "PNMI is the share of the uncertainty about a frame's phone that its unit removes. It rises with the "
    "number of units, so a plot compares only equal numbers.",
    "symbol_nmi": "Symbol NMI is the share of the uncertainty about the symbol of the transcripts at a frame that its "
    "unit removes. It stands in for PNMI where there are no phone times, and higher is better. Probe loss is the CTC "
    "loss of a linear map from the layer, in nats per symbol.",
    "effective_rank": "Effective rank is the number of dimensions that a layer really uses. It compares one layer "
    "across models, and does not say which layer is best.",
}


def quality_section(rows: Rows, models: dict[str, Rows]) -> str:
    """`rows` are the table of results, and `models` has each model's sweep."""
    drawn = _best_layers(models) | _equal_counts(rows)
    for key, title in LAYER_SCORES.items():
        lines = []
        for (name, layers), colour in zip(models.items(), cycle(plots.COLOURS)):
            if key in layers[0]:
                lines.append(plots.Line(name, {row["layer"]: row[key] for row in layers}, colour))
        if lines:
            drawn[f"{title} of each model's layers"] = plots.line_plot(lines, "layer")
    swept = {key for layers in models.values() for key in layers[0]}
    shown = swept.union(*rows)
    about = [text for key, text in EXPLANATIONS.items() if key in shown]
    if swept & {"pnmi", "symbol_nmi"}:
        about.append(
            f"Each layer is clustered afresh into {CLUSTERS} units on a sample of the audio, so its score differs "
            "from that of a round's units."
        )
    return page.section("Quality by round and layer", " ".join(about), [page.panels(drawn)])


def _best_layers(models: dict[str, Rows]) -> dict[str, str]:
    """What each round gained. Symbol NMI cannot say, since each model places the symbols in its own way."""
    bars = {}
    for name, layers in models.items():
        if "pnmi" in layers[0]:
            best = max(layers, key=lambda row: row["pnmi"])
            bars[f"{name}, layer {best['layer']}"] = best["pnmi"]
    if len(bars) < 2:
        return {}
    return {f"PNMI of each model's best layer, with {CLUSTERS} units": plots.bar_plot(bars, "PNMI")}


def _equal_counts(rows: Rows) -> dict[str, str]:
    by_count: dict[int, dict[str, float]] = defaultdict(dict)
    for row in rows:
        if "pnmi" in row:
            by_count[row["clusters"]][row["units"]] = row["pnmi"]
    return {
        f"PNMI of the sets of {count:,} units": plots.bar_plot(bars, "PNMI")
        for count, bars in sorted(by_count.items())
        if len(bars) > 1
    }
