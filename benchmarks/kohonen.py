"""The gammatone filterbank beside the package `gammatone`, and the Kohonen net beside MiniSom.

OMP_NUM_THREADS=1 python benchmarks/kohonen.py filterbank CORPUS
OMP_NUM_THREADS=1 python benchmarks/kohonen.py lattice CORPUS AUTOENCODER

Both sides take turns in one process on one thread, and are timed in CPU seconds.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import soxr
import torch
from gammatone.fftweight import fft_gtgram
from gammatone.gtgram import gtgram
from jsonargparse import auto_cli
from minisom import MiniSom

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.mixture import Sampling
from hubert_lightning.frames import FRAME_RATE, SAMPLE_RATE
from hubert_lightning.models.frontends.gammatone import gammatone
from hubert_lightning.system.devices import choose_devices
from hubert_lightning.units.codebook import nearest
from hubert_lightning.units.features import open_features
from hubert_lightning.units.kohonen import Kohonen
from hubert_lightning.units.sample import draw, gather

RADII = (0.52, 0.5, 0.48, 0.46, 0.44, 0.42, 0.4, 0.35, 0.3, 0.1)

CPU = torch.device("cpu")


def cpu_seconds(work: dict[str, Callable[[], Any]], turns: int) -> dict[str, float]:
    """The median time of each."""
    times: dict[str, list[float]] = {name: [] for name in work}
    for _, (name, function) in itertools.product(range(turns), work.items()):
        start = time.process_time()
        function()
        times[name].append(time.process_time() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def filterbank(corpus: str, utterances: int = 10, turns: int = 5) -> None:
    """Ours starts from 16 kHz audio. The package is spared the resampling where it runs at 8 kHz."""
    choose_devices("cpu")  # both sides get the allocator's settings
    wide = [utterance.audio for utterance in Corpus(corpus).read(range(utterances))]
    narrow = [soxr.resample(audio, SAMPLE_RATE, 8000) for audio in wide]
    work = {
        "ours": lambda: [gammatone([torch.from_numpy(audio)]) for audio in wide],
        "gtgram at 16 kHz": lambda: [gtgram(audio, SAMPLE_RATE, 0.0256, 0.01, 40, 150, 3750) for audio in wide],
        "gtgram at 8 kHz": lambda: [gtgram(audio, 8000, 0.0256, 0.01, 40, 150, 3750) for audio in narrow],
        "fft_gtgram, an approximation": lambda: [fft_gtgram(audio, 8000, 0.0256, 0.01, 40, 150) for audio in narrow],
    }
    times, seconds = cpu_seconds(work, turns), sum(map(len, wide)) / SAMPLE_RATE
    for name, taken in times.items():
        print(f"{name}: {seconds / taken:.0f}x real time; ours is {taken / times['ours']:.1f}x as fast")


class Errors(NamedTuple):
    quantisation: float
    """The mean distance to the winner, as MiniSom defines it."""
    topographic: float

    def __str__(self) -> str:
        return f"quantisation error {self.quantisation:.4f}, topographic {self.topographic:.1%}"


def train_minisom(frames: np.ndarray, side: int, count: int, start: str, sigma: float, rate: float) -> np.ndarray:
    peer = MiniSom(side, side, frames.shape[1], sigma, rate, "linear_decay_to_zero", random_seed=0)
    (peer.pca_weights_init if start == "pca" else peer.random_weights_init)(frames[:2000])
    peer.train(frames[:count], count)
    return peer.get_weights().reshape(side * side, -1).astype(np.float32)


def train_ours(frames: np.ndarray, side: int, count: int, radius: float) -> np.ndarray:
    passes = -(-count // len(frames))
    return Kohonen(side, side, passes, radius).fit(torch.from_numpy(frames[: count // passes]), CPU).numpy()


def lattice(corpus: str, autoencoder: str, side: int = 10, counts: tuple[int, ...] = (10_000, 50_000)) -> None:
    """For each number of MiniSom's updates, its lowest held-out error over 30 settings is the target.

    Its best map need not be ordered, so a second target is its best with a topographic error no higher than that of
    our default, which we must then match in both errors. We take the fewest frames that reach each.
    """
    features, device = open_features(autoencoder, None, False), choose_devices("cpu")[0]
    draws = draw([Corpus(corpus)], Sampling(), 100_000, seed=0, rate=FRAME_RATE)
    fitted, held_out = gather(draws, features, device, "auto", threads=0)
    frames = np.random.default_rng(0).permutation(fitted.numpy())

    def errors(train: Callable[[], np.ndarray]) -> Errors:
        neurons = torch.from_numpy(train())
        distances = (held_out - neurons[nearest(held_out, neurons)]).norm(dim=1)
        return Errors(float(distances.mean()), Kohonen(side, side).topographic_error(held_out, neurons))

    default = errors(lambda: Kohonen(side, side).fit(torch.from_numpy(frames), CPU).numpy())
    print(f"{frames.shape} frames. Our default: {default}")
    for count in counts:
        grid = itertools.product(("frames", "pca"), (0.1, 0.8, 1.2, 1.5, 2.0), (0.1, 0.3, 0.9))
        tried = {peer: errors(peer) for peer in (partial(train_minisom, frames, side, count, *each) for each in grid)}
        for limit in (1.0, default.topographic):
            theirs = min((peer for peer in tried if tried[peer].topographic <= limit), key=tried.__getitem__)
            target = tried[theirs]
            print(f"MiniSom, {count} updates, {theirs.args[3:]}: {target}")
            for growth, radius in itertools.product(range(-6, 12), RADII):
                ours = partial(train_ours, frames, side, round(count * 1.25**growth), radius)
                found = errors(ours)
                if found.quantisation <= target.quantisation and (
                    limit == 1 or found.topographic <= target.topographic
                ):
                    peer, own = cpu_seconds({"theirs": theirs, "ours": ours}, turns=3).values()
                    print(f"  ours, {ours.args[2:]}: {found}; {own:.3f} s against {peer:.3f} s: {peer / own:.1f}x")
                    break
            else:
                print("  ours does not reach it")


if __name__ == "__main__":
    torch.set_num_threads(1)
    auto_cli([filterbank, lattice])
