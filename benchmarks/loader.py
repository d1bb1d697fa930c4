"""One loader worker beside bare FLAC decoding, and what its batches cost the process that receives them.

    python benchmarks/loader.py CORPUS LABELS [--packs 4] [--size base]

Bare decoding is `soundfile.read` on bytes that are in memory already. The worker is a real process: it reads the
shards and the labels, crops, masks, builds the model's tables and delivers. Its rate counts the audio delivered.
The receiver's time is its processor time over all threads, up to where a GPU would fetch the buffer. The two take
turns, and the figures are medians.
"""

import io
import statistics
import time

import numpy as np
import soundfile
import torch
from jsonargparse import auto_cli

from hubert_lightning.allocator import keep_freed_memory, use_huge_pages
from hubert_lightning.data.loaders import PackLoader
from hubert_lightning.data.units import UnitData
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.settings import find_settings, read_settings

WARM_UP = 5


def decoding_rate(data: UnitData, packs: range) -> float:
    numbers = np.concatenate([data.schedule.pack(number)[1] for number in packs])
    files = [sample["flac"] for sample in data.corpora["train"][0].samples(numbers)]
    start = time.perf_counter()
    samples = sum(len(soundfile.read(io.BytesIO(file), dtype="float32")[0]) for file in files)
    return samples / SAMPLE_RATE / (time.perf_counter() - start)


def loading(data: UnitData, passes: list[range]) -> tuple[float, float]:
    """Audio-seconds per second, and the receiver's seconds for a batch."""
    batches = iter(PackLoader(data.training_packs(), passes, 1, torch.device("meta")))
    for _ in range(WARM_UP):
        next(batches)
    start, spent = time.perf_counter(), time.process_time()
    samples = sum(sum(next(batches).pack.num_samples) for _ in passes[WARM_UP:])
    rate = samples / SAMPLE_RATE / (time.perf_counter() - start)
    return rate, (time.process_time() - spent) / len(passes[WARM_UP:])


def main(corpus: str, labels: str, packs: int = 4, size: str = "base", batches: int = 40, rounds: int = 5) -> None:
    use_huge_pages()
    keep_freed_memory()
    torch.set_num_threads(1)
    settings = read_settings(find_settings(size, ["models"]))
    data = UnitData(train=corpus, train_labels=labels, **settings["data"])
    with torch.device("meta"):
        data.serve(Encoder(EncoderConfig(**settings["model"]["encoder"])).intake)
    passes = [range(first, first + packs) for first in range(0, packs * batches, packs)]
    turns = [
        (decoding_rate(data, range(WARM_UP * packs, packs * batches)), *loading(data, passes)) for _ in range(rounds)
    ]
    bare, loader, receiving = map(statistics.median, zip(*turns, strict=True))
    print(
        f"a worker: {loader:,.0f} audio-s/s; bare decoding: {bare:,.0f}; {loader / bare:.0%}. "
        f"Receiving {packs * data.pack_seconds:g} s takes {1000 * receiving:.1f} ms"
    )


if __name__ == "__main__":
    auto_cli(main)
