"""How much each corpus, or each language within it, counts in a run on several."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.errors import UserError


@dataclass(frozen=True)
class Sampling:
    """By default every second of audio is equally likely."""

    by: Literal["source", "language"] = "source"
    """What the temperature balances."""
    temperature: float = 1.0
    """Each source or language is drawn in proportion to its hours to the power 1 / temperature."""
    weights: list[float] | None = None
    """Each corpus's share of the audio drawn, in the order given, whatever its size."""

    def __post_init__(self) -> None:
        if self.temperature <= 0 or any(weight <= 0 for weight in self.weights or ()):
            raise UserError("sampling.temperature and sampling.weights must be above 0.")
        if self.weights and (self.temperature != 1 or self.by != "source"):
            raise UserError("Give sampling.weights or a sampling temperature, not both.")

    def require_corpora(self, count: int) -> None:
        if self.weights and len(self.weights) != count:
            raise UserError(f"sampling.weights has {len(self.weights)} entries for {count} corpora. Give one for each.")


@dataclass(frozen=True)
class Group:
    corpus: int
    numbers: np.ndarray
    share: float


def mix(corpora: Sequence[Corpus], sampling: Sampling, usable: Sequence[np.ndarray] | None = None) -> list[Group]:
    """Split each corpus's `usable` utterances, or all of them, into groups, each with its share of what is drawn."""
    sampling.require_corpora(len(corpora))
    parts: list[tuple[int, object, np.ndarray]] = []  # corpus, what the temperature sees it as, utterances
    for number, corpus in enumerate(corpora):
        numbers = usable[number] if usable else np.arange(len(corpus))
        if sampling.by == "source":
            parts.append((number, number, numbers))
            continue
        codes = corpus.index["language"][numbers]
        for code in np.unique(codes):
            language = corpus.header["languages"][code]
            if not language:
                raise UserError(
                    f"Some utterances of {corpus.location} have no language to sample by. "
                    "Give its manifest a language column, or use `hubert prepare --language`."
                )
            parts.append((number, language, numbers[codes == code]))
    sizes = np.array([corpora[number].num_samples[numbers].sum() for number, _, numbers in parts], dtype=float)
    totals = np.array([sizes[[other == key for _, other, _ in parts]].sum() for _, key, _ in parts])
    shares = np.array(sampling.weights or sizes / totals * (totals / totals.max()) ** (1 / sampling.temperature))
    return [Group(part[0], part[2], share) for part, share in zip(parts, shares / shares.sum(), strict=True)]
