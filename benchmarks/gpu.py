"""Every figure for a GPU. A part that fails stops no other, and each takes under ten minutes.

    python benchmarks/gpu.py [--parts "[fit, step]"] [--speech LIBRISPEECH] [--minimal_hubert_python PYTHON]

doctor   `hubert doctor`.
fit      `hubert fit` at its defaults on FLAC shards: base, a rank's share of base on 8 GPUs under DDP, and large.
step     The bare step beside the peers, with the same audio, precision and dropout, on utterances of one length so
         that no peer pads. All warm up side by side. Each is then timed alone at each size, and its best counts.
large    The same for large.
units    Labelling 12 hours at layer 6 beside transformers, labelling with MFCC, and k-means on 10 hours.
curve    Base's loss over 1,000 updates, beside the same run with HUBERT_KERNELS=reference.
small    The recipe `small`, for its PNMI.
kohonen  A short run of `kohonen-small`.
profile  Where the time of base's step goes. It comes last, since the profiler slows every later launch.

The audio is synthetic. `curve` and `small` need `--speech`: a folder with train/, valid/ and valid.phones.ctm.
minimal-hubert needs Python 3.12. With no GPU, every part runs on the CPU at a token size, which tests only this script.
"""

import os
import statistics
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unittest import mock

SOURCE = str(Path(__file__).resolve().parents[1] / "src")  # so that a bare checkout is enough
sys.path.insert(0, SOURCE)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [SOURCE, os.environ.get("PYTHONPATH")]))

import contenders
import numpy as np
import soundfile
import step
import torch
import units
from jsonargparse import auto_cli
from timing import HUBERT, hubert_json, run, timed

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.mixture import Sampling
from hubert_lightning.data.masks import span_mask
from hubert_lightning.frames import FRAME_RATE, SAMPLE_RATE, count_frames
from hubert_lightning.prepare.prepare import prepare
from hubert_lightning.training.logged import read_metrics
from hubert_lightning.units.cluster import cluster
from hubert_lightning.units.features import open_features
from hubert_lightning.units.kmeans import KMeans, searches_on
from hubert_lightning.units.label import label
from hubert_lightning.units.reading import default_threads
from hubert_lightning.units.sample import draw, gather

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
UTTERANCE_SECONDS = 14.6 if ON_GPU else 1.0
PEERS = ("minimal-hubert+compiled", "transformers-sdpa", "torchaudio")
TOKEN_SIZE = [] if ON_GPU else ["--data.batch_seconds=4", "--data.pack_seconds=2", "--model.encoder.layers=2"]


