"""A whole base-size round through `hubert run`, beside the same work done as fairseq's scripts do it.

    python benchmarks/round.py compare TRAIN_FOLDER VALID_FOLDER [--steps N]

Both start from FLAC files and a trained model. They fit 500 clusters to a tenth of its layer 6, label all the audio,
go on training it in bf16 on 40 s batches, validate once and save. The peer uses transformers, which is faster than
fairseq itself, and scikit-learn. It runs in one process, where the scripts take several.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from jsonargparse import auto_cli
from timing import HUBERT, run

MODEL, LAYER, CLUSTERS, SAMPLE_SHARE, BATCH_SECONDS = "facebook/wav2vec2-base-960h", 6, 500, 0.1, 40
MAX_SAMPLES = 250_000
WEIGHTS = (".ckpt", ".pt", ".centroids", "codebook.safetensors")


def dump_features(files: list[Path], path: Path) -> list[int]:
    import torch
    from transformers import AutoFeatureExtractor, AutoModel

    extractor = AutoFeatureExtractor.from_pretrained(MODEL)
    encoder, lengths = AutoModel.from_pretrained(MODEL, num_hidden_layers=LAYER), []
    with path.open("wb") as dump, torch.no_grad():
        for file in files:
            audio = extractor(soundfile.read(file, dtype="float32")[0], sampling_rate=16_000, return_tensors="pt")
            frames = encoder(audio.input_values).last_hidden_state[0]
            dump.write(frames.numpy())
            lengths.append(len(frames))
    return lengths


def batches(files: list[Path], labels: Path, rng: np.random.Generator) -> list[list[tuple[Path, np.ndarray]]]:
    """Neighbours in length, shuffled."""
    rows = [(file, np.array(line.split(), int)) for file, line in zip(files, labels.open(), strict=True)]
    rows, groups = sorted(rows, key=lambda row: len(row[1])), []
    while rows:
        count = round(BATCH_SECONDS * 50 / min(len(rows[0][1]), MAX_SAMPLES // 320))
        groups, rows = [*groups, rows[:count]], rows[count:]
    return [groups[number] for number in rng.permutation(len(groups))]


def peer(train: Path, valid: Path, out: Path, steps: int) -> None:
    import torch
    from contenders import with_cosine_head
    from sklearn.cluster import MiniBatchKMeans
    from transformers import AutoModel
    from units import FAIRSEQ

    from hubert_lightning.data.masks import span_mask

    rng, files = (
        np.random.default_rng(0),
        {"train": sorted(train.rglob("*.flac")), "valid": sorted(valid.rglob("*.flac"))},
    )
    lengths = {split: dump_features(files[split], out / f"{split}.features") for split in files}
    dumps = {split: np.memmap(out / f"{split}.features", "f4", "r").reshape(-1, 768) for split in files}
    sample = dumps["train"][rng.random(len(dumps["train"])) < SAMPLE_SHARE]
    centroids = MiniBatchKMeans(CLUSTERS, random_state=0, **FAIRSEQ).fit(sample).cluster_centers_
    centroids.tofile(out / "kmeans.centroids")
    for split, frames in dumps.items():
        units = np.split(((centroids**2).sum(1) - 2 * frames @ centroids.T).argmin(1), np.cumsum(lengths[split])[:-1])
        (out / f"{split}.km").write_text("".join(" ".join(map(str, each)) + "\n" for each in units))

    encoder = AutoModel.from_pretrained(MODEL, layerdrop=0.05, activation_dropout=0, attn_implementation="eager")
    encoder.feature_extractor._requires_grad = False
    torch.nn.init.uniform_(encoder.masked_spec_embed)
    model, head = with_cosine_head(encoder, 768, 256, "cpu")
    optimizer = torch.optim.AdamW(model.train().parameters(), 5e-5, fused=True)

    def loss(rows: list[tuple[Path, np.ndarray]]) -> torch.Tensor:
        frames = min(len(rows[0][1]), MAX_SAMPLES // 320)
        audio = torch.tensor(
            np.stack([soundfile.read(file, 320 * frames + 80, dtype="float32")[0] for file, _ in rows])
        )
        units = torch.tensor(np.stack([units[:frames] for _, units in rows]))
        mask = torch.tensor(np.stack([span_mask(frames, 0.8, 10, rng) for _ in rows]))
        with torch.autocast("cpu", torch.bfloat16):
            standardized = torch.nn.functional.layer_norm(audio, audio.shape[1:])
            return head(encoder(standardized, mask_time_indices=mask).last_hidden_state[mask], units[mask])

    for rows in (batches(files["train"], out / "train.km", rng) * steps)[:steps]:
        loss(rows).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        print(np.mean([loss(rows) for rows in batches(files["valid"], out / "valid.km", rng)]))
    torch.save([model.state_dict(), optimizer.state_dict()], out / "checkpoint.pt")


def written(folder: Path) -> int:
    """Bytes, without model weights, centroids and our shards of the audio."""
    files = [path for path in folder.rglob("*") if path.is_file() and not path.name.endswith(WEIGHTS)]
    return sum(path.stat().st_size for path in files if not path.match("corpus/*/*") and "centroids" not in path.name)


def compare(train: Path, valid: Path, steps: int = 20) -> None:
    hours = sum(soundfile.info(file).duration for file in train.rglob("*.flac")) / 3600
    settings = {
        "rounds.round1.targets.layer": LAYER,
        "rounds.round1.targets.sample": SAMPLE_SHARE * hours,
        "data.batch_seconds": BATCH_SECONDS,
        "data.pack_seconds": BATCH_SECONDS,
        "trainer.max_steps": steps,
        "scored.final": "null",
    }
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        sources = ["--train", train, "--valid", valid, "--teacher", MODEL, "--out", ours]
        _, our_seconds, _ = run(*HUBERT, "run", "continue", *sources, *(f"--{k}={v}" for k, v in settings.items()))
        _, their_seconds, _ = run(sys.executable, __file__, "peer", train, valid, theirs, steps)
        our_bytes, their_bytes = written(Path(ours)), written(Path(theirs))
        shards = sum(path.stat().st_size for path in Path(ours, "corpus").rglob("*"))
    print(f"ours {our_seconds:.0f} s, the peers' way {their_seconds:.0f} s: {their_seconds / our_seconds:.2f}x")
    print(f"ours {our_bytes / 1e6:.2f} MB, the peers' way {their_bytes / 1e6:.0f} MB: {our_bytes / their_bytes:.2%}")
    print(f"our shards of the audio, written once for all rounds: {shards / 1e6:.0f} MB")


if __name__ == "__main__":
    auto_cli([compare, peer])
