"""The stretches of speech that ABX compares: from phone times, or from a ZeroSpeech item file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from hubert_lightning.errors import UserError
from hubert_lightning.evaluation.alignments import MAX_SECONDS, Alignments
from hubert_lightning.frames import SHORT_RATE
from hubert_lightning.system.text import line_error, parse_times, read_lines, split_fields

TICKS = 10**9  # to a second. In whole numbers, a time on the edge between two frames is always on the same side.
COLUMNS = ("#file", "onset", "offset", "#phone", "prev-phone", "next-phone", "speaker")
PAUSE = ""
NOT_SPEECH = re.compile(r"sil|sp|spn|nsn|pau|epi|h#|<.+>|\+.+\+|\[.+\]", re.IGNORECASE)
MAX_GAP_FRAMES = 2  # of 10 ms between neighbours, which rounding alone can give

Span = Literal["triphone", "phone"]


class Item(NamedTuple):
    utterance: str
    onset: int
    """In TICKS from the start of the utterance, as is `offset`."""
    offset: int
    phone: str
    neighbours: tuple[str, str]
    speaker: str | None

    def frames(self, rate: int) -> range:
        """Those whose centres lie within the item, ends included."""
        first = -((TICKS // 2 - self.onset * rate) // TICKS)
        last = (self.offset * rate - TICKS // 2) // TICKS
        return range(first, last + 1)


def is_item_file(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix.lower() in (".item", ".textgrid"):  # a TextGrid may be UTF-16
        return path.suffix.lower() == ".item"
    first = next((line for _, line in read_lines(path) if line.strip()), "")
    return "#file" in first and "#phone" in first


def read_items(path: Path) -> Iterator[Item]:
    lines = ((number, line) for number, line in read_lines(path) if line.strip(" \t;,"))
    _, header = next(lines, (0, ""))
    separator = next((each for each in "\t;," if each in header), None)  # as a spreadsheet saves it
    names = split_fields(header, separator)
    if missing := [name for name in COLUMNS if name not in names]:
        raise UserError(f"{path} has no column {missing[0]}. An item file's first line is: {' '.join(COLUMNS)}.")
    places = [names.index(name) for name in COLUMNS]
    for number, line in lines:
        fields = split_fields(line, separator)
        if len(fields) != len(names) or not all(fields[place] for place in places):
            raise line_error(path, number, f"does not fill the {len(names)} columns of the first line. Correct it.")
        utterance, onset, offset, phone, before, after, speaker = (fields[place] for place in places)
        try:
            start, end = parse_times(onset, offset)
        except ValueError as fault:
            raise line_error(path, number, str(fault)) from None
        if end is None or end > MAX_SECONDS:
            raise line_error(path, number, "lies beyond 24 hours. Give the times in seconds.")
        yield Item(utterance, round(start * TICKS), round(end * TICKS), phone, (before, after), speaker)


def aligned_items(alignments: Alignments, speakers: dict[str, str | None], span: Span) -> Iterator[Item]:
    """An item for each phone of the utterances in `speakers`. A pause is no item, and no part of a triphone.

    A pause is a mark for silence or noise, a gap in the times, or either end of an utterance.
    """
    names = [PAUSE if NOT_SPEECH.fullmatch(phone) else phone for phone in alignments.phones]
    for utterance, speaker in speakers.items():
        rows = alignments.spans[utterance].tolist()
        for place, (start, end, number) in enumerate(rows):
            before = after = PAUSE
            if place > 0 and start - rows[place - 1][1] <= MAX_GAP_FRAMES:
                before = names[rows[place - 1][2]]
            if place + 1 < len(rows) and rows[place + 1][0] - end <= MAX_GAP_FRAMES:
                after = names[rows[place + 1][2]]
            if names[number] == PAUSE or (span == "triphone" and PAUSE in (before, after)):
                continue
            if span == "triphone":
                start, end = rows[place - 1][0], rows[place + 1][1]
            onset, offset = start * TICKS // SHORT_RATE, end * TICKS // SHORT_RATE
            yield Item(utterance, onset, offset, names[number], (before, after), speaker)
