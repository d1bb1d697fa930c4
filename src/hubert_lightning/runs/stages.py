"""A run on disk: the list of stages that local and SLURM runs both follow."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from hubert_lightning.corpus.storage import is_url
from hubert_lightning.errors import UserError
from hubert_lightning.runs.artifacts import fingerprint_of
from hubert_lightning.system.files import RUN_FILE, fingerprint, read_json, require_format, write_json

FORMAT_VERSION = 1
REPORT_FILE, LAYERS_FILE = "report.html", "layers.json"
RESULT_FILE, ERRORS_FILE = "result.json", "errors.jsonl"  # in the folder of a stage that measures
ERROR_FILE, PROGRESS_FILE, LOG_FILE, SCRIPT_FILE = "error.txt", "progress.json", "log.txt", "job.sbatch"  # its notes
AUTOENCODER, FINETUNE = "autoencoder", "finetune"  # the parts of a recipe that train, beside its rounds
GONE = "gone"  # matches no fingerprint
OWN_SETTINGS = "set of settings or files"  # an input of a stage that measures, which is made again when they change

Kind = Literal["prepare", "cluster", "label", "evaluate", "train", "measure", "report"]
SHARDED: tuple[Kind, ...] = ("prepare", "label")


@dataclass(frozen=True)
class Stage:
    """Paths are relative to the run's folder, except those of the user's own files."""

    name: str
    kind: Kind
    calls: list[dict[str, Any]]
    """The arguments of each call to the kind's function."""
    outputs: list[str]
    """Each appears whole or not at all, and the stage is done when all exist and its inputs are as they were."""
    settings: dict[str, Any]
    """What decides the result. It may not change once the stage has begun, unless it only scores or measures."""
    traces: list[str] = field(default_factory=list)
    """Patterns for the files that show that it has begun, other than the outputs."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What the report needs to know besides. They decide nothing."""

    @property
    def inputs(self) -> list[str]:
        """What it reads: the headers of corpora and labels, codebooks, and the run's own models."""
        return [path for call in self.calls for path in _inputs(self.kind, call)]

    @property
    def task(self) -> str | None:
        """What `hubert fit` trains in this stage, if anything."""
        return self.calls[0].get("task", "pretrain") if self.kind == "train" else None

    @property
    def part(self) -> str:
        """The round, or other part of the recipe, that it belongs to."""
        return self.name.partition(".")[0]

    @property
    def is_probe(self) -> bool:
        return "probe" in self.facts

    @property
    def trains_a_round(self) -> bool:
        return self.kind == "train" and self.part not in (AUTOENCODER, FINETUNE) and not self.is_probe

    @property
    def packs_per_update(self) -> int:
        return round(self.settings["data"]["batch_seconds"] / self.settings["data"]["pack_seconds"])


