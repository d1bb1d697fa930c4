"""The corpora of a run: prepared already, or to be prepared from a source."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.mixture import Sampling
from hubert_lightning.corpus.storage import is_url
from hubert_lightning.errors import UserError
from hubert_lightning.media.speech import load_detector
from hubert_lightning.pipeline.recipe import Preparation
from hubert_lightning.prepare.catalog import Catalog
from hubert_lightning.prepare.contents import changed_since_finished, same_files
from hubert_lightning.prepare.overlap import overlap
from hubert_lightning.prepare.prepare import survey
from hubert_lightning.runs.stages import Stage
from hubert_lightning.system.files import fingerprint


@dataclass(frozen=True)
class Input:
    name: str
    location: str
    """Of the prepared corpus."""
    fingerprint: str
    """Of the source's rows, names and sizes, and of how it is prepared. `is_same` compares the contents too."""
    utterances: int
    seconds: float
    has_transcripts: bool
    preparation: dict[str, Any] | None
    """The arguments of `prepare`, unless the user gave a prepared corpus."""
    audio: Catalog | Corpus = field(compare=False)
    held_out: tuple[int, float] = (0, 0.0)
    """The files and seconds that are left out because they are validation audio."""
    leaks: int = 0
    """The files of validation audio that stay in, because work on this corpus has begun."""

    @property
    def is_prepared_here(self) -> bool:
        """A source that another run is still preparing has its location there."""
        return self.preparation is not None and self.location == self.preparation["corpus"]

    @property
    def catalog(self) -> Catalog:
        assert isinstance(self.audio, Catalog)
        return self.audio

    @property
    def ids(self) -> set[str]:
        if isinstance(self.audio, Corpus):
            return {entry["id"] for entry in self.audio.metadata()}
        return {self.audio[number].id for number in range(len(self.audio))}

    @property
    def languages(self) -> list[str]:
        return self.audio.header["languages"] if isinstance(self.audio, Corpus) else self.audio.languages

    @property
    def has_video(self) -> bool:
        return self.audio.has_video if isinstance(self.audio, Corpus) else bool((self.preparation or {}).get("video"))

    def speakers(self) -> Iterator[str | None]:
        """Of each utterance that is not left out."""
        if isinstance(self.audio, Corpus):
            return (entry.get("speaker") for entry in self.audio.metadata())
        return (self.catalog[number].speaker for number in range(len(self.audio)) if number not in self.left_out)

    @cached_property
    def left_out(self) -> set[int]:
        """The numbers of the source's records that are validation audio."""
        return set((self.preparation or {}).get("leave_out", ()))

    def is_same(self, other: "Input") -> bool:
        first, second = self.audio, other.audio
        if isinstance(first, Corpus):
            return first.fingerprint == second.fingerprint if isinstance(second, Corpus) else other.is_same(self)
        if self.fingerprint != other.fingerprint:
            return False
        if isinstance(second, Corpus):
            return _holds(second, first)
        return same_files(first, second, video=bool(self.preparation and self.preparation["video"]))


def _holds(corpus: Corpus, source: Catalog) -> bool:
    """The corpus may be another run's, so nothing is noted in it."""
    has_same_rows = corpus.header["settings"].get("selection", source.selection) == source.selection
    return has_same_rows and changed_since_finished(source, corpus, read_only=True) is None


def open_input(name: str, source: str, preparation: Preparation) -> Input:
    """A source and the corpus made of it have one fingerprint, so a run can go on after its source is deleted."""
    if not Corpus.exists(source):
        return _open_source(name, source, preparation)
    corpus = Corpus(source if is_url(source) else Path(source).resolve())
    corpus.check()
    if preparation.video:
        corpus.require_video()
    made, seconds = corpus.header["settings"], corpus.header["seconds"]
    identity = _identity(made["source"]["fingerprint"], made)
    return Input(name, corpus.location, identity, len(corpus), seconds, corpus.header["transcribed"] > 0, None, corpus)


