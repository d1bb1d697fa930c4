"""Beam search with an n-gram model, through flashlight: among a list of words, or symbol by symbol."""

import logging
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.inference.language_model import SPACE, UNKNOWN, load_kenlm, read_words
from hubert_lightning.models.orthography import TAG, UNSPACED, tidy
from hubert_lightning.models.vocabulary import BLANK, WORD_END, Vocabulary
from hubert_lightning.system.text import read_lines

log = logging.getLogger(__name__)

BEAM, BEAM_THRESHOLD = 100, 50.0
SYMBOLS_TRIED = 20  # at each frame, where no word list narrows them down
WORDS_PER_SPELLING = 6  # the most that flashlight holds
SPACES = (SPACE, "<space>", "<sp>", "\u2581")  # as we, wav2letter, ESPnet and SentencePiece write it
PAUSE_SECONDS, SEARCH_BACK_SECONDS = 0.5, 20


class Weights(NamedTuple):
    lm_weight: float
    word_score: float


def open_search(
    vocabulary: Vocabulary,
    rate: int,
    lm: Path,
    lexicon: Path | None = None,
    beam: int | None = None,
    lm_weight: float | None = None,
    word_score: float | None = None,
) -> "BeamSearch":
    """The language model's own 1-grams tell whether it is over words or over the recogniser's symbols."""
    lm, words = Path(lm), read_words(Path(lm))
    search: BeamSearch
    if words is not None and (vocabulary.kind == "phones" or _is_over_characters(words)):
        if lexicon:
            raise UserError(f"{lm} is searched symbol by symbol, with no list of words. Leave out --lexicon.")
        search = SymbolSearch(vocabulary, rate, beam or BEAM, lm, words)
    else:
        search = WordSearch(vocabulary, rate, beam or BEAM, lm, words, Path(lexicon) if lexicon else None)
    search.weights = Weights(
        search.weights.lm_weight if lm_weight is None else lm_weight,
        search.weights.word_score if word_score is None else word_score,
    )
    return search


class BeamSearch(ABC):
    """A recording of more than one window is searched in pieces, cut at pauses, so that memory stays bounded."""

    weights: Weights
    """They may be changed between searches."""
    lm_weights: ClassVar[tuple[float, ...]]
    word_scores: ClassVar[tuple[float, ...]]
    """These two are what tuning tries, unless it is given others."""

    def __init__(self, vocabulary: Vocabulary, rate: int, beam: int) -> None:
        self.vocabulary, self._rate, self._beam = vocabulary, rate, beam
        self._word_end = vocabulary.numbers.get(WORD_END, BLANK)
        self._silent = sorted({BLANK, self._word_end})

    @abstractmethod
    def _search(self, scores: Tensor, is_last: bool) -> list[int]:
        """The best path through one piece."""

    def path(self, windows: Iterable[tuple[Tensor, bool]]) -> list[int]:
        """A symbol for each frame of an utterance, from its successive (frames, symbols) log probabilities."""
        path: list[int] = []
        held = torch.empty(0, len(self.vocabulary.symbols))
        for window, is_last in windows:
            scores = torch.cat([held, window])
            cut = len(scores) if is_last else self._pause(scores)
            path += self._search(scores[:cut], is_last)
            held = scores[cut:]
        return path

    def _decode(self, decoder: Any, scores: Tensor) -> list[int]:
        # One more frame lets the last word end even if the model wrote no word end after it.
        closing = torch.full((1, scores.shape[1]), -BEAM_THRESHOLD)
        closing[0, self._silent] = 0
        piece = torch.cat([scores, closing])
        return decoder.decode(piece.data_ptr(), *piece.shape)[0].tokens[1 : len(scores) + 1]

    def _pause(self, scores: Tensor) -> int:
        """The frame after the recent word end, or long silence, that has the most silence around it."""
        recent, reach = scores[-SEARCH_BACK_SECONDS * self._rate :], int(PAUSE_SECONDS * self._rate)
        silent = recent[:, self._silent].exp().sum(1)
        around = torch.nn.functional.avg_pool1d(silent[None], 2 * reach + 1, 1, reach)[0]
        return len(scores) - len(recent) + int((around + (recent.argmax(1) == self._word_end)).argmax()) + 1


