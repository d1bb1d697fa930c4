"""Where metrics go: always to a local file, and to wandb, offline unless the user is logged in."""

import json
import logging
import netrc
import os
import secrets
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlparse

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from hubert_lightning.files import write_json, write_text
from hubert_lightning.frames import SAMPLE_RATE

log = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"
CLIPS = 4
STEP_KEY = "trainer/global_step"


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` follows WANDB_MODE, and otherwise is online only with a login."""
    project: str | None = None
    """By default WANDB_PROJECT, or hubert-lightning."""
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
        return os.environ.get("WANDB_MODE") or ("online" if _has_login() else "offline")


def _has_login() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


class Tracker(Logger):
    """A folder has one wandb run, whose id survives restarts."""

    def __init__(self, folder: Path, config: WandbConfig) -> None:
        super().__init__()
        self.folder, self.config = folder, config
        self._run: Any = None
        self._has_audio = False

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
    def experiment(self) -> Any:
        """The wandb run, or None where it is disabled."""
        if self._run is None and self.config.resolved_mode() != "disabled":
            self._run = self._start(self.config.resolved_mode())
        return self._run

    @rank_zero_only
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        if self.experiment:
            self.experiment.config.update(params, allow_val_change=True)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        row = {STEP_KEY: step or 0} | {key: value for key, value in metrics.items() if key != "epoch"}
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / METRICS_FILE).open("a") as file:
            file.write(json.dumps(row) + "\n")
        if self.experiment:
            self.experiment.log(row)  # with `step=`, wandb would drop the steps repeated after a crash

    @rank_zero_only
    def log_table(self, key: str, columns: list[str], rows: list[list[Any]], step: int) -> None:
        write_json(
            self.folder / f"{key.replace('/', '-')}.json", [dict(zip(columns, row, strict=True)) for row in rows]
        )
        if self.experiment:
            import wandb

            self.experiment.log({STEP_KEY: step, key: wandb.Table(list(columns), rows)})

    @rank_zero_only
    def offer_audio(self, clips: Mapping[str, Any], step: int) -> None:
        """Uploaded once, and only on request."""
        if self.config.upload_audio and not self._has_audio and self.experiment:
            import wandb

            audio = [wandb.Audio(clip.cpu().numpy(), SAMPLE_RATE, name) for name, clip in list(clips.items())[:CLIPS]]
            self.experiment.log({STEP_KEY: step, "valid/audio": audio})
            self._has_audio = True

    @rank_zero_only
    def log_file(self, path: Path, kind: str) -> None:
        if self.experiment:
            self.experiment.log_artifact(str(path), name=f"{path.stem}-{self.experiment.id}", type=kind)

    @rank_zero_only
    def finalize(self, status: str) -> None:
        if self._run is not None:
            if status == "preempted":
                self._run.mark_preempting()
            self._run.finish(exit_code=int(status != "success"))
            self._run = None

    def _start(self, mode: str) -> Any:
        if mode != "online":
            os.environ["WANDB_ERROR_REPORTING"] = "false"  # nothing may leave the machine
        import wandb

        id_file = self.folder / "wandb-id.txt"
        if not id_file.exists():
            write_text(id_file, secrets.token_hex(6))
        try:
            run = wandb.init(
                id=id_file.read_text(),
                resume="allow" if mode == "online" else None,
                mode=mode,  # type: ignore[arg-type]
                dir=self.folder,
                project=self.config.project or os.environ.get("WANDB_PROJECT", "hubert-lightning"),
                entity=self.config.entity,
                group=self.config.group,
                name=self.config.name,
                reinit="create_new",
                settings=wandb.Settings(
                    silent=mode != "online", console="off", init_timeout=30, finish_timeout=60, save_code=False
                ),
            )
        except wandb.errors.Error as error:
            if mode != "online":
                raise
            log.warning("wandb cannot be reached: %s", error)
            return self._start("offline")
        if mode == "offline":
            log.info("wandb is offline. To upload: wandb sync %s", shlex.quote(str(Path(run.dir).parent)))
        run.define_metric("*", step_metric=STEP_KEY)
        return run


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The folder's logged rows. A line cut short by a crash is passed over."""
    path, rows = folder / METRICS_FILE, []
    for line in path.read_text().splitlines() if path.exists() else ():
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows
