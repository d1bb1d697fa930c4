"""`hubert fit` on shards beside the bare step on the same packs.

python benchmarks/fit.py CORPUS LABELS
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from jsonargparse import auto_cli
from timing import HUBERT, run

from hubert_lightning.data.units import UnitData
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.kernels.precision import autocast
from hubert_lightning.kernels.runner import LayerRunner
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.predictor import ObjectiveConfig, Predictor
from hubert_lightning.system.allocator import use_huge_pages
from hubert_lightning.system.devices import choose_devices
from hubert_lightning.training.tracking import read_metrics


def bare_rates(corpus: str, labels: str, seconds: float, steps: int) -> list[float]:
    device, data = (
        choose_devices("auto")[0],
        UnitData(train=corpus, train_labels=labels, batch_seconds=seconds, pack_seconds=seconds),
    )
    model = Predictor(Encoder(EncoderConfig(layer_drop=0)), ObjectiveConfig(), [data.targets[0]["units"]]).to(device)
    data.serve(model.encoder.input_spec)
    model.encoder.runner = LayerRunner(compile=device.type == "cuda", room=data.sizes.usual_room(1))
    optimizer, rates = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []
    for batch in [batch.to(device) for batch in map(data.training_packs(), range(steps))]:
        start = time.perf_counter()
        with autocast(device, "auto"):
            sums = model(batch.pack, batch.targets)
        (sums["loss"] / sums["count"]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        sums["loss"].item()
        rates.append(sum(batch.pack.num_samples) / SAMPLE_RATE / (time.perf_counter() - start))
    return rates


def fit_rates(corpus: str, labels: str, seconds: float, steps: int, log_every: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        data = {"train": corpus, "train_labels": labels, "batch_seconds": seconds, "pack_seconds": seconds}
        trainer = {"max_steps": steps, "log_every_n_steps": log_every, "default_root_dir": folder, "devices": 1}
        options = [
            f"--{section}.{key}={value}"
            for section, values in (("data", data), ("trainer", trainer))
            for key, value in values.items()
        ]
        run(*HUBERT, "fit", "--config=base", "--model.encoder.layer_drop=0", *options)
        return [row["speed/audio_seconds_per_second"] for row in read_metrics(Path(folder))]


def main(corpus: str, labels: str, seconds: float = 40.0, steps: int = 12, log_every: int = 1) -> None:
    """HuBERT base, one pack to an update. The rates are medians after the first third of the steps."""
    use_huge_pages()
    both = fit_rates(corpus, labels, seconds, steps, log_every), bare_rates(corpus, labels, seconds, steps)
    fit, bare = (statistics.median(rates[len(rates) // 3 :]) for rates in both)
    print(f"hubert fit: {fit:.1f} audio-s/s; bare step: {bare:.1f}; {fit / bare:.0%}", flush=True)


if __name__ == "__main__":
    auto_cli(main)