@dataclass
class Bench:
    folder: Path
    speech: Path | None
    minimal_hubert_python: str

    @cached_property
    def corpus(self) -> str:
        """12 hours of noisy tones, as long as LibriSpeech's training utterances."""
        audio = self.folder / "audio"
        audio.mkdir()

        def write(number: int) -> None:
            rng = np.random.default_rng(number)
            seconds = np.clip(17 - rng.gamma(1.5, 3), 2, 17) if ON_GPU else 2.5
            pitches = np.repeat(rng.uniform(100, 4000, round(10 * seconds)), 1600)
            tones = 0.2 * np.sin(2 * np.pi * pitches.cumsum() / SAMPLE_RATE) + rng.normal(0, 0.02, len(pitches))
            soundfile.write(audio / f"{number}.flac", tones, SAMPLE_RATE)

        with ThreadPoolExecutor() as pool:
            list(pool.map(write, range(3450 if ON_GPU else 8)))
        return prepare(audio, self.folder / "corpus").location

    def labelled(self, corpus: str) -> list[str]:
        """The arguments that train on a corpus's MFCC units."""
        codebook, labels = Path(f"{corpus}.codebook"), Path(f"{corpus}.labels")
        cluster(corpus, codebook, clusters=100, sample=0.5)
        label(corpus, codebook, labels)
        return [f"--data.train={corpus}", f"--data.train_labels={labels}"]

    def train(self, size: str, corpus: str, steps: int, *options: str) -> list[dict[str, float]]:
        """The ten rows that a run logs."""
        out, steps = tempfile.mkdtemp(dir=self.folder), steps if ON_GPU else 10
        trainer = {"max_steps": steps, "log_every_n_steps": steps // 10, "devices": 1, "default_root_dir": out}
        settings = [f"--trainer.{name}={value}" for name, value in trainer.items()]
        run(*HUBERT, "fit", f"--config={size}", *self.labelled(corpus), *settings, *options, *TOKEN_SIZE)
        return read_metrics(Path(out))

    def real_speech(self) -> Path:
        if not self.speech:
            raise SystemExit("`curve` and `small` need --speech.")
        return self.speech


def doctor(bench: Bench) -> None:
    print(run(*HUBERT, "doctor")[0])


def fit(bench: Bench) -> None:
    runs = {
        "base": ("base", 60),
        "base, 350 s to an update under DDP": ("base", 300, "--data.batch_seconds=350", "--trainer.strategy=ddp"),
        "large": ("large", 10),
    }
    for name, (size, *options) in runs.items():
        rows = bench.train(size, bench.corpus, *options)[3:]
        rate, waiting = (
            statistics.median(row[f"speed/{key}"] for row in rows)
            for key in ("audio_seconds_per_second", "data_wait_share")
        )
        print(f"{name}: {rate:,.0f} audio-s/s, with {waiting:.0%} of the host's time between passes", flush=True)


def made_up_batch(utterances: int) -> tuple[torch.Tensor, ...]:
    rng, samples = np.random.default_rng(0), round(UTTERANCE_SECONDS * SAMPLE_RATE)
    mask = np.stack([span_mask(count_frames(samples), 0.8, 10, rng) for _ in range(utterances)])
    audio = rng.normal(0, 0.1, (utterances, samples)).astype(np.float32)
    return tuple(map(torch.from_numpy, (audio, mask, rng.integers(contenders.UNITS, size=mask.shape))))


def compare_steps(bench: Bench, size: str, counts: tuple[int, ...]) -> None:
    counts, path = counts if ON_GPU else (1,), bench.folder / "batches.pt"
    torch.save([made_up_batch(count) for count in counts], path)
    names = ("ours+compiled", *PEERS) if ON_GPU else ("ours", "transformers-sdpa")
    rates: dict[str, list[float]] = {name: [] for name in names}
    with ExitStack() as stack:
        workers, lives = {}, {name: stack.enter_context(ExitStack()) for name in names}
        for name in names:
            python = bench.minimal_hubert_python if name.startswith("minimal") else sys.executable
            lives[name].enter_context(suppress(BrokenPipeError))  # of one that has failed
            workers[name] = lives[name].enter_context(step.worker(python, name, size, DEVICE.type, path))
        with ThreadPoolExecutor() as pool:
            for worker in workers.values():
                pool.submit(worker, 0, 2)
        for name, worker in workers.items():
            # Each ends once it is timed, and leaves its memory to the rest.
            with lives[name], suppress(RuntimeError, BrokenPipeError):  # it is not installed, or is out of memory
                for number, count in enumerate(counts):
                    worker(number, 3 if ON_GPU else 1)
                    rates[name].append(count * UTTERANCE_SECONDS / worker(number, 20 if ON_GPU else 1)[0])
    print(f"{size}, in passes of", ", ".join(f"{count * UTTERANCE_SECONDS:.0f} s" for count in counts))
    for name, found in rates.items():
        print(f"  {name}:", ", ".join([f"{rate:,.0f}" for rate in found] + ["FAILED"] * (len(counts) - len(found))))
    ours, *peers = (max(found, default=0) for found in rates.values())
    print(f"  ours at its best is {ours / max(peers):.2f}x the fastest peer at its best", flush=True)


def time_units(bench: Bench) -> None:
    import transformers

    model, folder, corpus = str(bench.folder / "untrained"), bench.folder, Corpus(bench.corpus)
    transformers.HubertModel(transformers.HubertConfig()).save_pretrained(model)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(model)
    cluster(bench.corpus, folder / "layer", model, units.LAYER, units.CLUSTERS, 0.3)
    units.compare_labelling(model, bench.corpus, folder / "layer", folder / "layer-labels", str(DEVICE))
    cluster(bench.corpus, folder / "mfcc", sample=0.3)
    _, seconds = timed(label, bench.corpus, folder / "mfcc", folder / "mfcc-labels")
    print(f"labelling with MFCC: {corpus.header['seconds'] / seconds:,.0f}x real time", flush=True)

    draws = draw([corpus], Sampling(), 10 * 3600 * FRAME_RATE, 0, FRAME_RATE)
    points, _ = gather(draws, open_features(model, units.LAYER, False), DEVICE, "auto", default_threads([DEVICE]))
    if ON_GPU:
        searches_on(DEVICE)
    (_, place), seconds = timed(KMeans(units.CLUSTERS).fit, points, DEVICE)
    print(f"k-means on {tuple(points.shape)}, K={units.CLUSTERS}, on the {place}: {seconds:.1f} s", flush=True)


def curve(bench: Bench) -> None:
    """One pack to an update, since the reference's position term is very slow on a GPU."""
    corpus = prepare(bench.real_speech() / ("train" if ON_GPU else "valid"), bench.folder / "speech").location
    losses = {}
    for kernels in ("fast", "reference"):
        with mock.patch.dict(os.environ, HUBERT_KERNELS=kernels):
            rows = bench.train("base", corpus, 1000, "--data.batch_seconds=87.5")
        losses[kernels] = np.array([row["train/loss"] for row in rows])
        print(f"{kernels}:", " ".join(f"{loss:.3f}" for loss in losses[kernels]), flush=True)
    print(f"the largest gap is {np.abs(losses['fast'] / losses['reference'] - 1).max():.1%}")


def small(bench: Bench) -> None:
    speech = bench.real_speech()
    sources = [
        "--train",
        speech / "train" if ON_GPU else min((speech / "train").iterdir()),
        "--valid",
        speech / "valid",
    ]
    options = ["--phones", speech / "valid.phones.ctm", "--out", bench.folder / "small"]
    rows, seconds = timed(hubert_json, "run", "small", *sources, *options, *[] if ON_GPU else ["--trainer.max_steps=5"])
    print(f"small takes {seconds:.0f} s. PNMI:", ", ".join(f"{row['units']} {row['pnmi']:.3f}" for row in rows))


def kohonen(bench: Bench) -> None:
    sources = ["--train", bench.corpus, "--valid", bench.folder / "audio/0.flac", "--out", bench.folder / "kohonen"]
    print(run(*HUBERT, "run", "kohonen-small", *sources, "--data.epoch_steps=10", "--trainer.max_steps=50")[0])


def profile(bench: Bench) -> None:
    model, loss = contenders.ours(DEVICE.type, ON_GPU, "base")
    batch, optimizer = made_up_batch(24 if ON_GPU else 1), torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=2, warmup=1, active=3)) as profiler:
        for _ in range(6):
            with torch.autocast(DEVICE.type, torch.bfloat16):
                value = loss(*batch)
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
            value.item()
            profiler.step()
    print("Three steps:", profiler.key_averages().table(sort_by="self_device_time_total", row_limit=30), sep="\n")


