"""The symbols that a recogniser writes."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import Literal, NamedTuple, Self

from hubert_lightning.models.orthography import TAG, lower_case, normalise, tidy, upper_case, without_punctuation

BLANK = 0
WORD_END = " "

Kind = Literal["characters", "phones"]


class Word(NamedTuple):
    text: str
    first_frame: int
    end_frame: int


def spell(text: str, kind: Kind) -> list[str]:
    """Phones are written with spaces between them. In characters, every word is followed by WORD_END."""
    words = tidy(text).split()
    return words if kind == "phones" else [symbol for word in words for symbol in word + WORD_END]


def frames_needed(symbols: Sequence[str] | Sequence[int]) -> int:
    """CTC needs a frame for each symbol, and one for a blank between two that are the same."""
    return len(symbols) + sum(one == following for one, following in pairwise(symbols))


@dataclass(frozen=True)
class Vocabulary:
    """A recogniser's outputs, and how any transcript is written with them."""

    symbols: list[str]
    """By output. The first, CTC's blank, is empty."""
    kind: Kind = "characters"
    fold_case: bool = False
    """Whether the training transcripts were put into lower case."""
    drop_punctuation: bool = False
    """Whether they lost their punctuation."""

    @classmethod
    def of(cls, texts: Iterable[str], kind: Kind, fold_case: bool = False, drop_punctuation: bool = False) -> Self:
        symbols: set[str] = set()
        for text in texts:
            symbols.update(spell(normalise(text, fold_case, drop_punctuation), kind))
        return cls(["", *sorted(symbols)], kind, fold_case, drop_punctuation)

    @cached_property
    def numbers(self) -> dict[str, int]:
        """Each symbol's output, also under its form in a tidy text. There U+09DF, for one, is two characters."""
        numbers = {symbol: number for number, symbol in enumerate(self.symbols)}
        return {unicodedata.normalize("NFC", symbol): number for symbol, number in numbers.items()} | numbers

    @cached_property
    def alphabet(self) -> frozenset[str]:
        """The characters that the model can write."""
        written = "".join(symbol for symbol in self.numbers if not TAG.fullmatch(symbol))
        return frozenset(written + " " if self.kind == "phones" else written)

    @cached_property
    def case(self) -> Literal["lower", "upper"] | None:
        """None if the model writes both, or a script that has neither."""
        has_lower = any(character.islower() for character in self.alphabet - {"ß"})  # which serves both
        has_upper = any(character.isupper() for character in self.alphabet)
        if has_lower == has_upper:
            return None
        return "lower" if has_lower else "upper"

    def conform(self, text: str) -> str:
        """A transcript as the model would write it: in its case, and without the punctuation that it lacks.

        Letters and digits that it cannot write are kept, so that they count as errors.
        """
        text = normalise(text, self.fold_case, self.drop_punctuation)
        if self.alphabet.issuperset(text):
            return text
        text = without_punctuation(self.in_case(text), self.alphabet)
        return text if " " in self.alphabet else text.replace(" ", "")

    def in_case(self, text: str) -> str:
        if self.case is None:
            return text
        change = lower_case if self.case == "lower" else upper_case
        return " ".join(word if word in self.numbers else change(word, self.alphabet) for word in text.split())

    def split(self, word: str) -> list[str]:
        """A tidy word's symbols, the longest first. A character that the model cannot write stands for itself."""
        if self.kind == "phones":
            return [word]
        symbols: list[str] = []
        for symbol in self._next_symbol.findall(word):
            parts = unicodedata.normalize("NFD", symbol)  # some vocabularies have accents, or jamo, by themselves
            if symbol not in self.numbers and all(part in self.numbers for part in parts):
                symbols += parts
            else:
                symbols.append(symbol)
        return symbols

    @cached_property
    def _next_symbol(self) -> re.Pattern[str]:
        long = sorted((symbol for symbol in self.numbers if len(symbol) > 1), key=len, reverse=True)
        return re.compile("|".join([*map(re.escape, long), "."]))

    def unwritable(self, text: str) -> list[str]:
        return [symbol for word in tidy(text).split() for symbol in self.split(word) if symbol not in self.numbers]

    def encode(self, text: str) -> list[int]:
        """Symbols that the model cannot write are left out."""
        symbols = []
        for word in tidy(text).split():
            symbols += self.split(word) if self.kind == "phones" else [*self.split(word), WORD_END]
        return [self.numbers[symbol] for symbol in symbols if symbol in self.numbers]

    def words(self, path: Sequence[int]) -> list[Word]:
        """Read a symbol per frame by CTC's rule: merge repeats, then drop blanks. Each phone counts as a word."""
        words: list[Word] = []
        frame, in_word = 0, False
        for number, run in groupby(path):
            start, frame = frame, frame + len(list(run))
            if (symbol := self.symbols[number]) == WORD_END:
                in_word = False
            elif symbol and in_word:
                words[-1] = Word(words[-1].text + symbol, words[-1].first_frame, frame)
            elif symbol:
                words.append(Word(symbol, start, frame))
                in_word = self.kind == "characters"
        return words

    def decode(self, path: Sequence[int]) -> str:
        return " ".join(word.text for word in self.words(path))
