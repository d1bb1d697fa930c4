"""Which of a training stage's logged metrics are plotted together."""

from dataclasses import replace
from pathlib import Path

from hubert_lightning.report.plots import COLOURS, GREY, Line, line_plot
from hubert_lightning.training.logged import Curves, curves_of, read_metrics

MACHINES = "Each Boltzmann machine's error in turn"


def read_curves(folder: Path) -> Curves:
    return curves_of(read_metrics(folder))


def training_plots(folder: Path, targets: list[str]) -> dict[str, str]:
    """Plots by their captions. `targets` names the stage's label sets, in order."""
    curves = read_curves(folder)

    def splits(metric: str) -> list[Line]:
        return [Line("training", curves[f"train/{metric}"]), Line("validation", curves[f"valid/{metric}"], COLOURS[1])]

    groups = {"Loss": splits("loss"), MACHINES: splits("machine_error")}
    for number, name in enumerate(targets, 1):
        suffix = f"_{number}" if number > 1 else ""
        training, validation = splits(f"commonest_unit_accuracy{suffix}")
        baseline = training if training.points else validation
        groups[f"Masked accuracy on {name}" if len(targets) > 1 else "Masked accuracy"] = [
            *splits(f"masked_accuracy{suffix}"),
            replace(baseline, name="commonest unit", colour=GREY, is_baseline=True),
        ]
    groups["Token accuracy" if curves["valid/wer"] else "Accuracy"] = splits("accuracy")
    groups["Validation errors"] = [
        Line("WER", curves["valid/wer"], COLOURS[1]),
        Line("CER", curves["valid/cer"], COLOURS[2]),
    ]
    groups["Gradient norm"] = splits("gradient_norm")
    return {
        caption: line_plot(logged, "step", percent=caption not in ("Loss", MACHINES, "Gradient norm"))
        for caption, lines in groups.items()
        if (logged := [line for line in lines if line.points])
    }