PARTS = {
    "doctor": doctor,
    "fit": fit,
    "step": lambda bench: compare_steps(bench, "base", (6, 24, 48)),
    "large": lambda bench: compare_steps(bench, "large", (4, 16, 32)),
    "units": time_units,
    "curve": curve,
    "small": small,
    "kohonen": kohonen,
    "profile": profile,
}


def main(
    parts: tuple[str, ...] = ("fit", "step", "units"),
    speech: Path | None = None,
    minimal_hubert_python: str = sys.executable,
) -> None:
    if unknown := set(parts) - set(PARTS):
        sys.exit(f"There is no part {unknown.pop()}. Choose from: {', '.join(PARTS)}.")
    card = torch.cuda.get_device_name() if ON_GPU else "No GPU: these figures mean nothing"
    print(f"{card} | {os.cpu_count()} cores | torch {torch.__version__}", flush=True)
    failed = []
    with tempfile.TemporaryDirectory() as name:
        bench = Bench(Path(name), speech, minimal_hubert_python)
        for part in (part for part in PARTS if part in parts):
            start = time.perf_counter()
            try:
                PARTS[part](bench)
            except Exception:
                traceback.print_exc()
                failed.append(part)
            torch.cuda.empty_cache()
            outcome = "FAILED" if part in failed else "done"
            print(f"== {part}: {outcome} in {time.perf_counter() - start:.0f} s", flush=True)
    sys.exit(len(failed))


if __name__ == "__main__":
    auto_cli(main)
