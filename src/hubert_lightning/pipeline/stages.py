"""A run on disk: the list of stages that local and SLURM runs both follow."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from hubert_lightning.errors import UserError
from hubert_lightning.files import RUN_FILE, read_json, require_format, write_json

FORMAT_VERSION = 1

Kind = Literal["prepare", "cluster", "label", "evaluate", "train", "report"]
SHARDED: tuple[Kind, ...] = ("prepare", "label")


@dataclass(frozen=True)
class Stage:
    """Paths are relative to the run's folder, except those of the user's own files."""

    name: str
    kind: Kind
    calls: list[dict[str, Any]]
    """The arguments of each call to the kind's function."""
    outputs: list[str]
    """Each appears whole or not at all, and the stage is done when all exist."""
    settings: dict[str, Any]
    """What decides the result. It may not change once the stage has begun."""
    traces: list[str] = field(default_factory=list)
    """Patterns for the files that show that it has begun, other than the outputs."""

    @property
    def task(self) -> str | None:
        """What `hubert fit` trains in this stage, if anything."""
        return self.calls[0].get("task", "pretrain") if self.kind == "train" else None

    @property
    def packs_per_update(self) -> int:
        return round(self.settings["data"]["batch_seconds"] / self.settings["data"]["pack_seconds"])


@dataclass(frozen=True)
class Run:
    folder: Path
    recipe: str
    group: str
    """The wandb group."""
    wandb: dict[str, Any]
    corpora: dict[str, list[str]]
    phones: str | None
    model: str | None
    """The last training stage's."""
    stages: list[Stage]

    @classmethod
    def open(cls, folder: Path) -> Self:
        path = Path(folder, RUN_FILE)
        if not path.is_file():
            raise UserError(f"{folder} is not a run. Give the --out folder of `hubert run`.")
        stored = read_json(path)
        require_format(path, stored, "run", FORMAT_VERSION)
        del stored["format"], stored["version"]
        return cls(Path(folder).resolve(), **stored | {"stages": [Stage(**stage) for stage in stored["stages"]]})

    def save(self) -> None:
        fields = {name: value for name, value in asdict(self).items() if name != "folder"}
        write_json(self.folder / RUN_FILE, {"format": "run", "version": FORMAT_VERSION, **fields})

    def stage(self, name: str) -> Stage:
        for stage in self.stages:
            if stage.name == name:
                return stage
        raise UserError(f"{self.folder} has no stage {name}. `hubert status` lists them.")

    def is_done(self, stage: Stage) -> bool:
        return all((self.folder / output).exists() for output in stage.outputs)

    def has_begun(self, stage: Stage) -> bool:
        return any(any(self.folder.glob(pattern)) for pattern in (*stage.outputs, *stage.traces))

    def calls(self, kind: Kind) -> Iterator[dict[str, Any]]:
        return (call for stage in self.stages if stage.kind == kind for call in stage.calls)

    def notes(self, stage: Stage) -> Path:
        """The folder of a stage's log, progress, error and job script."""
        return self.folder / "stages" / stage.name