def open_inputs(name: str, sources: list[str], preparation: Preparation, sampling: Sampling) -> list[Input]:
    """Training corpora, numbered if there are several."""
    sampling.require_corpora(len(sources))
    names = [name] if len(sources) == 1 else [f"{name}{number}" for number in range(1, len(sources) + 1)]
    inputs = [open_input(each, source, preparation) for each, source in zip(names, sources, strict=True)]
    if any(each.is_same(other) for number, each in enumerate(inputs) for other in inputs[:number]):
        option = name.replace("-", ".")
        weights = option.replace("train", "sampling.weights")
        raise UserError(f"--{option} names one corpus twice. Give it once, and weight it with --{weights}.")
    return inputs


def renamed(each: Input, name: str) -> Input:
    """The same audio, for a corpus of its own."""
    if each.preparation is None:
        return replace(each, name=name)
    location = f"corpus/{name}"
    return replace(each, name=name, location=location, preparation=each.preparation | {"corpus": location})


def apart_from(train: Input, valid: Iterable[Input], preparation: Preparation, begun: list[Stage]) -> Input:
    """The training audio less any validation audio. If one of the `begun` stages has it, it stays as it is there."""
    shared = set().union(*(overlap(train.audio, each.audio) for each in valid))
    in_use = {each for stage in begun for each in stage.settings.get("train", ()) if stage.kind != "prepare"}
    in_use |= {stage.settings.get(train.name) for stage in begun if stage.kind == "prepare"}
    if train.fingerprint in in_use:
        return replace(train, leaks=len(shared))
    calls = [call for stage in begun if stage.kind == "prepare" for call in stage.calls]
    for numbers in (
        call["leave_out"] for call in calls if "leave_out" in call and Path(call["corpus"]).name == train.name
    ):
        if max(numbers) < train.utterances and (earlier := _without(train, numbers, preparation)).fingerprint in in_use:
            return replace(earlier, leaks=len(shared - set(numbers)))
    if len(shared) == train.utterances:
        raise UserError(
            f"All of the {train.name} audio is validation audio too, and scores on audio that was trained on mean "
            "nothing. Validate on other files, or on a small part of these, which is then left out of training."
        )
    return _without(train, sorted(shared), preparation) if shared else train


def _without(each: Input, numbers: list[int], preparation: Preparation) -> Input:
    if isinstance(each.audio, Corpus):  # its shards are a source too, with a record for each utterance
        if is_url(each.location) or preparation.video:
            raise UserError(
                f"{each.location} holds {len(numbers)} utterances of the validation audio. "
                "Give its source in its place, and they are left out."
            )
        made = {name: each.audio.header["settings"][name] for name in ("language", "transcripts", "max_seconds")}
        each = _open_source(each.name, each.location, replace(preparation, speech_only=False, **made))
    assert each.preparation
    seconds = sum(length * weight for _, length, weight in each.catalog.measure(np.array(numbers)))
    return replace(
        each,
        fingerprint=_identity(each.catalog.fingerprint_without(numbers), each.preparation),
        utterances=each.utterances - len(numbers),
        seconds=max(each.seconds - seconds, each.seconds / each.utterances),  # both are estimates
        preparation=each.preparation | {"leave_out": numbers},
        held_out=(len(numbers), seconds),
    )


def _open_source(name: str, source: str, preparation: Preparation) -> Input:
    found = survey(
        Path(source),
        preparation.max_reject_share,
        bool(preparation.video),
        preparation.language,
        preparation.transcripts,
    )
    location, settings = f"corpus/{name}", asdict(preparation)
    settings["speech_only"] = preparation.speech_only and found.catalog.may_be_cut  # transcribed audio stays whole
    if settings["speech_only"]:
        load_detector()  # found wanting before anything is written
    arguments = {"source": str(Path(source).absolute()), "corpus": location, **settings}
    transcribed = found.catalog.has_transcripts and preparation.transcripts
    identity = _identity(found.catalog.fingerprint, settings)
    return Input(name, location, identity, found.utterances, found.seconds, transcribed, arguments, found.catalog)


def _identity(source: str, settings: dict[str, Any]) -> str:
    made = [source, settings["language"], settings["transcripts"], float(settings["max_seconds"])]
    return fingerprint(made + [name for name in ("video", "speech_only") if settings.get(name)])
