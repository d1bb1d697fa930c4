"""The training step, ours beside each peer's, in bf16 on the same batches.

    python benchmarks/step.py CORPUS [--size base|large] [--peers "[NAME[+compiled][+allocator], ...]"]

A batch holds neighbours in length order, cropped to the shortest as fairseq does, so no peer computes any padding.
The batches sit at even quantiles of the corpus's audio by utterance length. `+allocator` lends a peer the malloc
settings that `hubert fit` uses on a CPU. Layer drop is off for all, as it would only add noise.
To compare with an earlier release, give `--peers "[ours+allocator]" --peer_checkout FOLDER`.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from contenders import UNITS
from jsonargparse import auto_cli

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.data.masks import span_mask
from hubert_lightning.frames import FRAME_RATE, SAMPLE_RATE, count_frames

CHECKOUT = Path(__file__).resolve().parents[1]
MAX_SAMPLES = 250_000
PEERS = ("transformers-eager-attention", "transformers-sdpa", "torchaudio")


def make_batches(corpus: Corpus, count: int, seconds: float) -> list[tuple[torch.Tensor, ...]]:
    rng, order, batches = np.random.default_rng(0), np.argsort(corpus.num_samples), []
    audio_so_far = corpus.num_samples[order].cumsum()
    for quantile in (np.arange(count) + 0.5) / count:
        first = np.searchsorted(audio_so_far, quantile * audio_so_far[-1])
        samples = min(MAX_SAMPLES, int(corpus.num_samples[order[first]]))
        rows = order[first:][: round(seconds * SAMPLE_RATE / samples)]
        audio = np.stack([utterance.audio[:samples] for utterance in corpus.read(rows)])
        frames = count_frames(samples, FRAME_RATE)
        mask = np.stack([span_mask(frames, 0.8, 10, rng) for _ in rows])
        arrays = [audio, mask, rng.integers(UNITS, size=mask.shape)]
        batches.append(tuple(map(torch.from_numpy, arrays)))
    return batches


@contextmanager
def worker(
    python: str, name: str, size: str, device: str, batches: Path, checkout: Path = CHECKOUT
) -> Iterator[Callable[[int, int], list[float]]]:
    command = [python, str(checkout / "benchmarks/contenders.py"), name, size, device, str(batches)]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(checkout / "src"), os.environ.get("PYTHONPATH", "")])
    }
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:

        def step(batch: int, repeats: int) -> list[float]:
            print(json.dumps([batch, repeats]), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise RuntimeError(f"{name} failed")
            return json.loads(answer)

        yield step


def compare(
    corpus: str,
    peers: tuple[str, ...] = PEERS,
    ours: str = "ours+allocator",
    size: str = "base",
    device: str = "cpu",
    batches: int = 3,
    seconds: float = 40.0,
    rounds: int = 3,
    minimal_hubert_python: str = sys.executable,
    peer_checkout: Path = CHECKOUT,
) -> None:
    """Print audio-seconds per second and peak memory. Ours and one peer take turns, after one round to warm up."""
    data, repeats = make_batches(Corpus(corpus), batches, seconds), 1 if device == "cpu" else 10
    audio_seconds = sum(audio.numel() for audio, *_ in data) / SAMPLE_RATE
    print("batches:", ", ".join(f"{len(audio)} x {audio.shape[1] / SAMPLE_RATE:.1f} s" for audio, *_ in data))
    with tempfile.NamedTemporaryFile() as file:
        torch.save(data, file.name)
        with worker(sys.executable, ours, size, device, Path(file.name)) as our_step:
            for peer in peers:
                python = minimal_hubert_python if peer.startswith("minimal") else sys.executable
                try:
                    with worker(python, peer, size, device, Path(file.name), peer_checkout) as peer_step:
                        turns = [
                            [[step(batch, repeats) for step in (our_step, peer_step)] for batch in range(batches)]
                            for _ in range(rounds + 1)
                        ]
                except (RuntimeError, BrokenPipeError) as error:
                    print(f"{peer}: {error}", flush=True)
                    continue
                results = np.array(turns)  # (round, batch, contender, seconds and bytes)
                rates = [audio_seconds / sum(map(statistics.median, results[1:, :, side, 0].T)) for side in (0, 1)]
                peaks = results[-1, -1, :, 1] / 2**30
                print(
                    f"{peer}: {rates[1]:.1f} audio-s/s in {peaks[1]:.1f} GiB; "
                    f"ours {rates[0]:.1f} in {peaks[0]:.1f} GiB; {rates[0] / rates[1]:.2f}x",
                    flush=True,
                )


if __name__ == "__main__":
    auto_cli(compare)
