"""Whether pre-training pays: a tenth of the transcripts, after pre-training on all the audio or from scratch.

    python benchmarks/pretraining.py TRAIN.tsv TEST.tsv OUT [--seeds "[0, 1, 2]"]

Each side takes the best of the same fine-tuning settings, chosen with the first seed on other training utterances.
A seed decides the tenth, the first weights and the batches. Running it again continues.
"""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jsonargparse import auto_cli
from timing import HUBERT, run

from hubert_lightning.corpus.prepare import prepare
from hubert_lightning.settings import find_settings, merged, read_settings
from hubert_lightning.training.tracking import read_metrics

SIZE, SIDES = "small-conv", ("from scratch", "pre-trained")
UNITS = {"standardize": True, "sample": "all", "iterations": 10}
PRETRAINING = {
    "size": SIZE,
    "data": {"batch_seconds": 30, "pack_seconds": 30},
    "rounds": {
        "round1": {"targets": UNITS | {"features": "mfcc", "clusters": 500}, "trainer": {"max_steps": 1100}},
        "round2": {
            "targets": UNITS | {"features": "round1", "layer": 10, "clusters": 100},
            "model": {"init_from": "round1"},
            "trainer": {"max_steps": 600},
        },
    },
}
FINETUNING = {
    "model": {
        "optimizer": "muon",
        "weight_decay": 0.1,
        "channel_mask_probability": 0.4,
        "regularisation": {"frequency_warp": 0.15, "dropout": 0.1},
    },
    "data": {"batch_seconds": 20, "pack_seconds": 20},
    "trainer": {"max_steps": 800, "val_check_interval": 800},
}
CHOICES = [(rate, masks) for rate in (3e-3, 1e-2) for masks in (0.25, 0.5)]


def subset(manifest: Path, seed: int, tenth: int, corpus: Path) -> str:
    header, *rows = manifest.read_text().splitlines()
    random.Random(seed).shuffle(rows)
    listing = corpus.with_suffix(".tsv")
    listing.write_text("\n".join([header, *(f"{manifest.parent.absolute()}/{row}" for row in rows[tenth::10])]))
    prepare(listing, corpus, workers=1)
    return str(corpus)


def main(train: Path, test: Path, out: Path, seeds: tuple[int, ...] = (0, 1, 2), jobs: int = 2) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    audio, scored = (prepare(source, out / source.stem, workers=1).location for source in (train, test))
    development = subset(train, seeds[0], 1, out / "development")
    tenths = {seed: subset(train, seed, 0, out / f"tenth{seed}") for seed in seeds}
    encoder = read_settings(find_settings(SIZE, ["models"]))["model"]["encoder"]
    (out / "recipe.yaml").write_text(json.dumps(PRETRAINING))

    def pretrain(seed: int) -> None:
        sources = ["--train", audio, "--valid", development, "--out", out / f"pre-trained{seed}"]
        run(*HUBERT, "run", out / "recipe.yaml", *sources, f"--data.seed={seed}")

    def finetune(side: str, seed: int, choice: tuple[float, float]) -> Path:
        folder = out / f"{side}{seed}-{choice[0]}-{choice[1]}"
        start = {"init_from": str(out / f"{side}{seed}")} if side == "pre-trained" else {"encoder": encoder}
        own = {
            "model": start | {"learning_rate": choice[0]},
            "data": {"train": tenths[seed], "valid": development, "seed": seed, "mask_probability": choice[1]},
            "trainer": {"default_root_dir": str(folder)},
        }
        if not (folder / "model.ckpt").exists():
            run(*HUBERT, "fit", "--config=small-ctc", f"--config={json.dumps(merged(FINETUNING, own))}")
        return folder

    def test_wer(*trial: object) -> float:
        folder = finetune(*trial)
        run(
            *HUBERT, "test", "--ckpt_path", folder, "--data.test", scored, "--trainer.default_root_dir", folder / "test"
        )
        return read_metrics(folder / "test")[-1]["test/wer"]

    with ThreadPoolExecutor(jobs) as pool:
        pretrained = pool.map(pretrain, seeds)
        for side in SIDES:
            if side == "pre-trained":
                list(pretrained)
            folders = [pool.submit(finetune, side, seeds[0], choice) for choice in CHOICES]
            trials = dict(zip(CHOICES, (read_metrics(each.result())[-1]["valid/wer"] for each in folders), strict=True))
            print(f"{side}, by rate and masks:", ", ".join(f"{key} {wer:.1%}" for key, wer in trials.items()))
            tests = [pool.submit(test_wer, side, seed, min(trials, key=trials.__getitem__)) for seed in seeds]
            rates = [each.result() for each in tests]
            listed = ", ".join(f"{rate:.1%}" for rate in rates)
            print(f"{side}: test WER {listed}; mean {sum(rates) / len(rates):.1%}", flush=True)


if __name__ == "__main__":
    auto_cli(main)
