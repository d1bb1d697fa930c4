"""How a model was made, as far as its checkpoint and the files around it can prove."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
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
from hubert_lightning.runs.artifacts import fingerprint_of
from hubert_lightning.runs.lenders import maker_elsewhere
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

    @cached_property
    def sources(self) -> list[tuple[Run, Stage]]:
        """The stages that it was made from, in any run, back to the nearest trainings."""
        return list(_sources(self.run, self.stage)) if self.run and self.stage else []

    def lineage(self) -> list["Training"]:
        """In their order, the fits that gave it its first weights or its targets, and then itself."""
        earlier = self.start.lineage() if self.start else []
        for run, stage in self.sources:
            if stage.kind == "train" and run.folder / stage.outputs[0] not in [each.file for each in earlier]:
                earlier += _of_stage(run, stage).lineage()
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


def _sources(run: Run, stage: Stage) -> Iterator[tuple[Run, Stage]]:
    """A stage may make several sets of units, so each has only the call that made the file in question."""
    own = [(run, maker, path) for path in stage.inputs if (maker := run.maker(path))]
    for home, maker, path in (*own, *_borrowed(run, stage)):
        source = replace(maker, calls=[maker.calls[maker.outputs.index(path)]])
        yield home, source
        if source.kind != "train":
            yield from _sources(home, source)


def _borrowed(run: Run, stage: Stage) -> Iterator[tuple[Run, Stage, str]]:
    """What it has read or copied from other runs, if they still have the same: the run, the maker and its output."""
    taken = {call["copy_of"]: call["fingerprint"] for call in stage.calls if "copy_of" in call}
    if stage.kind == "train":
        inputs = zip(stage.inputs, run.made_from(stage), strict=False)
        taken = {path: then for path, then in inputs if then and path in run.borrowed}
    for path, then in taken.items():
        if fingerprint_of(Path(), path) == then and (found := maker_elsewhere(path)):
            lender, maker = found
            if lender.is_done(maker):
                yield lender, maker, Path(path).relative_to(lender.folder).as_posix()
