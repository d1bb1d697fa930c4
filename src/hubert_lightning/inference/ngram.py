"""An n-gram model over words or characters, from plain text or any source's transcripts."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.storage import is_url
from hubert_lightning.errors import UserError
from hubert_lightning.inference.language_model import END, SPACE, START, UNKNOWN
from hubert_lightning.inference.options import require_new
from hubert_lightning.inference.utterances import is_listing
from hubert_lightning.models.orthography import is_unspaced, normalise
from hubert_lightning.prepare.sources import open_source
from hubert_lightning.prepare.sources.ldc import lists_turns
from hubert_lightning.prepare.sources.record import is_audio
from hubert_lightning.system.files import write_text
from hubert_lightning.system.text import read_keyed_lines, read_lines

log = logging.getLogger(__name__)

ORDERS = range(2, 7)  # what KenLM reads
USUAL_ORDERS = {"words": 3, "characters": 5}
NEVER = -99.0
LINES_TO_JUDGE_BY = 5

Gram = tuple[str, ...]


def ngram(
    text: list[str],
    arpa: Path,
    order: int | None = None,
    unit: Literal["auto", "words", "characters"] = "auto",
    fold_case: bool = False,
    drop_punctuation: bool = False,
) -> dict[str, Any]:
    """Build a language model for --lm, with Witten-Bell smoothing, in memory.

    Args:
        text: Text files with a sentence to a line, or transcribed folders, manifests or prepared corpora.
        arpa: The file to write.
        order: Units in an n-gram. Default: 3 words, or 5 characters.
        unit: `auto` is characters for text in a script with no spaces, such as Chinese, Japanese or Thai.
        fold_case: Put the text into lower case.
        drop_punctuation: Take its punctuation out, as fine-tuning does.
    """
    if order is not None and order not in ORDERS:
        raise UserError(f"--order must be from {ORDERS[0]} to {ORDERS[-1]}.")
    require_new(Path(arpa))
    sentences: list[str] = []
    for source in text:
        own = [normalise(each or "", fold_case, drop_punctuation) for each in _read_sentences(str(source))]
        if not any(own):
            raise UserError(f"{source} has no transcripts or text. Give sources that have some, or text files by name.")
        sentences += filter(None, own)
    if unit == "auto":
        unit = "characters" if is_unspaced(sentences) else "words"
        if unit == "characters":
            log.info("The text has no spaces between its words, so the model is over characters.")
    by_order = _witten_bell((_units(sentence, unit) for sentence in sentences), order or USUAL_ORDERS[unit])

    lines = ["\\data\\", *(f"ngram {size}={len(grams)}" for size, grams in enumerate(by_order, 1))]
    for size, grams in enumerate(by_order, 1):
        lines += ["", f"\\{size}-grams:", *grams]
    write_text(Path(arpa), "\n".join([*lines, "", "\\end\\", ""]))
    return {"unit": unit} | {f"{size}-grams": len(grams) for size, grams in enumerate(by_order, 1)}


def _read_sentences(source: str) -> Iterator[str | None]:
    """No audio is read, and none need be there."""
    path = Path(source)
    if is_url(source) or Corpus.exists(source):
        return (entry.get("text") for entry in Corpus(source).metadata())
    if path.name.endswith(".trans.txt") or (path.name == "text" and path.with_name("wav.scp").exists()):
        return iter(read_keyed_lines(path).values())  # LibriSpeech and Kaldi begin each line with an id
    if path.is_dir() or is_audio(path.name) or _is_manifest(path) or lists_turns(path):
        return (record.text for record in open_source(path).records)
    return (line for _, line in read_lines(path))


def _is_manifest(path: Path) -> bool:
    """A .txt file may be either. A manifest has cells that name audio files."""
    if ".txt" not in path.name.lower():
        return is_listing(path.name)
    for _, line in islice(read_lines(path), LINES_TO_JUDGE_BY):
        cells = re.split(r"[\t,;|]", line)
        if len(cells) > 1 and any(is_audio(cell.strip(' "')) for cell in cells):
            return True
    return False


def _units(sentence: str, unit: str) -> list[str]:
    words = [word for word in sentence.split() if word not in (START, END)]
    if unit == "words":
        return words
    return [character for word in words for character in word + SPACE]  # a recogniser ends the last word too


def _witten_bell(sentences: Iterable[list[str]], order: int) -> list[list[str]]:
    """For each order, its lines of an ARPA file."""
    followers: dict[Gram, Counter[str]] = defaultdict(Counter)
    for sentence in sentences:
        words = [START, *sentence, END]
        for place in range(1, len(words)):
            for first in range(max(0, place - order + 1), place + 1):
                followers[tuple(words[first:place])][words[place]] += 1

    followers[()][UNKNOWN] += 0
    # A context leaves to its shorter self a share that grows with the number of different words that follow it.
    left_over = {context: len(counts) / (len(counts) + counts.total()) for context, counts in followers.items()}
    probability: dict[Gram, float] = {(START,): 0.0}
    for context in sorted(followers, key=len):
        counts, share, total = followers[context], left_over[context], followers[context].total()
        for word, count in counts.items():
            shorter = probability[*context[1:], word] if context else 1 / len(counts)
            probability[*context, word] = (1 - share) * count / total + share * shorter

    by_order: list[list[str]] = [[] for _ in range(max(map(len, probability)))]
    for gram in sorted(probability):
        logarithm = math.log10(probability[gram]) if probability[gram] else NEVER
        backoff = f"\t{math.log10(left_over[gram]):.6f}" if gram in left_over else ""
        by_order[len(gram) - 1].append(f"{logarithm:.6f}\t{' '.join(gram)}{backoff}")
    return by_order
