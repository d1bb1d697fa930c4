"""Callbacks that watch a training run from inside, or do it harm."""

import json
import os
import signal
import time
import zlib
from contextlib import ExitStack
from pathlib import Path

import torch
from lightning import Callback
from stand_in_gpu import Watch, stand_in_gpu

from hubert_lightning.kernels import checks
from hubert_lightning.system.transfer import _tensors


class SaveWeights(Callback):
    def on_train_end(self, trainer, pl_module):
        path = Path(trainer.default_root_dir, f"rank-{trainer.global_rank}.pt")
        torch.save({"state_dict": pl_module.state_dict()}, path)


class Record(SaveWeights):
    """Each rank notes its packs and its final weights, and rank 0 the first update's gradient."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        row = {
            "step": trainer.global_step,
            "ids": batch.ids,
            "crops": zlib.crc32(batch.pack.audio.numpy().tobytes()),
            "masked": batch.pack.masked.index.tolist(),
        }
        with Path(trainer.default_root_dir, f"packs-{trainer.global_rank}.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")

    def on_train_batch_end(self, trainer, pl_module, *_):
        path = Path(trainer.default_root_dir, "gradient.pt")
        if trainer.global_step == 1 and trainer.is_global_zero and not path.exists():
            # After one step, Adam's first moment is a tenth of the gradient that it was given.
            state = trainer.optimizers[0].state
            torch.save({name: 10 * state[p]["exp_avg"] for name, p in pl_module.named_parameters() if p in state}, path)


def packs(folder):
    """All ranks' packs, in the order of their numbers."""
    ranks = [[json.loads(line) for line in path.read_text().splitlines()] for path in sorted(folder.glob("packs-*"))]
    return [row for rows in zip(*ranks, strict=True) for row in rows]


class Interrupt(Callback):
    """Sends a signal in the given step, to this process or to all, while rank 1 lags a second behind."""

    def __init__(self, step: int, name: str, micro_batch: int = 0, everyone: bool = False):
        self.moment, self.number, self.everyone = (step, micro_batch), getattr(signal, name), everyone

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if (trainer.global_step, batch_idx % trainer.accumulate_grad_batches) != self.moment:
            return
        if not trainer.is_global_zero:
            time.sleep(1)
        else:
            Path(trainer.default_root_dir, "signalled").write_text(str(time.time()))
            os.kill(0 if self.everyone else os.getpid(), self.number)


class Poison(Callback):
    """Puts a NaN into the last rank's audio in the given steps."""

    def __init__(self, steps: list[int]):
        self.steps = steps

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_step in self.steps and trainer.global_rank == trainer.world_size - 1:
            batch.pack.audio[500] = torch.nan


class FixStatistics(Callback):
    """Batch norm uses its running statistics, and leaves them alone."""

    def on_train_start(self, trainer, pl_module):
        for module in pl_module.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.eval()


class Greedy(Callback):
    def on_train_batch_start(self, *_):
        torch.empty(1 << 58)


class KillWhileSaving(Callback):
    def __init__(self, step: int):
        self.step = step

    def on_save_checkpoint(self, trainer, pl_module, checkpoint):
        if trainer.global_step == self.step:
            checkpoint["last"] = self

    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


class Pause(Callback):
    """Waits in each of the given steps until a signal arrives, so that a test can disturb the job just then."""

    def __init__(self, steps: list[int]):
        self.steps = steps

    def on_train_batch_start(self, trainer, *_):
        from hubert_lightning.system.signals import received_signals

        marker = Path(trainer.default_root_dir, f"paused-{trainer.global_step}")
        if trainer.global_step in self.steps and trainer.is_global_zero and not marker.exists():
            marker.touch()
            deadline = time.monotonic() + 60
            while not received_signals and time.monotonic() < deadline:
                time.sleep(0.05)


class NotePasses(Callback):
    """Each rank notes the size of its passes, whether they were replayed, and any fast path that gave way."""

    def __init__(self):
        self.notes = {"replayed": [], "packs": [], "valid": []}

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        replayed = pl_module.network.encoder.runner.replayed
        self.notes["replayed"].append(bool(replayed and replayed.holds(batch.pack.frames)))
        self.notes["packs"].append(len(batch.seeds))

    def on_validation_batch_end(self, trainer, pl_module, outputs, batch, *_):
        self.notes["valid"].append(len(batch.seeds))

    def teardown(self, trainer, *_, **__):
        self.notes["faults"] = [fault for fault in checks.faults.values() if fault]
        Path(trainer.default_root_dir, f"notes-{trainer.global_rank}.json").write_text(json.dumps(self.notes))

    def on_exception(self, trainer, *_):
        self.teardown(trainer)


class OnStandInGpu(NotePasses):
    """Each rank takes the GPU's code path, with so many megabytes."""

    def __init__(self, megabytes: list[float] | None = None):
        super().__init__()
        self.megabytes, self.stack = megabytes, ExitStack()

    def setup(self, trainer, pl_module, stage):
        self.stack.enter_context(stand_in_gpu(self.megabytes and int(1e6 * self.megabytes[trainer.global_rank])))

    def teardown(self, trainer, *_, **__):
        super().teardown(trainer)
        self.stack.close()


class ForbidWaits(Callback):
    """On a real GPU, makes any wait for it an error from the third update to the last but one.

    In the second, DDP rebuilds its buckets.
    """

    def on_train_batch_start(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if 1 < trainer.global_step < trainer.max_steps - 1 else "default")

    def on_exception(self, *_):
        torch.cuda.set_sync_debug_mode("default")


class CountWork(Callback):
    """Notes all that the host does from the start of one update to the start of the next, Lightning included."""

    def __init__(self, step: int):
        self.step, self.watch, self.stack = step, None, ExitStack()

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_step == self.step and not self.watch:
            self.watch, self.utterances = self.stack.enter_context(Watch(pl_module.parameters())), 0
        if trainer.global_step == self.step:
            self.watch.add(_tensors(batch))
            self.utterances += len(batch.ids)
        elif trainer.global_step == self.step + 1 and self.watch:
            self.stack.close()
            counts = {name: getattr(self.watch, name) for name in ("operators", "launches", "waits")}
            path = Path(trainer.default_root_dir, f"work-{trainer.global_rank}.json")
            path.write_text(json.dumps(counts | {"utterances": self.utterances}))


def notes(folder, name="notes", rank=0):
    return json.loads((folder / f"{name}-{rank}.json").read_text())


class Freeze(Callback):
    """Freezes a part for the updates from `first` to `last`."""

    def __init__(self, part: str, first: int, last: int = 1_000_000):
        self.part, self.first, self.last = part, first, last

    def on_train_batch_start(self, trainer, task, *_):
        task.get_submodule(self.part).requires_grad_(not self.first <= trainer.global_step <= self.last)
