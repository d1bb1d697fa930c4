"""Everything that needs a GPU, from synthetic audio, sized to take under ten minutes. A failed part stops no other.

    python benchmarks/gpu.py [--parts "[check, step, fit, units, kohonen]"]

With no GPU it runs the same parts on the CPU at a token size, which tests only this script.
"""

import itertools
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

SOURCE = str(Path(__file__).resolve().parents[1] / "src")  # so that a bare checkout is enough
sys.path.insert(0, SOURCE)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [SOURCE, os.environ.get("PYTHONPATH")]))

import fit
import numpy as np
import soundfile
import step
import torch
import transformers
import units
from jsonargparse import auto_cli
from timing import HUBERT, run

from hubert_lightning.corpus.prepare import prepare
from hubert_lightning.pipeline.device_checks import MODELS, check_features, check_step
from hubert_lightning.units.cluster import cluster
from hubert_lightning.units.label import label

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


def write_audio(folder: Path, count: int) -> None:
    """Noisy tones, as long as LibriSpeech's training utterances."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    for number in range(count):
        seconds = np.clip(17 - rng.gamma(1.5, 3), 2, 17) if ON_GPU else 2.5
        pitches = np.repeat(rng.uniform(100, 4000, round(10 * seconds)), 1600)
        audio = 0.2 * np.sin(2 * np.pi * pitches.cumsum() / 16_000) + rng.normal(0, 0.02, len(pitches))
        soundfile.write(folder / f"{number}.flac", audio, 16_000)


def check(folder: Path) -> None:
    print(check_features(torch.device(DEVICE)))
    for compiled, model in itertools.product((False, True)[: 1 + ON_GPU], MODELS):
        print(
            model, "compiled:" if compiled else "eager:", check_step(torch.device(DEVICE), compiled, model), flush=True
        )


def time_step(folder: Path) -> None:
    peers = ("transformers-sdpa", "transformers-sdpa+compiled", "torchaudio")[: 3 if ON_GPU else 1]
    size = {"device": DEVICE, "batches": 1, "seconds": 87.5 if ON_GPU else 2.5, "rounds": 3 if ON_GPU else 1}
    step.compare(str(folder / "corpus"), peers, "ours+compiled" if ON_GPU else "ours", **size)


def time_fit(folder: Path) -> None:
    cluster(str(folder / "corpus"), folder / "mfcc", clusters=100, sample=0.5)
    label(str(folder / "corpus"), folder / "mfcc", folder / "mfcc-labels")
    fit.main(str(folder / "corpus"), str(folder / "mfcc-labels"), *((87.5, 300, 20) if ON_GPU else (2.5, 2, 1)))


def time_units(folder: Path) -> None:
    model = str(folder / "untrained")
    transformers.HubertModel(transformers.HubertConfig()).save_pretrained(model)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(model)
    print(cluster(str(folder / "corpus"), folder / "layer", model, units.LAYER, units.CLUSTERS, 0.3), flush=True)
    units.compare_labelling(model, str(folder / "corpus"), folder / "layer", folder / "layer-labels", DEVICE)


def run_kohonen(folder: Path) -> None:
    sources = ["--train", folder / "corpus", "--valid", folder / "corpus", "--out", folder / "kohonen"]
    print(run(*HUBERT, "run", "kohonen-small", *sources, "--data.epoch_steps=10", "--trainer.max_steps=50")[0])


PARTS = {"check": check, "step": time_step, "fit": time_fit, "units": time_units, "kohonen": run_kohonen}


def main(parts: tuple[str, ...] = tuple(PARTS)) -> None:
    print(
        torch.cuda.get_device_name() if ON_GPU else "No GPU: these figures mean nothing", "| torch", torch.__version__
    )
    failed = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_audio(folder / "audio", 1500 if ON_GPU else 6)
        prepare(folder / "audio", folder / "corpus")
        for part in parts:
            start = time.perf_counter()
            try:
                PARTS[part](folder)
            except Exception:
                traceback.print_exc()
                failed.append(part)
            print(
                f"== {part}: {'FAILED' if part in failed else 'done'} in {time.perf_counter() - start:.0f} s",
                flush=True,
            )
    sys.exit(len(failed))


if __name__ == "__main__":
    auto_cli(main)
