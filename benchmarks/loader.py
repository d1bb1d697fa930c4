"""One loader worker beside bare FLAC decoding, and what its batches cost the process that receives them.

    python benchmarks/loader.py CORPUS LABELS [--packs 4] [--size base] [--joined_minutes 60]

Bare decoding is `soundfile.read` on bytes that are in memory already. The worker is a real process: it reads the
shards and the labels, crops, masks, builds the model's tables and delivers. Its rate counts the audio delivered.
The receiver's time is its processor time over all threads, up to where a GPU would fetch the buffer. The two take
turns, and the figures are medians. `--joined_minutes` also loads the same speech as recordings of that length.
"""

import io
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
import torch
from jsonargparse import auto_cli

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.writer import Sample, ShardWriter
from hubert_lightning.data.loaders import PackLoader
from hubert_lightning.data.units import UnitData
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.media.audio import encode_flac
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.settings.reading import find_settings, read_settings
from hubert_lightning.system.allocator import keep_freed_memory, use_huge_pages
from hubert_lightning.units.cluster import cluster
from hubert_lightning.units.label import label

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


def join_recordings(corpus: Corpus, minutes: float, folder: Path) -> tuple[str, str]:
    """A corpus of long recordings with their transcripts, and its labels."""
    writer = ShardWriter(folder / "corpus", "corpus", corpus.header["settings"])
    recording = corpus.num_samples.cumsum() // (60 * minutes * SAMPLE_RATE)
    for shard in range(int(recording[-1]) + 1):
        parts = list(corpus.read(np.flatnonzero(recording == shard)))
        audio, text = np.concatenate([x.audio for x in parts]), " ".join(x.metadata.get("text", "") for x in parts)
        fields = {"flac": encode_flac(audio), "json": json.dumps({"id": str(shard), "text": text}).encode()}
        writer.write(shard, [Sample(fields, {"num_samples": len(audio), "language": 0})])
    writer.seal(shard + 1, {name: corpus.header[name] for name in ("seconds", "transcribed", "languages")})
    cluster(corpus.location, folder / "codebook", sample=0.1)
    return str(folder / "corpus"), label(str(folder / "corpus"), folder / "codebook", folder / "labels").location


def main(
    corpus: str,
    labels: str,
    packs: int = 4,
    size: str = "base",
    batches: int = 40,
    rounds: int = 5,
    joined_minutes: float = 0,
) -> None:
    use_huge_pages()
    keep_freed_memory()
    torch.set_num_threads(1)
    settings = read_settings(find_settings(size, ["models"]))
    data = UnitData(train=corpus, train_labels=labels, **settings["data"])
    with torch.device("meta"):
        data.serve(Encoder(EncoderConfig(**settings["model"]["encoder"])).input_spec)
    passes = [range(first, first + packs) for first in range(0, packs * batches, packs)]
    turns = [
        (decoding_rate(data, range(WARM_UP * packs, packs * batches)), *loading(data, passes)) for _ in range(rounds)
    ]
    bare, loader, receiving = map(statistics.median, zip(*turns, strict=True))
    print(
        f"a worker: {loader:,.0f} audio-s/s; bare decoding: {bare:,.0f}; {loader / bare:.0%}. "
        f"Receiving {packs * data.pack_seconds:g} s takes {1000 * receiving:.1f} ms"
    )
    if joined_minutes:
        with tempfile.TemporaryDirectory() as folder:
            joined, its_labels = join_recordings(Corpus(corpus), joined_minutes, Path(folder))
            long = UnitData(train=joined, train_labels=its_labels, **settings["data"])
            long.serve(data.input_spec)
            turns = [[loading(each, passes)[0] for each in (long, data)] for _ in range(rounds)]
        on_long, on_short = map(statistics.median, zip(*turns, strict=True))
        print(
            f"on recordings of {joined_minutes:g} minutes: {on_long:,.0f} audio-s/s; {on_long / on_short:.0%} of that"
        )


if __name__ == "__main__":
    auto_cli(main)