class WordSearch(BeamSearch):
    """Writes only the words of the language model, or of a lexicon, each in the recogniser's case and symbols."""

    weights = Weights(2.0, -1.0)
    lm_weights = (0.5, 1.0, 2.0, 3.0, 4.0)
    word_scores = (-3.0, -1.0, 0.0, 1.0, 3.0)

    def __init__(
        self, vocabulary: Vocabulary, rate: int, beam: int, lm: Path, lm_words: list[str] | None, lexicon: Path | None
    ) -> None:
        from flashlight.lib.text import decoder

        super().__init__(vocabulary, rate, beam)
        forms = _forms_to_search(vocabulary, lm, lm_words, lexicon)
        words = sorted({word for each in forms.values() for word in each})
        self._model, self._unknown = load_kenlm(lm, [*words, UNKNOWN]), len(words)
        start, numbers = self._model.start(False), {word: number for number, word in enumerate(words)}
        scores = [self._model.score(start, number)[1] for number in range(len(words) + 1)]
        if lm_words is None and len(set(scores)) == 1:
            raise UserError(f"{lm} knows none of the words in {lexicon}. Give the words as its own text had them.")
        self._is_spaced = self._word_end != BLANK and 2 * sum(bool(UNSPACED.match(word)) for word in words) < len(words)
        self._trie = decoder.Trie(len(vocabulary.symbols), self._word_end)
        for written, each in forms.items():
            likeliest = sorted((numbers[word] for word in each), key=scores.__getitem__)[-WORDS_PER_SPELLING:]
            for spelling in self._spellings(written):
                for number in likeliest:
                    self._trie.insert(spelling, number, scores[number])
        self._trie.smear(decoder.SmearingMode.MAX)

    def _spellings(self, written: str) -> list[list[int]]:
        numbers = self.vocabulary.numbers
        longest_first = self.vocabulary.encode(written)
        bodies = [longest_first if self._word_end == BLANK else longest_first[:-1]]
        # A model may have a symbol both whole and in its parts, and write either.
        if all(character in numbers for character in written) and len(written) != len(bodies[0]):
            bodies.append([numbers[character] for character in written])
        if self._is_spaced:
            return [[*body, self._word_end] for body in bodies]
        # With no word end to wait for, a word is over at its last symbol, or at the blank after it.
        endings = [[], *([silent] for silent in self._silent)]
        return [body + ending for body in bodies for ending in endings]

    def _search(self, scores: Tensor, is_last: bool) -> list[int]:
        from flashlight.lib.text import decoder

        options = decoder.LexiconDecoderOptions(
            beam_size=self._beam,
            beam_size_token=min(scores.shape[1], self._beam),
            beam_threshold=BEAM_THRESHOLD,
            lm_weight=self.weights.lm_weight,
            word_score=self.weights.word_score,
            unk_score=-torch.inf,
            sil_score=0,
            log_add=False,
            criterion_type=decoder.CriterionType.CTC,
        )
        search = decoder.LexiconDecoder(
            options, self._trie, self._model, self._word_end, BLANK, self._unknown, [], False
        )
        path = self._decode(search, scores)
        return [*path[:-1], self._word_end] if self._is_spaced and not is_last else path


