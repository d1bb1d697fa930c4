"""What four learning rates cost beside one, and how the quick probes rank some models.

python benchmarks/probe.py cost MODEL TRAIN VALID [--task phones] [--preset quick] [--lexicon FILE]
python benchmarks/probe.py rank '[MODEL,...]' TRAIN VALID [--task phones] [--lexicon FILE] [--twin RUN]

TRAIN and VALID are prepared corpora. `--twin` adds a run's encoder untrained. On one core, `rank` takes half a
minute for `small`, and over five for a base model.
"""

import logging
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from jsonargparse import auto_cli
from lightning import Callback

import hubert_lightning
from hubert_lightning.checkpoint.format import ENCODER_PREFIX, read_checkpoint, require_checkpoint
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.pipeline.run import probe
from hubert_lightning.report.evaluations import PROBE_SCORES
from hubert_lightning.settings.classes import class_path

RATES = [1e-2, 3e-3, 1e-3, 3e-4]
UNLOGGED = {"wandb": {"mode": "disabled"}}


class Clock(Callback):
    """The processor time from the end of the first update to the end of the last."""

    times: list[float] = []  # noqa: RUF012

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.process_time())


def cost(
    model: str,
    train: str,
    valid: str,
    task: str = "phones",
    preset: str = "quick",
    lexicon: Path | None = None,
    updates: int = 15,
) -> None:
    """With a preset's head, on the same updates of 20 s."""
    seconds = []
    for rates in (RATES[:1], RATES, RATES[:1]):  # the first warms up whatever is planned for each shape
        Clock.times.clear()
        trainer = {"max_steps": updates + 1, "limit_val_batches": 1, "callbacks": [{"class_path": class_path(Clock)}]}
        settings = {"model": {"learning_rates": rates}, "data": {"batch_seconds": 20, "pack_seconds": 20}}
        _probe(model, task, train, valid, preset, lexicon, settings | {"trainer": trainer | UNLOGGED})
        seconds.append((Clock.times[-1] - Clock.times[0]) / updates)
    _, four, one = seconds
    print(f"{task}, {preset}: {one:.3f} CPU seconds an update with one rate, {four:.3f} with four: {four / one:.2f}x")


def rank(
    models: list[str],
    train: str,
    valid: str,
    task: str = "phones",
    lexicon: Path | None = None,
    twin: Path | None = None,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for model in [*models, _untrained(twin, Path(folder, "untrained.ckpt"))] if twin else models:
            started = time.process_time()
            rows = _probe(model, task, train, valid, "quick", lexicon, {"trainer": UNLOGGED})
            best, seconds = next(row for row in rows if row["best"]), time.process_time() - started
            figures = ", ".join(f"{name} {best[name]:.2%}" for name in PROBE_SCORES if name in best)
            print(f"{model}: {figures}, at {best['learning_rate']:g}, in {seconds:.0f} CPU seconds", flush=True)


def _untrained(model: Path, path: Path) -> str:
    torch.manual_seed(0)
    weights = Encoder(hubert_lightning.load(model).config).state_dict(prefix=ENCODER_PREFIX)
    torch.save(read_checkpoint(require_checkpoint(model)) | {"state_dict": weights}, path)
    return str(path)


def _probe(
    model: str, task: Any, train: str, valid: str, preset: str, lexicon: Path | None, settings: dict[str, Any]
) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as out:
        return probe(model, task, [train], valid, Path(out), preset, lexicon, overrides=settings)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    auto_cli([cost, rank])
