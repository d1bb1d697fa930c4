"""`hubert align`: when each word and symbol of a transcript is said."""

import logging
from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from hubert_lightning.data.references import report_changes
from hubert_lightning.errors import UserError
from hubert_lightning.frames import SHORT_RATE
from hubert_lightning.inference.forced_alignment import Peak, TooManySymbols, find_peaks
from hubert_lightning.inference.listener import CtcListener, Windows, open_listener
from hubert_lightning.inference.time_files import Interval, Times, open_writer, require_place, words_file
from hubert_lightning.inference.utterances import Utterances, transcribed_utterances
from hubert_lightning.kernels.precision import Precision
from hubert_lightning.models.config import Streams
from hubert_lightning.models.orthography import UNSPACED, tidy
from hubert_lightning.models.vocabulary import BLANK, WORD_END, Vocabulary

log = logging.getLogger(__name__)

# CTC writes a symbol for a frame or two, a little after the middle of its sound, and blanks between. These turn such
# peaks into stretches. Times are in 10 ms frames.
SHARE_OF_GAP = 0.4  # that goes to the earlier of two symbols
PAUSE = 30  # a longer gap between words is silence
BEFORE_PEAK, AFTER_PEAK = 8, 16  # how far a symbol beside silence reaches into it

DOUBTFUL_PROBABILITY = 0.4
IDS_SHOWN = 20


class _Symbol(NamedTuple):
    text: str
    word: int
    peak: Peak


NEEDS_CTC = "To align, fine-tune with a CTC preset."


def align(
    model: str,
    source: list[str],
    out: Path,
    streams: Streams | None = None,
    batch_seconds: float | None = None,
    device: str = "auto",
    precision: Precision = "auto",
) -> dict[str, Any]:
    """Write the times of each transcript's words and symbols, in a form that --phones reads.

    Args:
        model: A fine-tuned model: a checkpoint, a run folder, or a Hugging Face name or folder.
        source: Transcribed audio or video of any length: files, folders, manifests or prepared corpora.
        out: NAME.ctm for the symbols, with the words in NAME.words.ctm, or a folder for a TextGrid per utterance.
        streams: For an audio-visual model: both, audio or lips, which every file must then have. By default, all
            that the model and each file have.
        batch_seconds: Audio encoded at once. It changes speed and memory, not the times.
        device: auto, cpu, cuda or cuda:N.
        precision: `auto` is bf16 where the device has instructions for it.
    """
    out, utterances = Path(out), transcribed_utterances(source)
    require_place(out, utterances)
    listener = open_listener(model, streams, batch_seconds, device, precision)
    if not isinstance(listener, CtcListener):
        raise UserError(f"{model} has a decoder, which gives no times. {NEEDS_CTC}")
    vocabulary, has_words = listener.vocabulary, listener.vocabulary.kind == "characters"
    changes = report_changes((each.text or "" for each in utterances), vocabulary)
    _require_mostly_writable(utterances, vocabulary, changes["unwritable_symbols"], model)

    def align_one(windows: Windows) -> tuple[Times, float] | None:
        utterance = utterances.awaited
        try:
            symbols, num_frames = _find_symbols(windows, utterance.text or "", vocabulary, listener.rate)
        except UserError as error:
            utterances.reject_awaited(UserError(f"{utterance.name}: {error}"))
            return None
        times = _times(symbols, num_frames, listener.rate, has_words)
        return times, fmean(symbol.peak.probability for symbol in symbols)

    aligned, seconds, doubtful = 0, 0.0, []
    with open_writer(out, has_words) as write:
        for utterance, result in listener.apply(align_one, utterances, "align"):
            assert result is not None
            times, probability = result
            write(utterance.id, times)
            aligned, seconds = aligned + 1, seconds + times.length / SHORT_RATE
            if probability < DOUBTFUL_PROBABILITY:
                doubtful.append(utterance.id)
        if not aligned:
            utterances.require_all_good()  # and leave no empty file
    if doubtful:
        shown = ", ".join(doubtful[:IDS_SHOWN])
        log.warning("The model hardly hears the transcripts of %d utterances. Check these: %s", len(doubtful), shown)
    utterances.require_all_good()
    files = {"out": str(out)}
    if has_words and out.suffix.lower() == ".ctm":
        files["words"] = str(words_file(out))
    counts = {"utterances": aligned, "doubtful": len(doubtful), "untranscribed": utterances.passed_over}
    return {**files, **counts, "seconds": seconds, "transcripts": changes}


