"""Whether pre-training pays: a tenth of the transcripts, after one round of `small` on all the audio or from scratch.

    python benchmarks/pretraining.py TRAIN.tsv TEST.tsv OUT [--seeds "[0, 1, 2]"] [--sides "[from scratch]"]

Each side takes the best of the same fine-tuning settings, chosen with the first seed on other training utterances.
A seed decides the tenth, the first weights and the batches. Running it again continues.
"""

import json
import os
import random
from pathlib import Path
from typing import Any

from jsonargparse import auto_cli
from timing import OFFLINE

from hubert_lightning.corpus.prepare import prepare
from hubert_lightning.settings import find_settings, merged, read_settings
from hubert_lightning.tasks.lightning_cli import run_lightning
from hubert_lightning.training.tracking import read_metrics
from hubert_lightning.units.cluster import cluster
from hubert_lightning.units.label import label

FINETUNING = {
    "model": {"optimizer": "muon", "weight_decay": 0.1, "regularisation": {"frequency_warp": 0.15, "dropout": 0.1}},
    "data": {"batch_seconds": 20, "pack_seconds": 20},
}
SIZE, SIDES = "small-conv", ("pre-trained", "from scratch")
CHOICES = [(rate, masks) for rate in (1.5e-3, 5e-3) for masks in (0.15, 0.45)]


def subset(manifest: Path, seed: int, tenth: int, corpus: Path) -> str:
    header, *rows = manifest.read_text().splitlines()
    random.Random(seed).shuffle(rows)
    listing = corpus.with_suffix(".tsv")
    listing.write_text("\n".join([header, *(f"{manifest.parent.absolute()}/{row}" for row in rows[tenth::10])]))
    prepare(listing, corpus, workers=1)
    return str(corpus)


def fit(config: str, folder: Path, *settings: dict[str, Any]) -> dict[str, float]:
    if not (folder / "model.ckpt").exists():
        trainer = {"default_root_dir": str(folder), "val_check_interval": 100_000}
        run_lightning("fit", [f"--config={config}", f"--config={json.dumps(merged(*settings, {'trainer': trainer}))}"])
    return read_metrics(folder)[-1]


def main(
    train: Path,
    test: Path,
    out: Path,
    seeds: tuple[int, ...] = (0, 1, 2),
    sides: tuple[str, ...] = SIDES,
    pretraining: int = 1000,
    steps: int = 500,
) -> None:
    os.environ.update(OFFLINE)
    audio, scored = (prepare(source, out / source.stem, workers=1).location for source in (train, test))
    first_round = read_settings(find_settings("small", ["recipes"]))["rounds"]["round1"]
    cluster(audio, out / "codebook", **first_round.pop("targets"))
    data = {"train": audio, "train_labels": label(audio, out / "codebook", out / "labels").location}
    development = subset(train, seeds[0], 1, out / "development")
    encoder = read_settings(find_settings(SIZE, ["models"]))["model"]["encoder"]

    def wer(side: str, seed: int, choice: tuple[float, float], valid: str) -> float:
        model: dict[str, Any] = {"encoder": encoder}
        if side == "pre-trained":
            fit(
                SIZE,
                out / f"{side}{seed}",
                first_round,
                {"data": data | {"seed": seed}, "trainer": {"max_steps": pretraining}},
            )
            model = {"init_from": str(out / f"{side}{seed}")}
        tenth = subset(train, seed, 0, out / f"tenth{seed}")
        settings = {
            "model": model | {"learning_rate": choice[0]},
            "data": {"train": tenth, "valid": valid, "seed": seed, "mask_probability": choice[1]},
            "trainer": {"max_steps": steps},
        }
        folder = out / f"{side}{seed}-{choice[0]}-{choice[1]}-{Path(valid).name}"
        return fit("small-ctc", folder, FINETUNING, settings)["valid/wer"]

    for side in sides:
        trials = {choice: round(wer(side, seeds[0], choice, development), 3) for choice in CHOICES}
        print(f"{side}: by rate and mask probability, {trials}", flush=True)
        rates = [wer(side, seed, min(trials, key=trials.__getitem__), scored) for seed in seeds]
        print(
            f"{side}: test WER {', '.join(f'{x:.1%}' for x in rates)}; mean {sum(rates) / len(rates):.1%}", flush=True
        )


if __name__ == "__main__":
    auto_cli(main)
