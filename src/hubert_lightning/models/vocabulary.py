"""The symbols that a recogniser writes."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Literal, NamedTuple, Self

BLANK = 0
WORD_END = " "

Kind = Literal["characters", "phones"]


class Word(NamedTuple):
    text: str
    first_frame: int
    end_frame: int


def tidy(text: str) -> str:
    """One spelling for accents that can be typed two ways, and single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def spell(text: str, kind: Kind) -> list[str]:
    """Phones are written with spaces between them. In characters, every word is followed by WORD_END."""
    words = tidy(text).split()
    return words if kind == "phones" else [symbol for word in words for symbol in word + WORD_END]


@dataclass(frozen=True)
class Vocabulary:
    symbols: list[str]
    """By output. The first, CTC's blank, is empty."""
    kind: Kind = "characters"

    @classmethod
    def of(cls, texts: Iterable[str], kind: Kind) -> Self:
        return cls(["", *sorted({symbol for text in texts for symbol in spell(text, kind)})], kind)

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {symbol: number for number, symbol in enumerate(self.symbols)}

    def encode(self, text: str) -> list[int]:
        """Symbols that the model cannot write are left out."""
        return [self.numbers[symbol] for symbol in spell(text, self.kind) if symbol in self.numbers]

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
