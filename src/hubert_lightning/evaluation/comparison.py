"""Putting a reference and a hypothesis into one form, so that only the recogniser's own mistakes are counted."""

from dataclasses import dataclass

from hubert_lightning.evaluation.error_rates import Errors
from hubert_lightning.models.orthography import normalise
from hubert_lightning.models.vocabulary import Vocabulary


@dataclass(frozen=True)
class Comparison:
    vocabulary: Vocabulary
    fold_case: bool = False
    drop_punctuation: bool = False
    other: Vocabulary | None = None
    """In a paired test, the second model's. Neither is then blamed for a case or a mark that it cannot write."""

    def __call__(self, reference: str, hypothesis: str) -> Errors:
        if self.other:
            return Errors.between(self.form(reference), self.form(hypothesis))
        return Errors.between(self.form(reference), normalise(hypothesis, self.fold_case, self.drop_punctuation))

    def form(self, text: str) -> str:
        """Of a text that the model did not write itself."""
        text = self.vocabulary.conform(text)
        if self.other:
            text = self.other.conform(text)
        return normalise(text, self.fold_case, self.drop_punctuation)
