"""Whether pre-training pays: a tenth of the transcripts, after `small-hour` on all the audio or from scratch.

    python benchmarks/pretraining.py TRAIN.tsv TEST.tsv OUT [--seeds "[0, 1, 2]"]

Each side takes the best of the same changes to the preset `small-minutes`, chosen with the first seed on three other
tenths of the training set. From scratch there is nothing to freeze, so the encoder learns from the first update.
A seed decides the tenth, the first weights and the batches. Running it again continues.
"""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from jsonargparse import auto_cli
from timing import HUBERT, run

from hubert_lightning.models.config import TRAINING_SETTINGS
from hubert_lightning.prepare.prepare import prepare
from hubert_lightning.settings.reading import find_settings, merged, read_settings
from hubert_lightning.training.logged import read_metrics

RECIPE, PRESET = "small-hour", "small-minutes"
# A smaller model memorises less, so it is the harder one to beat.
SCRATCH = {"from scratch": {}, "smaller, from scratch": {"layers": 6, "width": 128, "ffn_width": 256}}
SIDES = (*SCRATCH, "pre-trained")


class Choice(NamedTuple):
    rate: float
    head_scale: float
    layer_drop: float
    steps: int


CHOICES = [
    Choice(6e-3, 5, 0.2, 2400),
    Choice(3e-3, 10, 0, 1200),
    Choice(3e-3, 10, 0.1, 1200),
    Choice(1e-2, 3, 0.1, 1200),
]


def subset(manifest: Path, seed: int, tenths: range, corpus: Path) -> str:
    header, *rows = manifest.read_text().splitlines()
    random.Random(seed).shuffle(rows)
    chosen = (f"{manifest.parent.absolute()}/{row}" for number, row in enumerate(rows) if number % 10 in tenths)
    corpus.with_suffix(".tsv").write_text("\n".join([header, *chosen]))
    return prepare(corpus.with_suffix(".tsv"), corpus, workers=1).location


def main(train: Path, test: Path, out: Path, seeds: tuple[int, ...] = (0, 1, 2), jobs: int = 2) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    audio, scored = (prepare(source, out / source.stem, workers=1).location for source in (train, test))
    development = subset(train, seeds[0], range(1, 4), out / "development")
    tenths = {seed: subset(train, seed, range(1), out / f"tenth{seed}") for seed in seeds}
    recipe = read_settings(find_settings(RECIPE, ["recipes"]))
    encoder = read_settings(find_settings(recipe["size"], ["models"]))["model"]["encoder"] | recipe["model"]["encoder"]

    def pretrain(seed: int) -> str:
        folder = out / f"pre-trained{seed}"
        run(*HUBERT, "run", RECIPE, "--train", audio, "--valid", development, "--out", folder, f"--data.seed={seed}")
        return str(folder)

    def finetune(side: str, seed: int, choice: Choice) -> Path:
        folder = out / "-".join(map(str, [side, seed, *choice]))
        model = {"learning_rate": choice.rate, "head_rate_scale": choice.head_scale}
        if side in SCRATCH:
            shape = {name: value for name, value in encoder.items() if name not in TRAINING_SETTINGS}
            model |= {"encoder": shape | SCRATCH[side], "freeze_steps": 0}
        else:
            model["init_from"] = models[seed].result()
        own = {
            "model": model | {"regularisation": {"layer_drop": choice.layer_drop}},
            "data": {"train": tenths[seed], "valid": development, "seed": seed},
            "trainer": {"default_root_dir": str(folder), "max_steps": choice.steps},
        }
        if not (folder / "model.ckpt").exists():
            settings = merged(read_settings(find_settings(PRESET, ["finetune"])), own)
            run(*HUBERT, "fit", f"--config={json.dumps(settings)}")
        return folder

    def test_wer(*trial: object) -> float:
        folder = finetune(*trial)
        run(
            *HUBERT, "test", "--ckpt_path", folder, "--data.test", scored, "--trainer.default_root_dir", folder / "test"
        )
        return read_metrics(folder / "test")[-1]["test/wer"]

    with ThreadPoolExecutor(jobs) as pool:
        models = {seed: pool.submit(pretrain, seed) for seed in seeds}
        trials = {side: {each: pool.submit(finetune, side, seeds[0], each) for each in CHOICES} for side in SIDES}
        tests = {}
        for side in SIDES:
            found = {choice: read_metrics(each.result())[-1]["valid/wer"] for choice, each in trials[side].items()}
            print(*(f"{side}, {choice}: {wer:.1%}" for choice, wer in found.items()), sep="\n", flush=True)
            tests[side] = [pool.submit(test_wer, side, seed, min(found, key=found.__getitem__)) for seed in seeds]
        for side in SIDES:
            rates = [each.result() for each in tests[side]]
            listed = ", ".join(f"{rate:.1%}" for rate in rates)
            print(f"{side}: test WER {listed}; mean {sum(rates) / len(rates):.1%}", flush=True)


if __name__ == "__main__":
    auto_cli(main)
