"""Where metrics go: always to a local file, and to wandb, offline unless the user is logged in."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.system.files import write_json
from hubert_lightning.training.logged import METRICS_FILE
from hubert_lightning.training.wandb_run import STEP_KEY, WandbRun, has_login, user_mode
from hubert_lightning.training.wandb_trial import Trial

CLIPS = 4


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` follows wandb's own settings, such as WANDB_MODE and `wandb offline`, and is offline without a login."""
    project: str | None = None
    """By default the one in wandb's own settings, or hubert-lightning."""
    entity: str | None = None
    """The team or user. By default wandb's own choice."""
    group: str | None = None
    """`hubert run` gives all its stages one group."""
    name: str | None = None
    """`hubert run` uses the stage's name."""
    upload_model: bool = False
    """Upload the final weights as an artifact."""
    upload_audio: bool = False
    """Upload a few validation clips."""

    def resolved_mode(self) -> str:
        if self.mode != "auto":
            return self.mode
        mode = user_mode()
        return mode if mode in ("offline", "disabled") or has_login() else "offline"

    def start(self, folder: Path) -> WandbRun:
        names = {name: getattr(self, name) for name in ("project", "entity", "group", "name")}
        return WandbRun(folder.absolute(), self.resolved_mode, **names)


class Tracker(Logger):
    """Only rank 0 logs."""

    def __init__(self, folder: Path, config: WandbConfig) -> None:
        super().__init__()
        self.folder, self.config = folder, config
        self._wandb: WandbRun | None = None
        self._has_audio = False
        self._prefix = Trial.prefix or ""  # the stages of a sweep's trial share one wandb run

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.folder)

    @property
    def log_dir(self) -> str:
        return str(self.folder)

    @property
    @rank_zero_only
    def experiment(self) -> Any:
        """The wandb run, or None where there is none. Errors in your own calls to it are yours to catch."""
        return self._started().run

    @rank_zero_only
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        params = {self._prefix + name: value for name, value in dict(params).items()}
        self._started().send(lambda run: run.config.update(params, allow_val_change=True))

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        row = {STEP_KEY: step or 0} | {key: value for key, value in metrics.items() if key != "epoch"}
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / METRICS_FILE).open("a") as file:
            file.write(json.dumps(row) + "\n")
        row = {key if key == STEP_KEY else self._prefix + key: value for key, value in row.items()}
        self._started().send(lambda run: run.log(row))  # with `step=`, wandb would drop steps repeated after a crash

    @rank_zero_only
    def log_table(self, key: str, columns: list[str], rows: list[list[Any]], step: int) -> None:
        write_json(
            self.folder / f"{key.replace('/', '-')}.json", [dict(zip(columns, row, strict=True)) for row in rows]
        )

        def log(run: Any) -> None:
            import wandb

            run.log({STEP_KEY: step, self._prefix + key: wandb.Table(list(columns), rows)})

        self._started().send(log)

    @rank_zero_only
    def offer_audio(self, clips: Mapping[str, Any], step: int) -> None:
        """Uploaded once, and only on request."""
        if not self.config.upload_audio or self._has_audio:
            return
        # Copied, because the loader uses a batch's buffer again.
        copies = {name: clip.cpu().numpy().copy() for name, clip in list(clips.items())[:CLIPS]}

        def log(run: Any) -> None:
            import wandb

            audio = [wandb.Audio(clip, SAMPLE_RATE, name) for name, clip in copies.items()]
            run.log({STEP_KEY: step, f"{self._prefix}valid/audio": audio})

        self._started().send(log)
        self._has_audio = True

    @rank_zero_only
    def log_file(self, path: Path, kind: str) -> None:
        path, name = path.absolute(), self._prefix.replace("/", "-") + path.stem
        self._started().send(
            lambda run: run.log_artifact(str(path), name=f"{name}-{run.id}", type=kind), path.stat().st_size
        )

    @rank_zero_only
    def finalize(self, status: str) -> None:
        if self._wandb:
            run, self._wandb = self._wandb, None
            if run is not Trial.run or status == "preempted":  # a trial's run goes on to its next stage
                run.finish(status)

    def _started(self) -> WandbRun:
        if self._wandb is None:
            self._wandb = Trial.join(self.folder, self.config.resolved_mode) or self.config.start(self.folder)
        return self._wandb
