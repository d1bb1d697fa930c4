"""Learning from lips.

python benchmarks/lips.py features CORPUS LABELS
python benchmarks/lips.py finetune TRAIN VALID OUT [--model MODEL] [--steps N] [--preset lips-small-decoder]
python benchmarks/lips.py noise MODEL CORPUS
"""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import skimage.feature
import torch
from jsonargparse import auto_cli
from timing import HUBERT, hubert_json, run, timed

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.data.units import UnitData
from hubert_lightning.models.clip import InputSpec
from hubert_lightning.settings.reading import find_settings, read_settings
from hubert_lightning.system.allocator import keep_freed_memory
from hubert_lightning.training.logged import read_metrics
from hubert_lightning.units.hog import hog


def features(corpus: str, labels: str, clips: int = 40, packs: int = 40) -> None:
    """On one core: HoG beside scikit-image, taking turns by clip, and the loader with masks on the inputs."""
    torch.set_num_threads(1)
    keep_freed_memory()
    videos = [utterance.video for utterance in Corpus(corpus).read(range(clips), video=True)]
    hog(torch.from_numpy(videos[0]))
    seconds, difference = np.zeros(2), 0.0
    for video in videos:
        ours, our_seconds = timed(hog, torch.from_numpy(video))
        theirs, their_seconds = timed(list, (skimage.feature.hog(x[4:-4, 4:-4], 9, (8, 8), (2, 2)) for x in video))
        seconds += our_seconds, their_seconds
        difference = max(difference, np.abs(ours.numpy() - theirs).max())
    ours, theirs = sum(map(len, videos)) / seconds
    print(f"HoG: {ours:,.0f} frames/s, scikit-image {theirs:,.0f}: {ours / theirs:.1f}x, within {difference:.0e}")

    data = UnitData(labels, train=corpus, batch_seconds=40, pack_seconds=40, masking="inputs", both_probability=1)
    data.serve(InputSpec(25, hears=True, sees=True))
    read = data.training_packs()
    read(packs)
    start = time.perf_counter()
    frames = sum(len(read(number).pack.mouths.pixels) for number in range(packs))
    print(f"The loader: {frames / (time.perf_counter() - start):,.0f} frames/s")


def finetune(
    train: str, valid: str, out: Path, model: str | None = None, steps: int | None = None, preset: str = "lips-small"
) -> None:
    """Lip-reading WER after a preset, from a model or else from scratch at the size `visual-small`."""
    encoder = read_settings(find_settings("visual-small", ["models"]))["model"]["encoder"]
    settings = {
        "model": {"streams": "lips"} | ({"init_from": model} if model else {"encoder": encoder}),
        "data": {"train": train, "valid": valid},
        "trainer": {"default_root_dir": str(out)} | ({"max_steps": steps} if steps else {}),
    }
    _, seconds, _ = run(*HUBERT, "fit", f"--config={preset}", f"--config={json.dumps(settings)}")
    print(f"{model or 'from scratch'}: WER {hubert_json('score', out, valid)['wer']:.1%} in {seconds:.0f} s")


def noise(model: str, corpus: str, ratios_db: tuple[float, ...] = (0,), sounds: int = 6) -> None:
    """WER of an audio-visual recogniser by stream, on clean audio and in babble of the corpus's other utterances."""
    for ratio, streams in [(None, "lips"), *((db, each) for db in (None, *ratios_db) for each in ("audio", "both"))]:
        babble = {"in_evaluation": ratio is not None, "snr_db": ratio or 0, "sounds": sounds}
        with tempfile.TemporaryDirectory() as folder:
            settings = {"model": {"streams": streams}, "data": {"test": corpus, "noise": babble}}
            settings["trainer"] = {"default_root_dir": folder}
            run(*HUBERT, "test", "--ckpt_path", model, f"--config={json.dumps(settings)}")
            rate = read_metrics(Path(folder))[-1]["test/wer"]
        print(f"{streams}, {'clean' if ratio is None else f'{ratio:g} dB'}: WER {rate:.1%}", flush=True)


if __name__ == "__main__":
    auto_cli([features, finetune, noise])