def _require_mostly_writable(utterances: Utterances, vocabulary: Vocabulary, unwritable: int, model: str) -> None:
    words = (word for each in utterances for word in vocabulary.conform(each.text or "").split())
    if 2 * unwritable > sum(len(vocabulary.split(word)) for word in words):
        examples = " ".join(symbol for symbol in vocabulary.symbols[-8:] if symbol.strip())
        raise UserError(
            f"{model} cannot write most of the transcripts of {utterances.title}. It writes {vocabulary.kind} such as "
            f"{examples}. Give transcripts in those, or a model that was fine-tuned on yours."
        )


def _find_symbols(windows: Windows, text: str, vocabulary: Vocabulary, rate: int) -> tuple[list[_Symbol], int]:
    """The transcript's symbols with their peaks, and the utterance's length in frames."""
    spelling = []  # each symbol, with the number of its word
    for number, word in enumerate(vocabulary.conform(text).split()):
        spelling += [(symbol, number) for symbol in vocabulary.split(word)]
        if WORD_END in vocabulary.numbers:
            spelling.append((WORD_END, number))
    if not spelling:
        raise UserError("its transcript has only punctuation. Correct it, or leave it out.")
    # A symbol that the model lacks, such as a digit, is aligned as a wildcard: one more column, for any sound.
    wildcard, num_frames = len(vocabulary.symbols), 0
    silent = torch.tensor([BLANK, vocabulary.numbers.get(WORD_END, BLANK)])

    def with_wildcard() -> Iterator[tuple[torch.Tensor, bool]]:
        nonlocal num_frames
        for scores, is_last in windows:
            num_frames += len(scores)
            yield torch.cat([scores, scores.index_fill(1, silent, -torch.inf).amax(1, keepdim=True)], 1), is_last

    try:
        peaks = find_peaks(with_wildcard(), [vocabulary.numbers.get(symbol, wildcard) for symbol, _ in spelling], rate)
    except TooManySymbols:
        raise UserError("its transcript goes on after its audio has ended. Cut the two to the same words.") from None
    symbols = [_Symbol(symbol, word, peak) for (symbol, word), peak in zip(spelling, peaks, strict=True)]
    return [symbol for symbol in symbols if symbol.text != WORD_END], num_frames


def _times(symbols: list[_Symbol], num_frames: int, rate: int, has_words: bool) -> Times:
    """Neighbours share the blank frames between their peaks, unless those are a pause."""
    scale = SHORT_RATE // rate
    starts = [symbol.peak.first_frame * scale for symbol in symbols]
    ends = [symbol.peak.end_frame * scale for symbol in symbols]
    for place, (earlier, later) in enumerate(pairwise(symbols)):
        gap = starts[place + 1] - ends[place]
        if gap > PAUSE and (earlier.word != later.word or UNSPACED.match(earlier.text)):
            ends[place] += AFTER_PEAK
            starts[place + 1] -= BEFORE_PEAK
        else:
            ends[place] += round(SHARE_OF_GAP * gap)
            starts[place + 1] = ends[place]
    starts[0], ends[-1] = max(starts[0] - BEFORE_PEAK, 0), min(ends[-1] + AFTER_PEAK, num_frames * scale)

    intervals = [Interval(start, end, symbol.text) for start, end, symbol in zip(starts, ends, symbols, strict=True)]
    words = []
    if has_words:
        for _, places in groupby(range(len(symbols)), lambda place: symbols[place].word):
            own = [intervals[place] for place in places]
            words.append(Interval(own[0].start, own[-1].end, tidy("".join(each.label for each in own))))
    return Times(intervals, words, num_frames * scale)
