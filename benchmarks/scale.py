"""Memory as the corpus grows.

python benchmarks/scale.py stages FOLDER_OF_16K_FLAC     # each stage's peak at 4 h and at 40 h
python benchmarks/scale.py index                         # resuming one rank of 256 on 60,000 h
"""

import itertools
import json
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import safetensors.numpy
import soundfile
from jsonargparse import auto_cli
from timing import HUBERT, run

RANKS, STEP, SHARDS, PER_SHARD = 256, 390_000, 20_000, 720  # 15 s on average, so 60,000 h


def stages(source: Path) -> None:
    files = sorted(source.resolve().rglob("*.flac"))
    mean_seconds = np.mean([soundfile.info(file).duration for file in files])
    peaks: dict[str, list[int]] = {}
    for hours in (4, 40):
        with tempfile.TemporaryDirectory() as name:
            manifest, corpus, codebook, labels = (
                Path(name, part) for part in ("audio.tsv", "corpus", "codebook", "labels")
            )
            rows = zip(range(round(hours * 3600 / mean_seconds)), itertools.cycle(files), strict=False)
            manifest.write_text("id\tpath\n" + "".join(f"{number}\t{file}\n" for number, file in rows))
            training = [
                f"--data.train={corpus}",
                f"--data.train_labels={labels}",
                f"--trainer.default_root_dir={name}/fit",
            ]
            for command in (
                ["prepare", manifest, corpus],
                ["cluster", corpus, codebook, "--sample=0.5"],
                ["label", corpus, codebook, labels],
                ["fit", "--config=small", *training, "--trainer.max_steps=60"],
            ):
                peaks.setdefault(command[0], []).append(run(*HUBERT, *command)[2])
    for stage, (small, large) in peaks.items():
        print(f"{stage}: {small / 2**20:.0f} MiB at 4 h, {large / 2**20:.0f} MiB at 40 h, {large / small - 1:+.1%}")


def index() -> None:
    """Only the index is full size. The one shard that the first pack needs is written for real, once it is known."""
    from hubert_lightning.corpus.labels import UnitSequence
    from hubert_lightning.corpus.writer import Sample, ShardWriter
    from hubert_lightning.frames import FRAME_RATE, count_frames
    from hubert_lightning.media.audio import encode_flac

    with tempfile.TemporaryDirectory() as name:
        lengths = np.random.default_rng(0).integers(2 * 16_000, 28 * 16_000, SHARDS * PER_SHARD)
        shards = [{"utterances": PER_SHARD, "bytes": 0} for _ in range(SHARDS)]
        columns = {"corpus": {"num_samples": lengths, "language": 0 * lengths}, "labels": {}}

        def save(kind: str, offsets: np.ndarray, written: dict[int, dict]) -> None:
            header = {
                "format": kind,
                "version": 1,
                "fingerprint": kind,
                "frame_rate": FRAME_RATE,
                "counts": [1, 1],
                "settings": {"corpus": "corpus", "codebook": ""},
            }
            header["shards"] = [written.get(number, shard) for number, shard in enumerate(shards)]
            Path(name, kind, f"{kind}.json").write_text(json.dumps(header))
            safetensors.numpy.save_file(columns[kind] | {"offset": offsets}, Path(name, kind, "index.safetensors"))

        writers = {kind: ShardWriter(Path(name, kind), kind, {}) for kind in columns}
        for kind in columns:
            save(kind, 0 * lengths, {})
        shares = json.loads(run(HUBERT[0], __file__, "shares", name)[0])
        samples = {
            "corpus": lambda n: Sample({"flac": encode_flac(np.zeros(lengths[n], "f4")), "json": b'{"id": ""}'}),
            "labels": lambda n: UnitSequence("", np.zeros(count_frames(lengths[n]))).to_sample(),
        }
        for kind, writer in writers.items():
            offsets, written = 0 * lengths, {}
            for shard in {number // PER_SHARD for number in shares[17]}:
                writer.write(shard, map(samples[kind], range(shard * PER_SHARD, (shard + 1) * PER_SHARD)))
                receipt = json.loads(Path(name, kind, ".receipts", f"{shard:06d}.json").read_text())
                offsets[shard * PER_SHARD :][:PER_SHARD] = receipt["columns"]["offset"]
                written[shard] = receipt["entry"]
            save(kind, offsets, written)
        output, seconds, _ = run(HUBERT[0], __file__, "first_batch", name)
        everyone = [number for share in shares for number in share]
        print(f"{lengths.sum() / 16_000 / 3600:.0f} h; {output.strip()}; {seconds:.1f} s for the whole process")
        print(
            f"that update: one pack for each of {len(shares)} ranks, "
            f"{len(everyone)} utterances, {len(set(everyone))} different"
        )


def _data(folder: str, rank: int) -> object:
    import torch

    from hubert_lightning.data.units import UnitData

    data = UnitData(
        train=f"{folder}/corpus",
        train_labels=f"{folder}/labels",
        batch_seconds=RANKS * 56.25,
        pack_seconds=56.25,
        workers=0,
    )
    strategy = SimpleNamespace(root_device=torch.device("cpu"))
    data.trainer = SimpleNamespace(global_step=STEP, global_rank=rank, world_size=RANKS, strategy=strategy)
    return data


def shares(folder: str) -> None:
    """Used by `index`: the utterances of every rank's first pack."""
    data = _data(folder, 0)
    data.read = lambda split, corpus, numbers, rng: numbers.tolist()
    read = data.training_reader()
    print(json.dumps([read(STEP * RANKS + rank) for rank in range(RANKS)]))


def first_batch(folder: str) -> None:
    """Used by `index`."""
    data, start = _data(folder, 17), time.perf_counter()
    batch = next(iter(data.train_dataloader()))
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(
        f"a first batch of {len(batch.pack.frames.index)} frames "
        f"after {time.perf_counter() - start:.1f} s in {int(peak.split()[1]) / 2**20:.2f} GiB"
    )


if __name__ == "__main__":
    auto_cli([stages, index, shares, first_batch])
