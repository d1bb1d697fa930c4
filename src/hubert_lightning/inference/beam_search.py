"""Beam search over a word list with an n-gram model, through flashlight."""

from itertools import dropwhile, takewhile
from pathlib import Path

import torch
from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.models.vocabulary import BLANK, WORD_END, Vocabulary, spell
from hubert_lightning.system.text import read_lines

UNKNOWN = "<unk>"
KENLM_MAGIC = b"mmap lm "
BEAM_THRESHOLD = 50.0
PAUSE_SECONDS, SEARCH_BACK_SECONDS = 0.5, 20


class BeamSearch:
    """A recording of more than one window is searched in pieces, cut at pauses, so that memory stays bounded."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        rate: int,
        lm: Path,
        lexicon: Path | None,
        beam: int,
        lm_weight: float,
        word_score: float,
    ) -> None:
        try:
            from flashlight.lib.text import decoder, dictionary
            from flashlight.lib.text.decoder.kenlm import KenLM
        except ImportError:
            raise UserError("Beam search needs the `beam` extra: pip install flashlight-text") from None
        if WORD_END not in vocabulary.numbers:
            raise UserError("Beam search needs a model that writes characters. Leave out --lm.")
        listed = {line.split()[0] for _, line in read_lines(lexicon) if line.strip()} if lexicon else _arpa_words(lm)
        listed -= {"<s>", "</s>", UNKNOWN}
        words = sorted(word for word in listed if vocabulary.numbers.keys() >= set(spell(word, vocabulary.kind)))
        if len(words) <= len(listed) / 2:
            raise UserError(
                f"The model can spell only {len(words)} of the {len(listed)} words in {lexicon or lm}. "
                "Use words in the case and script of its transcripts."
            )
        try:
            self._model = KenLM(str(lm), dictionary.Dictionary([*words, UNKNOWN]))
        except RuntimeError as error:
            raise UserError(f"KenLM cannot read {lm}: {' '.join(str(error).split())}") from None
        self._word_end, size, start = vocabulary.numbers[WORD_END], len(vocabulary.symbols), self._model.start(False)
        self._trie = decoder.Trie(size, self._word_end)
        for number, word in enumerate(words):
            self._trie.insert(vocabulary.encode(word), number, self._model.score(start, number)[1])
        self._trie.smear(decoder.SmearingMode.MAX)
        options = decoder.LexiconDecoderOptions(
            beam,
            min(size, beam),
            BEAM_THRESHOLD,
            lm_weight,
            word_score,
            -torch.inf,
            0,
            False,
            decoder.CriterionType.CTC,
        )
        self._decoder = decoder.LexiconDecoder(
            options, self._trie, self._model, self._word_end, BLANK, len(words), [], False
        )
        self._held, self._rate = torch.empty(0, size), rate

    def advance(self, scores: Tensor, is_last: bool) -> list[int]:
        """Take the next (frames, symbols) log probabilities. Returns a symbol for each frame that is now settled."""
        scores = torch.cat([self._held, scores])
        cut = len(scores) if is_last else self._pause(scores)
        self._held = scores[cut:]
        # One more frame lets the last word end even if the model wrote no word end after it.
        closing = torch.full((1, scores.shape[1]), -BEAM_THRESHOLD)
        closing[0, [BLANK, self._word_end]] = 0
        piece = torch.cat([scores[:cut], closing])
        path = self._decoder.decode(piece.data_ptr(), *piece.shape)[0].tokens[1 : cut + 1]
        return [*path[:-1], self._word_end if not is_last else path[-1]]

    def _pause(self, scores: Tensor) -> int:
        """The frame after the recent word end, or long silence, that has the most silence around it."""
        recent, reach = scores[-SEARCH_BACK_SECONDS * self._rate :], int(PAUSE_SECONDS * self._rate)
        silent = recent[:, [BLANK, self._word_end]].exp().sum(1)
        around = torch.nn.functional.avg_pool1d(silent[None], 2 * reach + 1, 1, reach)[0]
        return len(scores) - len(recent) + int((around + (recent.argmax(1) == self._word_end)).argmax()) + 1


def _arpa_words(lm: Path) -> set[str]:
    with lm.open("rb") as file:
        if file.read(len(KENLM_MAGIC)) == KENLM_MAGIC:
            raise UserError(f"{lm} is a binary model. Give its words, one per line, as --lexicon.")
    lines = dropwhile(lambda line: line != "\\1-grams:", (line.strip() for _, line in read_lines(lm)))
    if not next(lines, None):
        raise UserError(f"{lm} is not an ARPA file. If it is compressed, unpack it first.")
    return {line.split()[1] for line in takewhile(lambda line: line[:1] != "\\", lines) if len(line.split()) > 1}
