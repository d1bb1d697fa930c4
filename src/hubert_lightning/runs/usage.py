"""How much audio a training stage trains on, how much it leaves out and why, and how many passes it makes."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.data.lexicon import Lexicon
from hubert_lightning.frames import FRAME_RATE, SAMPLE_RATE, count_frames
from hubert_lightning.models.orthography import normalise
from hubert_lightning.models.vocabulary import frames_needed, spell
from hubert_lightning.prepare.catalog import MAX_UTTERANCE_SECONDS, Catalog
from hubert_lightning.runs.stages import AUTOENCODER, Stage

SHORT, LONG = "shorter than data.min_seconds", "longer than data.pack_seconds"
UNTRANSCRIBED, CRAMPED = "with no transcript", "with too few frames for the transcript"
UNKNOWN_WORD = "with a word that the lexicon lacks"
HELD_OUT, REJECTED = "also validation audio", "rejected in preparing"


@dataclass(frozen=True)
class Lengths:
    """A corpus's utterances, or a sample of those that a source will give."""

    num_samples: np.ndarray
    seconds: np.ndarray
    """The audio that each stands for."""
    files: np.ndarray
    """The files that each stands for. A piece of a long recording stands for none."""
    total_files: float
    texts: Callable[[], Iterable[str | None]]
    rejected: tuple[int, float] = (0, 0.0)
    is_estimate: bool = False

    @classmethod
    def of_corpus(cls, corpus: Corpus) -> Self:
        header, files = corpus.header, 1 - corpus.index.get("is_piece", np.zeros(len(corpus)))
        return cls(
            corpus.num_samples,
            corpus.num_samples / SAMPLE_RATE,
            files,
            header.get("files", len(corpus)),
            lambda: (entry.get("text") for entry in corpus.metadata()),
            (header.get("rejects", 0), header.get("rejected_seconds", 0.0)),
        )

    @classmethod
    def of_source(cls, catalog: Catalog, max_seconds: float, leave_out: list[int]) -> Self:
        lengths, seconds, files, texts = [], [], [], []
        for record, length, weight in catalog.measure(np.delete(np.arange(len(catalog)), leave_out)):
            is_cut = length > (MAX_UTTERANCE_SECONDS if record.text or catalog.units else max_seconds)
            if length:  # some headers give none
                lengths.append(round((max_seconds if is_cut else length) * SAMPLE_RATE))
                seconds.append(length * weight)
                files.append(weight)
                texts.append(None if is_cut else record.text)
        arrays = np.array(lengths, np.int64), np.array(seconds), np.array(files)
        return cls(*arrays, sum(files), lambda: texts, is_estimate=max(files, default=1) > 1)


class Usage:
    def __init__(self, stage: Stage, corpora: list[Lengths]) -> None:
        self.stage, self.is_estimate = stage, any(each.is_estimate for each in corpora)
        self.seconds = 0.0
        self.left_out: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        """Files and seconds, by reason."""
        self.shortest = min(each.num_samples.min(initial=1 << 40) for each in corpora) / SAMPLE_RATE
        self.longest = max(each.num_samples.max(initial=0) for each in corpora) / SAMPLE_RATE
        self.has_empty_corpus = False
        for each in corpora:
            kept = np.ones(len(each.seconds), bool)
            for reason, chosen in _faults(stage, each).items():
                self._leave_out(reason, each.files[chosen].sum(), each.seconds[chosen].sum())
                kept &= ~chosen
            self._leave_out(REJECTED, *each.rejected)
            self.seconds += float(each.seconds[kept].sum())
            self.has_empty_corpus |= bool(len(kept)) and not kept.any()
        held_out = stage.facts.get("held_out", (0, 0.0))
        self._leave_out(HELD_OUT, *held_out)
        self._totals = held_out + np.sum([(each.total_files, each.seconds.sum()) for each in corpora], 0)

    @property
    def passes(self) -> float:
        settings = self.stage.settings
        return (
            settings["trainer"]["max_steps"] * settings["data"]["batch_seconds"] / self.seconds if self.seconds else 0
        )

    @property
    def shares(self) -> dict[str, np.ndarray]:
        """Of the files and of the hours, by reason. Rejects have a limit of their own."""
        return {reason: amount / self._totals for reason, amount in self.left_out.items() if reason != REJECTED}

    @property
    def reasons(self) -> str:
        return "; ".join(
            f"{count_files(files) if files else 'pieces'} ({duration(seconds)}) {reason}"
            for reason, (files, seconds) in self.left_out.items()
        )

    @property
    def row(self) -> dict[str, Any]:
        return {
            "hours": self.seconds / 3600,
            "hours_left_out": sum(float(seconds) for _, seconds in self.left_out.values()) / 3600,
            "left_out": self.reasons or "nothing",
            "passes": self.passes,
        }

    def __str__(self) -> str:
        passes = f"{self.passes:,.0f}" if self.passes >= 10 else f"{self.passes:.2g}"
        if self.stage.part == AUTOENCODER:  # it ends by itself
            passes = f"up to {passes}"
        audio = f"about {duration(self.seconds)}" if self.is_estimate else duration(self.seconds)
        return f"{self.stage.name} trains on {audio}, in {passes} passes. Left out: {self.reasons or 'nothing'}."

    def _leave_out(self, reason: str, files: float, seconds: float) -> None:
        if files or seconds:
            self.left_out[reason] += (files, seconds)


def leak_caution(stage: Stage) -> str:
    return (
        f"{stage.name} trains on {count_files(stage.facts['leaks'])} of validation audio, as the run was "
        "begun with them, so its scores are too good. To leave them out, start the run in a new --out."
    )


def trained_on_caution(stage: Stage) -> str:
    files = count_files(stage.facts["trained_on"])
    return f"Fine-tuning trains on {files} of the audio that {stage.name} scores, so those scores are too good."


def count_files(files: float) -> str:
    return "1 file" if round(files) == 1 else f"{files:,.0f} files"


def duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 60 else f"{seconds:.1f} s"


def _faults(stage: Stage, corpus: Lengths) -> dict[str, np.ndarray]:
    """The rules of the DataModules' `trainable`. They go by the settings, as a report imports no user's class."""
    data = stage.settings["data"]
    if "min_seconds" in data:
        return {SHORT: corpus.num_samples < data["min_seconds"] * SAMPLE_RATE}
    if not data.keys() & {"symbols", "pieces"}:
        return {}
    rate = stage.facts.get("frame_rate", FRAME_RATE)
    frames = count_frames(corpus.num_samples, rate)
    lexicon = Lexicon(Path(stage.calls[0]["data"]["lexicon"])) if stage.is_probe and data.get("lexicon") else None
    untranscribed, unknown, cramped = np.zeros((3, len(frames)), bool)
    for number, (text, room) in enumerate(zip(corpus.texts(), frames.tolist(), strict=True)):
        if text and lexicon and not (text := lexicon.phones_of(text)):
            unknown[number] = True
            continue
        text = normalise(text or "", data.get("fold_case", False), data.get("drop_punctuation", False))
        if not text:
            untranscribed[number] = True
        # Others fit however they are spelled. A decoder's pieces are not known yet, and are far fewer than frames.
        elif "symbols" in data and 2 * len(text) + 2 > room:
            cramped[number] = frames_needed(spell(text, data["symbols"])) > room
    too_long = (frames > round(data["pack_seconds"] * rate)) & ~(untranscribed | unknown | cramped)
    return {UNTRANSCRIBED: untranscribed, UNKNOWN_WORD: unknown, CRAMPED: cramped, LONG: too_long}
