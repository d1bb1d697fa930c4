"""The DataModule for recognition."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.data.batch import Examples
from hubert_lightning.data.loaders import PackLoader
from hubert_lightning.data.masks import require_spans, span_mask
from hubert_lightning.data.packed import PackedData
from hubert_lightning.data.references import report_changes
from hubert_lightning.errors import UserError
from hubert_lightning.frames import SAMPLE_RATE, count_frames
from hubert_lightning.models.clip import Clip
from hubert_lightning.models.orthography import normalise
from hubert_lightning.models.vocabulary import Kind, Vocabulary, frames_needed, spell

log = logging.getLogger(__name__)

IDS_SHOWN = 20
ALWAYS_SCORED_SECONDS = 60


class TranscriptData(PackedData):
    """Whole utterances with their transcripts, spelled in the model's symbols."""

    lacking = "have no transcript"
    """What is said of the utterances for which `text_of` gives nothing."""

    def __init__(
        self,
        symbols: Kind = "characters",
        mask_probability: float = 0.65,
        mask_span: int = 10,
        fold_case: bool = False,
        drop_punctuation: bool = False,
        **kwargs: Any,
    ) -> None:
        """Whole utterances with their transcripts. None is cropped, so a pack holds pack_seconds on average.

        Args:
            symbols: What the model writes: the transcripts' characters, or their space-separated phones.
            mask_probability: The share of training frames that would be masked if spans never overlapped.
            mask_span: Frames in a masked span.
            fold_case: Put the transcripts into lower case. The model remembers this, and the next, when it is scored.
            drop_punctuation: Take their punctuation out, but for apostrophes in words and the marks inside numbers.
        """
        super().__init__(**kwargs)
        require_spans(mask_probability, mask_span, "mask")
        self.symbols, self.mask_probability, self.mask_span = symbols, mask_probability, mask_span
        self.fold_case, self.drop_punctuation = fold_case, drop_punctuation
        self._vocabulary: Vocabulary | None = None
        self.channel_masks: tuple[int, float, int] | None = None
        """The task sets this to the encoder's width, and the probability and the span of its channel masks."""
        for corpus in (*self.corpora["train"], *self.corpora["valid"]):
            _require_transcripts(corpus)
        for corpus in self.corpora["valid"]:
            self._require_scorable(corpus)

    @property
    def vocabulary(self) -> Vocabulary:
        """From the training transcripts, until a trained model sets its own."""
        if self._vocabulary is None:
            self._vocabulary = Vocabulary.of(self._texts("train"), self.symbols, self.fold_case, self.drop_punctuation)
        return self._vocabulary

    @vocabulary.setter
    def vocabulary(self, stored: Vocabulary) -> None:
        for name in ("fold_case", "drop_punctuation"):
            if getattr(self, name) != getattr(stored, name):
                raise UserError(
                    f"The checkpoint was trained with data.{name}={getattr(stored, name)}, and keeps to that. Leave it "
                    f"out. To compare texts in another way, use `hubert score --{name.replace('_', '-')}`."
                )
        self._vocabulary = stored

    def text_of(self, entry: dict[str, Any]) -> str | None:
        """What is to be written for an utterance, given its metadata."""
        return entry.get("text")

    def targets_of(self, text: str) -> list[int]:
        return self.vocabulary.encode(text)

    def frames_for(self, text: str) -> int:
        """The fewest frames from which the model could write a training transcript."""
        return frames_needed(spell(text, self.symbols))

    def trainable(self, corpus: Corpus) -> np.ndarray:
        lengths = count_frames(corpus.num_samples, self.input_spec.frame_rate)
        faults = [self._fault(self.text_of(entry), n) for entry, n in zip(corpus.metadata(), lengths, strict=True)]
        for fault in sorted(set(faults) - {""}):
            ids = [entry["id"] for entry, found in zip(corpus.metadata(), faults, strict=True) if found == fault]
            shown = ", ".join(ids if len(ids) <= IDS_SHOWN else [*ids[:IDS_SHOWN], "..."])
            if all(faults):
                raise UserError(f"No utterance of {corpus.location} can be trained on: {len(ids)} {fault} ({shown}).")
            log.warning("Left out of training, because they %s (%d): %s", fault, len(ids), shown)
        return np.flatnonzero([not fault for fault in faults])

    def val_dataloader(self) -> PackLoader:
        report_changes(self._texts("valid"), self.vocabulary)
        return super().val_dataloader()

    def test_dataloader(self) -> PackLoader:
        for corpus in self.corpora["test"]:
            _require_transcripts(corpus)
            self._require_scorable(corpus)
        report_changes(self._texts("test"), self.vocabulary)
        return super().test_dataloader()

    def read(self, split: str, corpus: int, numbers: np.ndarray, rng: np.random.Generator) -> Examples:
        clips, metadata = self.clips(self.corpora[split][corpus], numbers)
        probability, rate = self.mask_probability if split == "train" else 0, self.input_spec.frame_rate
        masks = [span_mask(count_frames(len(each.audio), rate), probability, self.mask_span, rng) for each in clips]
        texts = [None if text is None else self.vocabulary.conform(text) for text in map(self.text_of, metadata)]
        spellings = [self.targets_of(text or "") for text in texts]
        clips = self.augment(clips, split, corpus, numbers, rng)
        seed = int(rng.integers(1 << 62))
        return Examples(
            clips=clips,
            mask=np.concatenate(masks),
            targets=np.array([number for spelling in spellings for number in spelling], dtype=np.int64),
            ids=[each["id"] for each in metadata],
            seed=seed,
            texts=texts,
            target_lengths=[len(spelling) for spelling in spellings],
            hidden_channels=self._hidden_channels(len(clips), seed) if split == "train" else None,
        )

    def stand_in(self, clips: list[Clip], mask: np.ndarray) -> Examples:
        """With a symbol for every second frame, which is as fast as anyone speaks."""
        lengths = [count_frames(len(clip.audio), self.input_spec.frame_rate) // 2 for clip in clips]
        return Examples(
            clips=clips,
            mask=mask,
            targets=np.ones(sum(lengths), dtype=np.int64),
            ids=[""] * len(clips),
            seed=0,
            texts=[None] * len(clips),
            target_lengths=lengths,
            hidden_channels=self._hidden_channels(len(clips), 0),
        )

    def _texts(self, split: str) -> Iterator[str]:
        for corpus in self.corpora[split]:
            yield from (text for text in map(self.text_of, corpus.metadata()) if text is not None)

    def _hidden_channels(self, utterances: int, seed: int) -> np.ndarray | None:
        if self.channel_masks is None:
            return None
        rng = np.random.default_rng(seed)
        return np.stack([span_mask(*self.channel_masks, rng, min_spans=0) for _ in range(utterances)])

    def _require_scorable(self, corpus: Corpus) -> None:
        longest = corpus.num_samples.max() / SAMPLE_RATE
        if longest > max(self.pack_seconds, ALWAYS_SCORED_SECONDS):
            raise UserError(
                f"{corpus.location} has an utterance of {longest:.0f} s, and scoring takes each one whole. "
                "Raise data.pack_seconds to that, list shorter segments in a manifest, or use `hubert transcribe`."
            )

    def _fault(self, text: str | None, frames: int) -> str:
        if not (text := normalise(text or "", self.fold_case, self.drop_punctuation)):
            return self.lacking
        if self.frames_for(text) > frames:
            return "have too few frames for their transcripts"
        return "are longer than data.pack_seconds" if frames > self.pack_frames else ""


def _require_transcripts(corpus: Corpus) -> None:
    if not corpus.header["transcribed"]:
        raise UserError(f"{corpus.location} has no transcripts. Prepare it from a source that has them.")
