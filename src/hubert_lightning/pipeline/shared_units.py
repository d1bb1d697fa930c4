"""Targets that were made outside a run: another run's units, label folders and codebooks."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.errors import UserError
from hubert_lightning.frames import FRAME_RATE, VIDEO_RATE, count_frames
from hubert_lightning.pipeline.inputs import Input
from hubert_lightning.runs.lenders import run_holding
from hubert_lightning.runs.stages import Run, Stage
from hubert_lightning.units.codebook import read_header

LABEL_PATTERNS = (
    "labels.json",
    "*/labels.json",
    "*/labels/labels.json",  # corpora with imported units
    "labels/*/labels.json",
    "units*/labels/*/labels.json",  # a round that has been set aside
)
SPARE_FRAMES = 2  # by which an utterance's labels may differ from its frames


@dataclass
class SharedUnits:
    """One set of units."""

    names: list[str]
    """The absolute paths by which it was asked for."""
    labels: dict[str, str | None] = field(default_factory=dict)
    """Its label sets, each with the corpus that a run says it is for. They may be still to be made."""
    codebook: Path | None = None
    """Given if the run is to label the corpora that have no labels."""
    identity: str | None = None
    """For label folders, the fingerprint of their codebook. Folders that have the same one are one set of units."""
    has_gone: bool = False
    """Its round has been trained, and `labels` are in the order of the corpora."""

    @property
    def codebook_header(self) -> dict[str, Any]:
        assert self.codebook
        return read_header(self.codebook)

    def labels_for(self, inputs: list[Input]) -> list[str | None]:
        """Each corpus's label set, or None where the codebook is to make one."""
        if self.has_gone and len(self.labels) == len(inputs):
            return list(self.labels)
        found = [self._find(each) for each in inputs]
        for each, location in zip(inputs, found, strict=True):
            if location is None and self.codebook is None:
                raise UserError(self._mismatch(each))
        sets = [LabelSet(location) for location in found if location and LabelSet.exists(location)]
        if len({labels.codebook for labels in sets}) > 1:
            raise UserError(f"The labels of {self.names[0]} come from different codebooks. Finish that run first.")
        if sets and self.codebook and sets[0].codebook != self.codebook_header["fingerprint"]:
            raise UserError(f"{sets[0].location} was not made with {self.codebook}. Finish that run first.")
        return found

    def _find(self, each: Input) -> str | None:
        for location, corpus in self.labels.items():
            if isinstance(each.audio, Corpus) and LabelSet.exists(location):
                if (labels := LabelSet(location)).belongs_to(each.audio):
                    _require_sound(labels, each.audio)
                    return location
            elif corpus == each.location:  # training compares the fingerprints, once both are there
                return location
        return None

    def _mismatch(self, each: Input) -> str:
        if each.preparation and any(corpus and not Corpus.exists(corpus) for corpus in self.labels.values()):
            return (
                f"The run of {self.names[0]} has yet to prepare its audio, and not as this run would prepare its "
                f"{each.name} audio. Give the same sources and --prepare settings, or wait until it has."
            )
        made_for = "that run's, which leaving out --train and --valid does"
        if not any(self.labels.values()):
            made_for = "the prepared corpora that they were made from, and a label folder for each"
        apart = " less its validation audio" if each.held_out[0] else ""
        return (
            f"The labels of {' and '.join(self.names)} were made from another corpus than this run's {each.name} "
            f"audio{apart}. Give {made_for}. To label other audio with these units, give their codebook."
        )


def _require_sound(labels: LabelSet, corpus: Corpus) -> None:
    rate, given = labels.frame_rate, int(labels.counts.sum())
    if rate not in (FRAME_RATE, VIDEO_RATE):
        raise UserError(
            f"{labels.location} has labels at {rate} Hz, and training takes {FRAME_RATE} or {VIDEO_RATE} Hz. "
            "Make them again with `hubert label`."
        )
    if abs(given - int(count_frames(corpus.num_samples, rate).sum())) > SPARE_FRAMES * len(corpus):
        raise UserError(
            f"{labels.location} is marked as {rate} Hz, and has {given / corpus.header['seconds']:.0f} labels for "
            "each second of its audio. Make them again with `hubert label`."
        )
    labels.check()


def find_units(path: Path) -> list[SharedUnits]:
    """What an absolute path names. There are none if it does not exist, and no run is going to make it."""
    name, run = str(path), run_holding(path)
    if run and (found := _in_run(run, path)):
        return found
    if path.is_file():
        read_header(path)
        return [SharedUnits([name], codebook=path)]
    headers = sorted(header for pattern in LABEL_PATTERNS for header in path.glob(pattern))
    codebook = next((each for place in (path, path / "units") for each in place.glob("codebook.safetensors")), None)
    if codebook and all(header.parent.name == "valid" for header in headers):  # as scored units that are set aside
        return [SharedUnits([name], {str(header.parent): None for header in headers}, codebook)]
    if not headers and run:
        raise UserError(f"{path} holds no units. {_on_offer(run)}")
    if not headers and path.exists():
        raise UserError(f"{path} holds no finished labels. Make them with `hubert label`, or give a codebook.")
    sets = [LabelSet(header.parent) for header in headers]
    return [SharedUnits([name], {labels.location: None}, identity=labels.codebook) for labels in sets]


def label_groups(run: Run, stage: Stage) -> list[dict[str, str | None]]:
    """For each set of units that a stage trains on, its label sets and their corpora. The validation's come last."""
    data = stage.calls[0]["data"]
    corpora = [run.locate(each) for each in (*data["train"], data["valid"])]
    labels = [run.locate(each) for each in data.get("train_labels", []) + data.get("valid_labels", [])]
    count = len(data.get("valid_labels", []))
    return [dict(zip(labels[number::count], corpora, strict=True)) for number in range(count)]


def _in_run(run: Run, path: Path) -> list[SharedUnits]:
    """The run itself if its rounds all have the same targets, ROUND or SCORED, or one of their units folders."""
    parts, name = path.relative_to(run.folder).parts, str(path)
    rounds = {stage.part: label_groups(run, stage) for stage in run.stages if stage.trains_a_round}
    if not parts:
        distinct = {str(groups): groups for groups in rounds.values() if groups}
        if len(distinct) != 1:
            raise UserError(f"Say which units of {run.folder} to take. {_on_offer(run)}")
        return [SharedUnits([name], group) for group in distinct.popitem()[1]]
    if len(parts) > 2:
        return []
    if parts[0] in rounds:
        groups = rounds[parts[0]]
        if len(parts) == 2:
            groups = [group for group in groups if any(Path(labels).parents[1] == path for labels in group)]
        return [SharedUnits([name], group) for group in groups]
    for call in run.calls("label"):  # scored units have labels for the validation audio alone
        codebook, labels = run.folder / call["codebook"], run.locate(call["labels"])
        if path in codebook.parents:
            if not codebook.exists():
                raise UserError(f"{path} has no codebook yet. Wait for it, as `hubert status {run.folder}` shows.")
            return [SharedUnits([name], {labels: None} if LabelSet.exists(labels) else {}, codebook)]
    return []


def _on_offer(run: Run) -> str:
    names = dict.fromkeys(
        stage.part
        for stage in run.stages
        if stage.kind == "label" or (stage.trains_a_round and label_groups(run, stage))
    )
    return f"That run has: {', '.join(str(run.folder / name) for name in names) or 'none'}."
