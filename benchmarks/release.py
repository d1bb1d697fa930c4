"""Whole commands on a CPU, beside the same commands from a checkout of an earlier release.

    python benchmarks/release.py OTHER_CHECKOUT TRAIN_CORPUS VALID_CORPUS

The two take turns, and the best of the rounds counts. `step.py --peer_checkout` does the same for base's bare step.
"""

import os
import statistics
import tempfile
from pathlib import Path

import numpy as np
from jsonargparse import auto_cli
from timing import HUBERT, run

from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.training.logged import read_metrics
from hubert_lightning.units.codebook import read_header

MODEL = "facebook/wav2vec2-base-960h"
CHECKOUT = Path(__file__).resolve().parents[1]


def hubert(checkout: Path, *arguments: object) -> float:
    os.environ["PYTHONPATH"] = str(checkout / "src")
    return run(*HUBERT, *arguments)[1]


def units(labels: Path) -> np.ndarray:
    return np.concatenate([each.units for each in LabelSet(labels).read(range(len(LabelSet(labels))))])


def show(work: str, seconds: list[list[float]], note: str) -> None:
    ours, theirs = np.min(seconds, 0)
    print(f"{work}: {ours:.3g} s against {theirs:.3g} s, or {ours / theirs:.0%} of the time; {note}", flush=True)


def compare_units(sides: list[Path], folder: Path, corpus: str, options: list[object], rounds: int) -> None:
    """Both sides label with the other release's codebook."""
    clustering, labelling = [], []
    for turn in range(rounds):
        books, labels = ([folder / f"{kind}-{turn}-{side}" for side in (0, 1)] for kind in ("codebook", "labels"))
        clustering.append(
            [hubert(side, "cluster", corpus, book, *options) for side, book in zip(sides, books, strict=True)]
        )
        labelling.append(
            [hubert(side, "label", corpus, books[1], out) for side, out in zip(sides, labels, strict=True)]
        )
    errors = [read_header(book)["fit"]["held_out_error"] for book in books]
    show(f"clustering {folder.name}", clustering, f"the held-out error differs by {errors[0] / errors[1] - 1:+.2%}")
    show(
        f"labelling {folder.name}", labelling, f"{np.mean(units(labels[0]) == units(labels[1])):.3%} of units are equal"
    )


def compare_training(sides: list[Path], folder: Path, size: str, data: list[str], steps: int, rounds: int) -> None:
    updates, losses = [], []
    for turn in range(rounds):
        updates.append([])
        for number, side in enumerate(sides):
            out = folder / f"{size}-{turn}-{number}"
            trainer = [f"--trainer.max_steps={steps}", "--trainer.log_every_n_steps=20"]
            hubert(side, "fit", f"--config={size}", *data, *trainer, f"--trainer.default_root_dir={out}")
            rows = read_metrics(out)
            updates[-1].append(1000 / statistics.median(row["speed/audio_seconds_per_second"] for row in rows))
            losses.append(rows[-1]["train/loss"])
    show(f"training {size} on 1,000 s", updates, f"the last losses are {losses[-2]:.4f} and {losses[-1]:.4f}")


def main(other: Path, train: str, valid: str, rounds: int = 2, steps: int = 200, only_mfcc: bool = False) -> None:
    sides = [CHECKOUT, other]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        compare_units(sides, folder / "mfcc", train, ["--standardize", "--sample=2"], rounds)
        if only_mfcc:
            return
        data = [f"--data.train={train}", f"--data.train_labels={folder / 'mfcc/labels-0-1'}"]
        for size in ("small", "small-conv"):
            compare_training(sides, folder, size, data, steps, rounds)
        layer = [f"--features={MODEL}", "--layer=6", "--clusters=500", "--sample=0.2"]
        compare_units(sides, folder / "layer 6", valid, layer, rounds)


if __name__ == "__main__":
    auto_cli(main)