def _inputs(kind: Kind, call: dict[str, Any]) -> list[str]:
    corpora, labels, codebooks, model = [], [], [], ""
    match kind:
        case "cluster":
            corpora, model = call["corpus"] + ([call["sweep"]["corpus"]] if "sweep" in call else []), call["features"]
        case "label":
            corpora, codebooks = [call["corpus"]], [call["codebook"]]
        case "evaluate":
            labels = [call.get("labels", f"{call['folder']}/labels/valid")]
            codebooks = [f"{call['folder']}/codebook.safetensors"]
        case "measure":
            return [OWN_SETTINGS, *call["reads"]]
        case "train":
            data, model = call["data"], call.get("model", {}).get("init_from") or ""
            corpora, labels = (
                [*data["train"], data["valid"]],
                data.get("train_labels", []) + data.get("valid_labels", []),
            )
    # Any other model has its fingerprint among the settings.
    models = [model] if str(model).endswith("/model.ckpt") and not Path(model).is_absolute() else []
    headers = [f"{each.rstrip('/')}/corpus.json" for each in corpora] + [f"{each}/labels.json" for each in labels]
    return headers + codebooks + models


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
    """The last training stage's, or a probe's if nothing else is trained."""
    stages: list[Stage]
    phone_tier: str | None = None
    borrowed: dict[str, str | None] = field(default_factory=dict)
    """The headers of other runs' corpora and labels, with their fingerprints unless they were still to be made."""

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
        return self._has_outputs(stage) and stage.name not in self.outdated()

    def outdated(self) -> dict[str, str]:
        """The stages that have begun, but whose inputs have changed or must be made again, each with the cause."""
        causes: dict[str, str] = {}
        for stage in self.stages:
            makers = filter(None, map(self.maker, stage.inputs))
            if unready := [maker.name for maker in makers if maker.name in causes or not self._has_outputs(maker)]:
                cause = f"It was made from {unready[0]}, which has to be made again."
            elif stage.kind == "report" and causes:
                cause = "It may show results that are outdated."
            elif self.inputs_file(stage).exists() and (changed := self.changed_input(stage, remote=False)):
                cause = f"It was made from another {changed}."
            else:
                continue
            if self.has_begun(stage):
                causes[stage.name] = cause
        return causes

    def maker(self, path: str) -> Stage | None:
        return next((stage for stage in self.stages if path in stage.outputs), None)

    def needs(self, stage: Stage) -> list[Stage]:
        """The stages that it waits for. The report waits for all the others to end, whether they succeed or not."""
        earlier = self.stages[: self.stages.index(stage)]
        if stage.kind == "report":
            return earlier
        # A setting of the user's own task or callback may name a file of the run, such as round1/model.ckpt.
        inputs, arguments = set(stage.inputs), json.dumps(stage.calls)

        def is_read(path: str) -> bool:
            return path in inputs or any(json.dumps(name) in arguments for name in (path, str(self.folder / path)))

        return [each for each in earlier if any(map(is_read, each.outputs))]

    def with_dependents(self, stages: list[Stage]) -> list[Stage]:
        """In the run's order. The report depends on everything."""
        found: list[Stage] = []
        for stage in self.stages:
            if stage in stages or stage.kind == "report" or any(each in found for each in self.needs(stage)):
                found.append(stage)
        return found

    def present_inputs(self, stage: Stage, remote: bool = True) -> list[str | None]:
        """Without `remote`, URLs are not read, and what is borrowed is as planned: a lender's redo outdates nothing."""
        present: list[str | None] = []
        for path in stage.inputs:
            if path == OWN_SETTINGS:
                present.append(fingerprint(stage.settings))
            elif not remote and (is_url(path) or path in self.borrowed):
                present.append(self.borrowed.get(path))
            else:
                present.append(fingerprint_of(self.folder, path))
        return present

    def made_from(self, stage: Stage) -> list[str | None]:
        """The fingerprints that its inputs had when it began or, if they were not noted, that they have now."""
        if self.inputs_file(stage).exists():
            return read_json(self.inputs_file(stage))
        # A corpus that has gone is still known by the stage's settings.
        found = zip(stage.inputs, self.present_inputs(stage), strict=True)
        return [each or (None if path.endswith("/corpus.json") else GONE) for path, each in found]

    def changed_input(self, stage: Stage, made_from: list[str | None] | None = None, remote: bool = True) -> str | None:
        """An input that is there, and is not what the stage was made from."""
        rows = zip(stage.inputs, made_from or self.made_from(stage), self.present_inputs(stage, remote), strict=False)
        return next((path for path, then, now in rows if then and now and then != now), None)

    def inputs_file(self, stage: Stage) -> Path:
        return self.folder / "stages" / ".inputs" / f"{stage.name}.json"

    def _has_outputs(self, stage: Stage) -> bool:
        return all((self.folder / output).exists() for output in stage.outputs)

    def has_begun(self, stage: Stage) -> bool:
        return any(any(self.folder.glob(pattern)) for pattern in (*stage.outputs, *stage.traces))

    def calls(self, kind: Kind) -> Iterator[dict[str, Any]]:
        return (call for stage in self.stages if stage.kind == kind for call in stage.calls)

    def notes(self, stage: Stage) -> Path:
        """The folder of a stage's log, progress, error and job script."""
        return self.folder / "stages" / stage.name

    def note(self, stage: Stage, name: str) -> str:
        """The text of one of a stage's notes. It is empty if there is no such file."""
        try:
            return (self.notes(stage) / name).read_text(errors="replace").strip()
        except FileNotFoundError:
            return ""

    def locate(self, location: str) -> str:
        """The absolute path or the URL of a corpus or a label set."""
        return location if is_url(location) else str(self.folder / location)
