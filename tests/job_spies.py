"""Callbacks that disturb a job."""

import os
import signal
import time
from pathlib import Path

from lightning import Callback

from hubert_lightning.errors import UserError


def descendants(pid):
    """Names by process id. wandb-core has a session of its own, so a signal to the process group would miss it."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            head, _, tail = path.read_text().rpartition(") ")
        except OSError:
            continue
        if int(tail.split()[1]) == pid and tail[0] != "Z":
            child, _, name = head.partition(" (")
            found |= {int(child): name} | descendants(int(child))
    return found


def wandb_core():
    (pid,) = (pid for pid, name in descendants(os.getpid()).items() if name == "wandb-core")
    return pid


class SignalTheJob(Callback):
    """Rank 0 signals every process in the given step, as Slurm does, while rank 1 lags a second behind."""

    def __init__(self, step: int, name: str, micro_batch: int = 0):
        self.moment, self.number = (step, micro_batch), getattr(signal, name)

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if (trainer.global_step, batch_idx % trainer.accumulate_grad_batches) != self.moment:
            return
        time.sleep(1)  # in which wandb writes what it has
        if trainer.is_global_zero:
            Path(trainer.default_root_dir, "signalled").write_text(str(time.time()))
            for pid in {wandb_core(), *descendants(os.getpid()), os.getpid()}:
                os.kill(pid, self.number)
        else:
            time.sleep(1)


class SignalWandb(Callback):
    def __init__(self, step: int, name: str, after_seconds: float = 0):
        self.step, self.number, self.after_seconds = step, getattr(signal, name), after_seconds

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_step == self.step and batch_idx % trainer.accumulate_grad_batches == 0:
            time.sleep(self.after_seconds)
            os.kill(wandb_core(), self.number)


class KillRankZero(Callback):
    """Once, while the other rank is too busy to notice."""

    def on_train_batch_start(self, trainer, *_):
        marker = Path(trainer.default_root_dir, "other-rank")
        if trainer.is_global_zero:
            while not marker.exists():
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)
        marker.with_suffix(".new").write_text(str(os.getpid()))
        marker.with_suffix(".new").rename(marker)
        time.sleep(60)


class Fail(Callback):
    def on_train_batch_start(self, *_):
        raise UserError("This arm has diverged.")


class Meet(Callback):
    """Waits until so many stages are training at once."""

    def __init__(self, folder: str, count: int):
        self.folder, self.count = Path(folder), count

    def on_train_start(self, *_):
        self.folder.mkdir(exist_ok=True)
        (self.folder / os.environ["SLURM_JOB_ID"]).touch()
        deadline = time.monotonic() + 200
        while len(list(self.folder.iterdir())) < self.count:
            assert time.monotonic() < deadline, "the other arms have not started"
            time.sleep(0.1)
