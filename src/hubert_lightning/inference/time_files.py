"""Writing word and symbol times as CTM files or Praat TextGrids."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from hubert_lightning.errors import UserError
from hubert_lightning.frames import SHORT_RATE
from hubert_lightning.inference.options import require_new
from hubert_lightning.inference.utterances import Utterances
from hubert_lightning.prepare.sources.record import without_audio_suffix
from hubert_lightning.system.files import atomic_write

SILENCE = "SIL"  # what `--phones` calls an empty interval of a TextGrid


class Interval(NamedTuple):
    start: int
    """In 10 ms frames, as is `end`."""
    end: int
    label: str


class Times(NamedTuple):
    symbols: list[Interval]
    words: list[Interval]
    """None at all from a model that writes phones, which knows of no words."""
    length: int


def words_file(ctm: Path) -> Path:
    return ctm.with_suffix(".words" + ctm.suffix)


def require_place(out: Path, utterances: Utterances) -> None:
    """Refuse an OUT that could not hold every utterance, or that would lose what is there."""
    is_empty_folder = out.is_dir() and not any(out.iterdir())
    if not is_empty_folder or out.suffix.lower() in (".ctm", ".textgrid"):
        require_new(out)
    if out.suffix.lower() == ".ctm":
        require_new(words_file(out))
        utterances.require_distinct(lambda utterance: utterance.id)
    elif out.suffix.lower() != ".textgrid":
        utterances.require_distinct(lambda utterance: str(_textgrid_name(utterance.id)))
    elif len(utterances) > 1:
        raise UserError(
            f"A TextGrid holds one utterance, and there are {len(utterances)}. Give a folder or a .ctm file."
        )


@contextmanager
def open_writer(out: Path, with_words: bool) -> Iterator[Callable[[str, Times], None]]:
    """Gives a function that takes an utterance's id and times."""
    if out.suffix.lower() == ".textgrid":
        yield lambda id_, times: _write_textgrid(out, times)
    elif out.suffix.lower() != ".ctm":
        yield lambda id_, times: _write_textgrid(out / _textgrid_name(id_), times)
    else:
        with ExitStack() as stack:
            symbols = stack.enter_context(atomic_write(out))
            words = stack.enter_context(atomic_write(words_file(out))) if with_words else None

            def write(id_: str, times: Times) -> None:
                symbols.write(_ctm_lines(id_, _with_gaps(times.symbols, times.length, SILENCE)))
                if words:
                    words.write(_ctm_lines(id_, times.words))

            yield write


def _ctm_lines(id_: str, intervals: list[Interval]) -> bytes:
    separator = " " if len(id_.split()) == 1 else "\t"  # tabs keep an id with spaces whole
    lines = []
    for start, end, label in intervals:
        fields = [id_, "1", f"{start / SHORT_RATE:.2f}", f"{(end - start) / SHORT_RATE:.2f}", label]
        lines.append(separator.join(fields) + "\n")
    return "".join(lines).encode(errors="backslashreplace")


def _with_gaps(intervals: list[Interval], length: int, label: str) -> list[Interval]:
    filled, reached = [], 0
    for interval in [*intervals, Interval(length, length, label)]:
        if interval.start > reached:
            filled.append(Interval(reached, interval.start, label))
        filled.append(interval)
        reached = interval.end
    return filled[:-1]


def _textgrid_name(id_: str) -> Path:
    """Where files share a name, their ids are paths. Those become folders, and none leads out of OUT."""
    name = without_audio_suffix(id_)
    return Path(*(part for part in PurePosixPath(f"{name}.TextGrid").parts if part.strip("/") and part != ".."))


def _write_textgrid(path: Path, times: Times) -> None:
    from praatio import textgrid

    grid = textgrid.Textgrid()
    for name, intervals in (("words", times.words), ("phones", times.symbols)):
        if intervals:
            entries = [(start / SHORT_RATE, end / SHORT_RATE, label) for start, end, label in intervals]
            grid.addTier(textgrid.IntervalTier(name, entries, 0, times.length / SHORT_RATE))
    path.parent.mkdir(parents=True, exist_ok=True)
    grid.save(str(path), "long_textgrid", includeBlankSpaces=True)
