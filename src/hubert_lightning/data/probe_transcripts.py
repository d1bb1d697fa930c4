"""The DataModule for probes that read phones or characters."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.data.batch import Examples
from hubert_lightning.data.lexicon import Lexicon
from hubert_lightning.data.transcripts import TranscriptData
from hubert_lightning.errors import UserError
from hubert_lightning.models.clip import Clip

log = logging.getLogger(__name__)


class ProbeTranscripts(TranscriptData):
    """Whole utterances that are never masked, with their transcripts or the phones that a lexicon gives for them."""

    def __init__(self, lexicon: str | None = None, **kwargs: Any) -> None:
        """Whole utterances with their transcripts.

        Args:
            lexicon: With phones as the symbols, a file of words and their phones. Without it, the transcripts are
                phones already.
        """
        self.lexicon = Lexicon(Path(lexicon)) if lexicon else None
        super().__init__(mask_probability=0, mask_span=1, **kwargs)
        if lexicon:
            self.lacking = "have no transcript, or a word that the lexicon lacks"
            for corpus in (*self.corpora["valid"], *self.corpora["test"]):
                self._report_unscored(corpus)

    def stand_in(self, clips: list[Clip], mask: np.ndarray) -> Examples:
        return super().stand_in(clips, np.zeros_like(mask))

    def text_of(self, entry: dict[str, Any]) -> str | None:
        return self.lexicon.phones_of(entry.get("text", "")) if self.lexicon else super().text_of(entry)

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"lexicon": self.lexicon and self.lexicon.fingerprint}

    def _report_unscored(self, corpus: Corpus) -> None:
        unscored = sum(self.text_of(entry) is None for entry in corpus.metadata())
        if unscored == len(corpus):
            raise UserError(f"All the utterances of {corpus.location} {self.lacking}. Give a fuller lexicon.")
        if unscored:
            log.warning("Not scored, because they %s: %d utterances of %s", self.lacking, unscored, corpus.location)
