"""The progress bar, and how fast training goes."""

import time
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from hubert_lightning.system.progress import Progress
from hubert_lightning.training.internals import steps_between_calls

# Dense bf16 rates, by a card's whole name. Lightning's table matches parts of names, so that it takes an L40S for an
# L4, and some of its rates are the sparse ones. A MIG slice has a longer name, and so is measured.
DATA_SHEET_TFLOPS = {
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA A40": 150,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H200": 989,
    "NVIDIA H200 NVL": 835,
    "NVIDIA L4": 121,
    "NVIDIA L40": 181,
    "NVIDIA L40S": 362,
}


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The data sheet's rate for bf16 on a known GPU, and otherwise the best of a few matrix products."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    if dtype == torch.bfloat16 and name in DATA_SHEET_TFLOPS:
        return 1e12 * DATA_SHEET_TFLOPS[name]
    size = 8192 if device.type == "cuda" else 1024
    matrix, durations = torch.ones(size, size, dtype=dtype, device=device), []
    for _ in range(4):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        durations.append(time.perf_counter() - start)
    return 2 * size**3 / min(durations)


class Monitor(Callback):
    """Hands the training metrics to loggers and callbacks, with the speed.

    That is rank 0's, whose packs are like any other rank's, and it leaves validation out.
    """

    def __init__(self, show_progress: bool) -> None:
        self.show_progress = show_progress
        self._bar = ExitStack()
        self._progress: Progress | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.begin_training()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        dtype = torch.bfloat16 if trainer.precision == "bf16-mixed" else torch.float32
        self._peak = peak_flops(pl_module.device, dtype)
        self._intervals = _report_intervals(trainer)
        self._step, self._clock = trainer.global_step, time.perf_counter()
        self._waiting = self._working = self._audio = self._flops = 0.0
        if self.show_progress and trainer.is_global_zero:
            self._progress = self._bar.enter_context(Progress("train", trainer.max_steps, "steps", trainer.global_step))

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._waiting += self._lap()

    def on_validation_end(self, *_: Any) -> None:
        self._clock = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._working += self._lap()
        seconds, flops = pl_module.work(batch)
        self._audio, self._flops = self._audio + seconds, self._flops + flops
        if trainer.global_step == self._step:
            return
        self._step = trainer.global_step
        if self._step == trainer.max_steps or any(self._step % steps == 0 for steps in self._intervals):
            self.report(trainer, pl_module)
        if self._progress:
            self._progress.advance()
        if self._step == trainer.max_steps:
            trainer.should_stop = True  # makes Lightning validate the final weights

    def report(self, trainer: Trainer, task: Any) -> None:
        metrics = task.take_training_metrics()
        self._working += self._lap()  # reading them has waited for the work that a GPU still had queued
        seconds = self._waiting + self._working
        metrics |= {
            "speed/audio_seconds_per_second": self._audio * trainer.world_size / seconds,
            "speed/data_wait_share": self._waiting / seconds,
            "speed/model_flop_utilisation": self._flops / seconds / self._peak,
        }
        self._waiting = self._working = self._audio = self._flops = 0.0
        for logger in trainer.loggers:
            logger.log_metrics(metrics, trainer.global_step)
        trainer.callback_metrics.update({name: torch.tensor(float(value)) for name, value in metrics.items()})
        if "train/loss" in metrics:
            trainer.progress_bar_metrics["loss"] = metrics["train/loss"]
        if self._progress:
            speed = metrics["speed/audio_seconds_per_second"]
            loss = f"loss {metrics['train/loss']:.3f}" if "train/loss" in metrics else "pre-training"
            self._progress.note = f"{loss}, {speed:,.0f} audio-s/s"

    def on_train_end(self, *_: Any) -> None:
        self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self._bar.close()

    def _lap(self) -> float:
        before, self._clock = self._clock, time.perf_counter()
        return self._clock - before


def _report_intervals(trainer: Any) -> list[int]:
    """In updates. A callback that monitors a training metric must find a fresh one whenever it acts."""
    intervals = [trainer.log_every_n_steps]
    for callback in trainer.callbacks:
        if str(getattr(callback, "monitor", "")).startswith(("train/", "speed/")):
            validation_steps = trainer.val_check_interval // trainer.accumulate_grad_batches
            intervals.append(steps_between_calls(callback) or validation_steps)
    return [steps for steps in intervals if steps]
