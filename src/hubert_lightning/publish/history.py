"""How a model was made, as far as its checkpoint and the files around it can prove."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hubert_lightning.checkpoint.format import MODEL_FILE, SECTION, OurModel, read_checkpoint
from hubert_lightning.checkpoint.hub import is_valid_name
from hubert_lightning.checkpoint.source import Source
from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.storage import is_url
from hubert_lightning.errors import UserError
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.interop.loading import open_model
from hubert_lightning.runs.stages import Run, Stage
from hubert_lightning.system.files import RUN_FILE
from hubert_lightning.units.features.of_model import weights_fingerprint

log = logging.getLogger(__name__)


@dataclass
class Training:
    """The fit that wrote a checkpoint."""

    file: Path
    checkpoint: dict[str, Any]
    run: Run | None = None
    stage: Stage | None = None
    """With `run`, the finished stage whose model this is."""

    @property
    def description(self) -> dict[str, Any]:
        return self.checkpoint[SECTION]

    @property
    def settings(self) -> dict[str, Any]:
        return self.description["settings"]

    @property
    def name(self) -> str | None:
        return self.stage.part if self.stage else None

    @property
    def updates(self) -> int:
        return self.checkpoint["global_step"]

    @property
    def recognises(self) -> bool:
        return "vocabulary" in self.description or "decoder" in self.description

    @cached_property
    def hours(self) -> dict[str, float] | None:
        """Of its training corpora by language, with "" for unknown. None unless all of them can be found."""
        data = self.stage.calls[0]["data"] if self.stage else self.checkpoint.get("datamodule_hyper_parameters", {})
        given = data.get("train") or []
        locations, fingerprints = given if isinstance(given, list) else [given], self.settings["data"].get("train", [])
        if not locations or len(locations) != len(fingerprints):
            return None
        hours: dict[str, float] = {}
        for location, fingerprint in zip(locations, fingerprints, strict=True):
            if (corpus := self._find_corpus(str(location), fingerprint)) is None:
                return None
            samples = np.bincount(corpus.index["language"], corpus.num_samples)
            for language, count in zip(corpus.header["languages"], samples, strict=False):
                if count:
                    hours[language] = hours.get(language, 0) + float(count) / SAMPLE_RATE / 3600
        return hours

    def _find_corpus(self, location: str, fingerprint: str) -> Corpus | None:
        """A checkpoint does not say where its relative paths begin. A lone one never causes a request."""
        places: list[str | Path] = [folder / location for folder in (*self.file.parents, Path())]
        if is_url(location):
            places = [location] if self.run else []
        for place in places:
            with suppress(UserError, OSError):
                if (corpus := Corpus(place)).fingerprint == fingerprint:
                    return corpus
        return None

    @property
    def _init_from(self) -> str | None:
        """As a run gives it: one of its own models, an absolute path, or else a Hub name."""
        return self.stage.calls[0].get("model", {}).get("init_from") if self.stage else None

    @property
    def base_model(self) -> str | None:
        """The Hub name of the model that it started from."""
        start = self._init_from
        return start if self.run and start and not self.run.maker(start) and is_valid_name(start) else None

    @cached_property
    def start(self) -> "Training | None":
        """The fit of the model that it started from, in this run or another, if that model is still the same."""
        if not (self.run and self.stage and self._init_from):
            return None
        if maker := self.run.maker(self._init_from):
            return _of_stage(self.run, maker)
        if Path(self._init_from).is_absolute():
            with suppress(UserError, OSError):
                source = open_model(self._init_from)
                if weights_fingerprint(source.encoder()) == self.stage.settings["model"]["init_from"]:
                    return training_of(source)
        return None

    @property
    def codebooks(self) -> list[str]:
        """Those that its run has fitted to this model's features, relative to the run."""
        if not (self.run and self.stage):
            return []
        done = [stage for stage in self.run.stages if stage.kind == "cluster" and self.run.is_done(stage)]
        return [call["codebook"] for stage in done for call in stage.calls if call["features"] in self.stage.outputs]

    def lineage(self) -> list["Training"]:
        """In their order, the fits that gave it its first weights or its targets, and then itself."""
        earlier = self.start.lineage() if self.start else []
        if self.run and self.stage:
            for teacher in _teachers(self.run, self.stage):
                if teacher.outputs[0] != self._init_from:
                    earlier += _of_stage(self.run, teacher).lineage()
        return [*{each.file: each for each in earlier}.values(), self]


def training_of(source: Source) -> Training | None:
    """None for another tool's model, and for an imported or exported one."""
    if not isinstance(source, OurModel) or "global_step" not in source.checkpoint:
        return None
    file = source.file.resolve()
    training = Training(file, source.checkpoint, *_finished_stage(file))
    return training.start if "probes" in source.description else training  # a probe leaves the encoder as it was


def _finished_stage(file: Path) -> tuple[Run, Stage] | tuple[None, None]:
    folder = file.parent.parent
    if file.name == MODEL_FILE and (folder / RUN_FILE).is_file():
        run = Run.open(folder)
        if stage := run.maker(file.relative_to(folder).as_posix()):
            if not (cause := run.outdated().get(stage.name)):
                return run, stage
            log.warning("The card says nothing of the run, as %s is outdated. %s", stage.name, cause)
    return None, None


def _of_stage(run: Run, stage: Stage) -> Training:
    file = run.folder / stage.outputs[0]
    return Training(file, read_checkpoint(file), run, stage)


def _teachers(run: Run, stage: Stage) -> Iterator[Stage]:
    """The nearest training stages among those that a stage was made from."""
    for maker in filter(None, map(run.maker, stage.inputs)):
        yield from [maker] if maker.kind == "train" else _teachers(run, maker)
