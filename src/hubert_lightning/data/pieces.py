"""The DataModule for a recogniser with a decoder."""

from dataclasses import replace
from typing import Any

import numpy as np

from hubert_lightning.data.batch import Examples
from hubert_lightning.data.transcripts import TranscriptData
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.models.clip import Clip
from hubert_lightning.models.orthography import normalise
from hubert_lightning.models.pieces import END, Pieces

USUAL_PIECES = 1000


class PieceData(TranscriptData):
    """Whole utterances with their transcripts as pieces. Each transcript closes with END."""

    pieces: Pieces
    """The task sets them."""

    def __init__(self, pieces: int = USUAL_PIECES, mask_probability: float = 0.0, **kwargs: Any) -> None:
        """Whole utterances with their transcripts.

        Args:
            pieces: How many SentencePiece unigram pieces to learn from the training transcripts, at most.
            mask_probability: The share of training frames that would be masked if spans never overlapped.
        """
        super().__init__(symbols="characters", mask_probability=mask_probability, **kwargs)
        self.num_pieces = pieces

    def learn_pieces(self) -> Pieces:
        texts = [normalise(text, self.fold_case, self.drop_punctuation) for text in self._texts("train")]
        return Pieces.learn(texts, self.num_pieces)

    def usual_seconds(self) -> float:
        """The length that 99 in 100 of the transcribed training utterances keep to, and at most a pack."""
        corpora = self.corpora["train"]
        samples = [corpus.num_samples[[bool(self.text_of(each)) for each in corpus.metadata()]] for corpus in corpora]
        return min(self.pack_seconds, float(np.quantile(np.concatenate(samples), 0.99)) / SAMPLE_RATE)

    def targets_of(self, text: str) -> list[int]:
        return [*self.pieces.encode(text), END]

    def frames_for(self, text: str) -> int:
        return len(self.pieces.encode(text))

    def stand_in(self, clips: list[Clip], mask: np.ndarray) -> Examples:
        examples = super().stand_in(clips, mask)
        lengths = [length + 1 for length in examples.target_lengths]
        return replace(examples, targets=np.ones(sum(lengths), dtype=np.int64), target_lengths=lengths)
