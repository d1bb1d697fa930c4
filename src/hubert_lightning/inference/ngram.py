"""A word n-gram model from a corpus's transcripts."""

import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.errors import UserError
from hubert_lightning.models.vocabulary import tidy
from hubert_lightning.system.files import write_text

START, END, UNKNOWN = "<s>", "</s>", "<unk>"
ORDERS = range(2, 7)  # what KenLM reads
NEVER = -99.0

Gram = tuple[str, ...]


def ngram(corpus: list[str], arpa: Path, order: int = 3) -> dict[str, Any]:
    """Build a language model for `hubert transcribe --lm`, with Witten-Bell smoothing, in memory.

    Args:
        corpus: A prepared corpus with transcripts, or several.
        arpa: The file to write.
        order: Words in an n-gram.
    """
    if order not in ORDERS:
        raise UserError(f"--order must be from {ORDERS[0]} to {ORDERS[-1]}.")
    if Path(arpa).exists():
        raise UserError(f"{arpa} exists already. Delete it, or choose another name.")
    followers: dict[Gram, Counter[str]] = defaultdict(Counter)
    corpora = list(map(Corpus, corpus))
    for each in corpora:
        if not each.header["transcribed"]:
            raise UserError(f"{each.location} has no transcripts. Give only corpora that have them.")
    for entry in (entry for each in corpora for entry in each.metadata() if entry.get("text")):
        words = [START, *(word for word in tidy(entry["text"]).split() if word not in (START, END)), END]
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

    by_order = [sorted(gram for gram in probability if len(gram) == size) for size in range(1, order + 1)]
    by_order = [grams for grams in by_order if grams]
    lines = ["\\data\\", *(f"ngram {size}={len(grams)}" for size, grams in enumerate(by_order, 1))]
    for size, grams in enumerate(by_order, 1):
        lines += ["", f"\\{size}-grams:"]
        for gram in grams:
            backoff = f"\t{math.log10(left_over[gram]):.6f}" if gram in left_over else ""
            lines.append(
                f"{math.log10(probability[gram]) if probability[gram] else NEVER:.6f}\t{' '.join(gram)}{backoff}"
            )
    write_text(Path(arpa), "\n".join([*lines, "", "\\end\\", ""]))
    return {f"{size}-grams": len(grams) for size, grams in enumerate(by_order, 1)}
