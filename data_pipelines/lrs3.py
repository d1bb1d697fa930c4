"""LRS3 (Afouras, Chung and Zisserman, 2018). It is not freely downloadable, so this starts from your own copy."""

import zlib
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from steps import choose, prepare_set, run

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources.record import Record
from hubert_lightning.system.text import line_error, parse_seconds, read_lines

SETS = {"train-433": ["pretrain", "trainval"], "train-30": ["trainval"], "valid": ["trainval"], "test": ["test"]}
VALID_ONE_IN = 25  # talks, which leaves about the paper's 1,200 utterances
MAX_SECONDS = 15.0
MARGIN_SECONDS = 0.2  # kept on either side of a piece's words, where the pause allows


class Word(NamedTuple):
    text: str
    start: float
    end: float


def lrs3(
    release: Path,
    root: Path,
    sets: str = "train-433,train-30,valid,test",
    workers: int | None = None,
    manifest_only: bool = False,
) -> None:
    """Prepare a corpus with video for each set. Run it again to continue.

    Args:
        release: The folder that holds pretrain/, trainval/ and test/.
        root: The folder for manifests and corpora.
        sets: Names with commas between them. valid is trainval's clips of one talk in 25, which no train set has.
        workers: Processes to prepare with. By default, one per core.
        manifest_only: Stop at the manifests, to prepare them later or on a cluster.
    """
    release = release.resolve()
    names = choose("LRS3", "set", sets, SETS)
    for name in names:
        for split in SETS[name]:
            if not any((release / split).glob("*/*.mp4")):
                raise UserError(f"{release} has no {split}/TALK/CLIP.mp4. Unpack LRS3 and give that folder.")
    for name in names:
        prepare_set(root, name, clips(release, name), workers, manifest_only, video=True)


def clips(release: Path, name: str) -> Iterator[Record]:
    for split in SETS[name]:
        for file in sorted((release / split).glob("*/[!.]*.mp4")):
            talk = file.parent.name
            if name != "test" and (zlib.crc32(talk.encode()) % VALID_ONE_IN == 0) != (name == "valid"):
                continue
            text, words = read_annotation(file.with_suffix(".txt"))
            record = Record(str(file), f"{split}/{talk}/{file.stem}", text, talk, "en", id_is_given=True)
            if split != "pretrain" or not words:
                yield record
                continue
            for piece, start, end in cut_between_words(words):
                yield record._replace(id=f"{record.id}@{start:.2f}", text=spoken(piece), start=start, end=end)


def read_annotation(path: Path) -> tuple[str | None, list[Word]]:
    """A `Text:` line, other facts, and in pretrain a table of `WORD START END ASDSCORE`."""
    text, words, in_table = None, [], False
    for number, line in read_lines(path):
        cells = line.split()
        if in_table and cells:
            try:
                word, start, end = cells[:3]
                words.append(Word(word, parse_seconds(start), parse_seconds(end)))
            except ValueError:
                raise line_error(path, number, "is not a word, a start and an end. Correct it.") from None
        elif cells[:1] == ["Text:"]:
            text = spoken(cells[1:])
        in_table |= cells[:3] == ["WORD", "START", "END"]
    return text, words


def spoken(words: list[str]) -> str | None:
    """Braces mark noises, such as {LG} for laughter."""
    return " ".join(word for word in words if not word.startswith("{")) or None


def cut_between_words(words: list[Word]) -> Iterator[tuple[list[str], float, float]]:
    """Pieces of at most MAX_SECONDS with their times, each ended at the longest pause after a third of that."""
    pauses = [after.start - word.end for word, after in pairwise(words)]
    margins = [MARGIN_SECONDS, *(min(MARGIN_SECONDS, pause / 2) for pause in pauses), MARGIN_SECONDS]
    ends = [word.end + margin for word, margin in zip(words, margins[1:], strict=True)]
    first = 0
    while first < len(words):
        start, last = max(0.0, words[first].start - margins[first]), first
        while last + 1 < len(words) and ends[last + 1] - start <= MAX_SECONDS:
            last += 1
        if last + 1 < len(words):
            late = [place for place in range(last, first - 1, -1) if ends[place] - start >= MAX_SECONDS / 3]
            last = max(late, key=lambda place: round(pauses[place], 2), default=last)
        times = round(start, 3), round(min(ends[last], start + MAX_SECONDS), 3)
        if times[0] < times[1]:
            yield [word.text for word in words[first : last + 1]], *times
        first = last + 1


if __name__ == "__main__":
    run(lrs3)