class SymbolSearch(BeamSearch):
    """For a language model over characters or phones. It can write anything, and `word_score` goes to each symbol."""

    weights = Weights(0.5, 0.0)
    lm_weights = (0.1, 0.25, 0.5, 1.0, 2.0)
    word_scores = (-1.0, 0.0, 1.0, 2.0, 3.0)

    def __init__(self, vocabulary: Vocabulary, rate: int, beam: int, lm: Path, lm_words: list[str]) -> None:
        super().__init__(vocabulary, rate, beam)
        by_form = {vocabulary.in_case(tidy(word)): word for word in lm_words} | {tidy(word): word for word in lm_words}
        space = next((word for word in SPACES if word in lm_words), None)
        self._scores_spaces = space is not None
        # flashlight wants a name of its own for each symbol. KenLM takes those that it lacks for <unk>.
        names = [f"unknown {number}" for number in range(len(vocabulary.symbols))]
        known = 0
        for symbol, number in vocabulary.numbers.items():
            if symbol == WORD_END and space:
                names[number] = space
            elif symbol in by_form and by_form[symbol] != space and not TAG.fullmatch(symbol):
                names[number] = by_form[symbol]
                known += 1
        # Some phones are words too, so a model over words would know a few.
        needed = sum(not TAG.fullmatch(word) for word in lm_words) / 2 if vocabulary.kind == "phones" else 0
        if known <= needed:
            raise UserError(f"{lm} is not over the model's symbols. Build it from transcripts like the model's own.")
        self._model = load_kenlm(lm, names)

    def _search(self, scores: Tensor, is_last: bool) -> list[int]:
        from flashlight.lib.text import decoder

        options = decoder.LexiconFreeDecoderOptions(
            beam_size=self._beam,
            beam_size_token=min(scores.shape[1], self._beam, SYMBOLS_TRIED),
            beam_threshold=BEAM_THRESHOLD,
            lm_weight=self.weights.lm_weight,
            sil_score=0,
            log_add=False,
            criterion_type=decoder.CriterionType.CTC,
        )
        search = decoder.LexiconFreeDecoder(options, self._model, self._word_end, BLANK, [])
        # flashlight has no score for writing a symbol, so each frame that is not blank gets it.
        adjusted = scores + self.weights.word_score
        adjusted[:, BLANK] = scores[:, BLANK]
        if self._scores_spaces or self._word_end == BLANK:
            return self._decode(search, adjusted)
        # The language model has never seen a space. Spaces are hidden from it, and stay where the recogniser put them.
        adjusted[:, BLANK] = scores[:, self._silent].logsumexp(1)
        adjusted[:, self._word_end] = -torch.inf
        path = torch.tensor(self._decode(search, adjusted))
        path[(path == BLANK) & (scores.argmax(1) == self._word_end)] = self._word_end
        return path.tolist()


def _is_over_characters(lm_words: list[str]) -> bool:
    """Single letters may be words too, so it must also have a space, or be in a script that has none."""
    words = [tidy(word) for word in lm_words if not TAG.fullmatch(word)]
    single = [word for word in words if len(word) == 1]
    has_space = any(space in lm_words for space in SPACES)
    is_unspaced = 2 * sum(bool(UNSPACED.match(word)) for word in single) > len(single)
    return len(single) > 0.9 * len(words) and (has_space or is_unspaced)


def _forms_to_search(
    vocabulary: Vocabulary, lm: Path, lm_words: list[str] | None, lexicon: Path | None
) -> dict[str, list[str]]:
    """Each word as the recogniser writes it, with the forms that the language model has for it: The, the, THE."""
    forms = _by_written_form(vocabulary, lm_words or [])
    if lexicon:
        # A lexicon may go on to a pronunciation, and number a word's second one, as in READ(2).
        entries = [re.sub(r"\(\d+\)$", "", line.split()[0]) for _, line in read_lines(lexicon) if line.strip()]
        listed = _by_written_form(vocabulary, entries)
        if lm_words is not None and not listed.keys() & forms.keys():
            raise UserError(f"{lm} knows none of the words in {lexicon}. Leave out --lexicon to search its own.")
        forms = {written: forms.get(written, own) for written, own in listed.items()}
    elif lm_words is None:
        raise UserError(f"{lm} was built without its words. Give them, one per line, as --lexicon.")
    spelt = {written: each for written, each in forms.items() if not vocabulary.unwritable(written)}
    if len(spelt) <= len(forms) / 2:
        raise UserError(
            f"The model can spell only {len(spelt)} of the {len(forms)} words in {lexicon or lm}. "
            "Use words in the script of its transcripts."
        )
    if len(spelt) < len(forms):
        log.info("The model cannot spell %d of the %d words in %s.", len(forms) - len(spelt), len(forms), lexicon or lm)
    return spelt


def _by_written_form(vocabulary: Vocabulary, words: list[str]) -> dict[str, list[str]]:
    forms = defaultdict(list)
    for word in dict.fromkeys(words):
        is_tag = TAG.fullmatch(word) and not vocabulary.alphabet.issuperset(word)
        if not is_tag and word != UNKNOWN and (written := vocabulary.conform(word)):
            forms[written].append(word)
    return forms
