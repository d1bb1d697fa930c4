"""The SentencePiece unigram pieces that a decoder writes."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from hubert_lightning.errors import UserError
from hubert_lightning.models.orthography import tidy

END, UNKNOWN = 0, 1  # END closes a transcript, opens the decoder's input, and is the blank of a joint CTC head
MAX_PIECES = 1_000_000
RESERVED = frozenset("\0\u2581\u2585")
MAX_SENTENCES = 300_000  # learning from more takes minutes, and changes little


@dataclass(frozen=True)
class Pieces:
    model: str
    """The bytes of SentencePiece's own model file, in base64."""

    @classmethod
    def learn(cls, texts: Sequence[str], size: int) -> Self:
        """Every character is a piece. A small text gives fewer pieces than `size`."""
        characters = sorted({character for text in texts for character in text} - {" "})
        if not characters:
            raise UserError("The training transcripts are empty. Prepare the corpus from a source that has them.")
        if reserved := RESERVED.intersection(characters):
            raise UserError(f"SentencePiece keeps {min(reserved)!r} for itself. Take it out of the transcripts.")
        if not (least := len(characters) + 3) <= size <= MAX_PIECES:  # with END, UNKNOWN and the start of a word
            raise UserError(
                f"The transcripts have {len(characters)} characters, so data.pieces must be {least} to {MAX_PIECES:,}."
            )
        model = io.BytesIO()
        SentencePieceTrainer.train(
            sentence_iterator=iter(texts[:: -(-len(texts) // MAX_SENTENCES)]),
            model_writer=model,
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            required_chars="".join(characters),
            normalization_rule_name="identity",  # its default would rewrite ligatures, fractions and wide letters
            max_sentence_length=1 << 20,
            eos_id=END,
            unk_id=UNKNOWN,
            bos_id=-1,
            eos_piece="<end of text>",  # no word has a space, so a transcript's own <unk> or </s> is plain text
            unk_piece="<unknown piece>",
            num_threads=1,
            minloglevel=2,
        )
        return cls(base64.b64encode(model.getvalue()).decode())

    def __len__(self) -> int:
        return len(self._processor)

    def encode(self, text: str) -> list[int]:
        """Characters that the model cannot write are left out."""
        return [piece for piece in self._processor.encode(tidy(text)) if piece != UNKNOWN]

    def decode(self, pieces: Sequence[int]) -> str:
        return tidy(self._processor.decode(list(pieces)))

    @cached_property
    def _processor(self) -> SentencePieceProcessor:
        return SentencePieceProcessor(model_proto=base64.b64decode(self.model))
