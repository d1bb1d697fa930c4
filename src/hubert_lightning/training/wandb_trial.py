"""A trial of a wandb sweep: its folder, and its one wandb run, to which all the stages of `hubert run` log."""

import os
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from hubert_lightning.errors import UserError
from hubert_lightning.training.wandb_run import START_SECONDS, WandbRun, in_thread, trial_id

PREEMPTING_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


def trial_folder(folder: Path) -> Path:
    """The sweep file gives all trials one folder: `wandb agent` fills in its command before it has the trial's id."""
    if not (name := trial_id()) or any(part.endswith(name) for part in folder.parts):
        return folder
    if not re.fullmatch(r"[\w-]+", name):
        raise UserError(f"WANDB_RUN_ID is {name}, which cannot name a trial's folder. Use letters, digits, - and _.")
    return folder / name


class Trial:
    """wandb gives every run that a trial starts the same id, and counts the trial as over when one of them ends."""

    run: ClassVar[WandbRun | None] = None
    """In the process that holds it open."""
    prefix: ClassVar[str | None] = None
    """For the keys of the stage that is running, if one is."""

    @classmethod
    @contextmanager
    def holding(cls, run: WandbRun) -> Iterator[None]:
        """The server hands a trial out again only if it has been told of the pre-emption."""
        owner, status = os.getpid(), "failed"

        def finish(status: str) -> None:
            for number in PREEMPTING_SIGNALS:  # requeueing sends another
                signal.signal(number, signal.SIG_IGN)
            if os.getpid() == owner:  # and not a worker that has been forked from it
                run.finish(status)
            for number, handler in before.items():
                signal.signal(number, handler)

        def stop(number: int, _frame: object) -> None:
            finish("preempted")
            signal.raise_signal(number)

        before = {number: signal.signal(number, stop) for number in PREEMPTING_SIGNALS}
        cls.run = run
        try:
            yield
            status = "success"
        except SystemExit as stopped:
            if stopped.code in [128 + number for number in PREEMPTING_SIGNALS]:
                status = "preempted"
            raise
        finally:
            cls.run = None
            finish(status)

    @classmethod
    @contextmanager
    def stage(cls, prefix: str) -> Iterator[None]:
        cls.prefix = prefix if trial_id() else None
        try:
            yield
        finally:
            cls.prefix = None

    @classmethod
    def join(cls, folder: Path, mode: Callable[[], str]) -> WandbRun | None:
        """The trial's run, if this is a stage of a trial."""
        return None if cls.prefix is None else cls.run or _Attached(folder, mode)


class _Attached(WandbRun):
    """Training on several devices has a process of its own, which reaches the run through wandb's service."""

    def _start(self, mode: str) -> None:
        if "WANDB_SERVICE" in os.environ:  # or else the trial has no wandb
            import wandb

            attach = partial(wandb.attach, run_id=trial_id())  # type: ignore[attr-defined]
            self.run = in_thread(attach).result(START_SECONDS)
            self._begin_sending(mode)

    def finish(self, status: str) -> None:
        """The holder finishes the run."""
        super().finish("success" if status == "success" else "failed")

    def _close(self, run: Any) -> None:
        run.status()  # answered once the service has all that was sent before

    def _stop_service(self) -> None:
        pass
