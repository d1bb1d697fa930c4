"""What DDP, a checkpoint, validation and compiling cost HuBERT base, and what recomputing saves x-large.

python benchmarks/overheads.py fit CORPUS LABELS
python benchmarks/overheads.py recompute
"""

import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from jsonargparse import auto_cli
from timing import HUBERT, run

from hubert_lightning.data.masks import span_mask
from hubert_lightning.frames import FRAME_RATE, count_samples
from hubert_lightning.kernels import checks
from hubert_lightning.kernels.runner import LayerRunner
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.pack import Pack
from hubert_lightning.settings.reading import find_settings, read_settings
from hubert_lightning.training.logged import read_metrics

PACK_SECONDS, STEPS = 20, 7


def fit(corpus: str, labels: str) -> None:
    """On a CPU. Two ranks stand beside two separate processes, all with one thread."""

    def train(*options: str, devices: int = 1) -> tuple[float, float]:
        """The whole process's seconds, and an update's."""
        with tempfile.TemporaryDirectory() as folder:
            _, seconds, _ = run(
                *(*HUBERT, "fit", "--config=base", "--model.encoder.layer_drop=0", "--trainer.accelerator=cpu"),
                *(f"--data.train={corpus}", f"--data.train_labels={labels}", f"--data.pack_seconds={PACK_SECONDS}"),
                *(f"--data.batch_seconds={devices * PACK_SECONDS}", f"--trainer.devices={devices}"),
                *(f"--trainer.max_steps={STEPS}", "--trainer.log_every_n_steps=1", *options),
                f"--trainer.default_root_dir={folder}",
            )
            rates = [row.get("speed/audio_seconds_per_second") for row in read_metrics(Path(folder))]
        return seconds, devices * PACK_SECONDS / statistics.median(filter(None, rates[2:]))

    train()  # the first process also pays for cold files and memory
    plain, update = train()
    print(f"an update of {PACK_SECONDS} s: {update:.2f} s")
    print(f"a checkpoint: {(train('--trainer.checkpoints.every_steps=1')[0] - plain) / (STEPS - 1):.2f} s")
    valid = f"--data.valid={corpus}", f"--data.valid_labels={labels}", "--trainer.limit_val_batches=20"
    print(f"validating a pack: {(train(*valid)[0] - plain) / 20:.2f} s")
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        for cache in ("an empty", "a filled"):
            seconds, compiled = train("--model.compile=true")
            seconds -= plain + STEPS * (compiled - update)
            print(f"compiling with {cache} cache: {seconds:.0f} s, and then {compiled:.2f} s an update")
    del os.environ["TORCHINDUCTOR_CACHE_DIR"]
    os.environ["OMP_NUM_THREADS"] = "1"
    with ThreadPoolExecutor() as pool:
        separate = statistics.mean(update for _, update in pool.map(lambda _: train(), range(2)))
    print(f"an update on two ranks: {train(devices=2)[1]:.2f} s; in separate processes: {separate:.2f} s")


def recompute(size: str = "xlarge", utterances: int = 6, seconds: int = 15) -> None:
    """Counted in bf16 on the meta device, along the GPU's path. No allocator's overhead is included."""
    config = EncoderConfig(**read_settings(find_settings(size, ["models"]))["model"]["encoder"])
    with torch.device("meta"):
        encoder = Encoder(config).bfloat16()
    frames, rng = seconds * FRAME_RATE, np.random.default_rng(0)
    mask = np.concatenate([span_mask(frames, 0.8, 10, rng) for _ in range(utterances)])
    pack = Pack.of([torch.zeros(count_samples(frames))] * utterances, mask, tables=encoder.input_spec.tables).to("meta")
    print(f"weights, gradients and AdamW: {16 * sum(map(torch.numel, encoder.parameters())) / 2**30:.1f} GiB")
    kept: set[torch.UntypedStorage] = set()
    for encoder.runner in (LayerRunner(), LayerRunner(recompute=True)):
        kept.clear()
        with (
            torch.autograd.graph.saved_tensors_hooks(lambda x: kept.add(x.untyped_storage()), lambda x: x),
            mock.patch.object(checks, "passes", lambda name, *_: "fused" not in name),  # nothing can run on this device
        ):
            encoder(pack, pack.masked)
        print(f"kept for the gradient, recompute={encoder.runner.recompute}: {sum(map(len, kept)) / 2**30:.1f} GiB")


if __name__ == "__main__":
    auto_cli([fit, recompute])
