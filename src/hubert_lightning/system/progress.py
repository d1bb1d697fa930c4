"""Progress on standard error: a bar on a terminal, and an occasional line in a log."""

import logging
import time
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import ClassVar, Self

from rich import progress as bars
from rich.console import Console

from hubert_lightning.system.files import write_json

log = logging.getLogger(__name__)

REPORT_SECONDS = 15.0


class Progress:
    """Counts finished work and shows the time that remains."""

    # The pipeline sets this so that `hubert status` can follow the stage that this process runs.
    status_file: ClassVar[Path | None] = None

    def __init__(self, title: str, total: int, unit: str, done: int = 0) -> None:
        self.title, self.total, self.unit, self.done = title, total, unit, done
        self.note = ""
        self._done_at_start = done
        self._started = self._reported = time.monotonic()
        console = Console(stderr=True)
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TextColumn(unit),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
            bars.TextColumn("{task.fields[note]}", markup=False),
            console=console,
            auto_refresh=False,  # a drawing thread may hold a lock while loader workers are forked
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task(title, total=total, completed=done, note="")
        self._drawn = 0.0

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, amount: int = 1) -> None:
        self.done += amount
        now = time.monotonic()
        self._bar.update(self._task, completed=self.done, note=self.note)
        if now - self._drawn > 0.2:
            self._drawn = now
            self._bar.refresh()
        if now - self._reported < REPORT_SECONDS:
            return
        self._reported = now
        seconds_left = round((now - self._started) / (self.done - self._done_at_start) * (self.total - self.done))
        if self._bar.disable:
            left = timedelta(seconds=seconds_left)
            log.info("%s: %d/%d %s, %s left %s", self.title, self.done, self.total, self.unit, left, self.note)
        if self.status_file:
            state = {"done": self.done, "total": self.total, "unit": self.unit, "seconds_left": seconds_left}
            write_json(self.status_file, state)
