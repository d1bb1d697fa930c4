"""What every kind of source is turned into."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hubert_lightning.media.decoder_base import BadAudio, Track
from hubert_lightning.media.decoders import open_decoder
from hubert_lightning.media.parquet import Cell, read_cell

log = logging.getLogger(__name__)

AUDIO_SUFFIXES = frozenset(
    "3gp aac ac3 aif aifc aiff amr ape au avi caf flac m4a m4b m4v mka mkv mov mp2 mp3 mp4 mpeg mpg "  # noqa: SIM905
    "oga ogg ogv opus rf64 sph spx w64 wav wave webm wma wmv wv wv1 wv2".split()
)


class Record(NamedTuple):
    """One utterance or recording of a source: where its audio is, and what is known of it."""

    path: str
    """As the source gives it: absolute, or relative to the listing's root."""
    id: str
    text: str | None = None
    speaker: str | None = None
    language: str | None = None
    start: float | None = None
    end: float | None = None
    id_is_given: bool = False
    """An id that was only derived from the file's name gives way to the path when it is not unique."""
    span: tuple[int, int] | None = None
    """The offset and size of the audio, when `path` is an archive."""
    video: str | None = None
    """The file with the pictures, when it is not the one with the audio. Both start at the same moment."""
    channels: tuple[int, ...] = ()
    """As in `Track`."""
    duration: tuple[float, float] | None = None
    """As in `Track`. It is not made an end, as only the file's header can tell whether it cuts anything."""
    cell: Cell | None = None
    """Where the audio is, when `path` is a Parquet file."""

    def file(self, root: Path) -> Path | bytes:
        """The audio file, or its bytes if it lies inside another."""
        if self.cell:
            return read_cell(root / self.path, self.cell)
        if self.span is None:
            return root / self.path
        with (root / self.path).open("rb") as archive:
            return os.pread(archive.fileno(), self.span[1], self.span[0])

    def audio(self, root: Path) -> Track:
        """For `open_decoder`."""
        return Track(self.file(root), self.channels, self.duration)

    def pictures(self, root: Path) -> Path | bytes:
        return root / self.video if self.video else self.file(root)


@dataclass(frozen=True)
class Listing:
    root: Path
    records: Iterator[Record]
    units: Path | None = None
    """A fairseq `.km` file, with a line per record."""


class Header(NamedTuple):
    rate: int = 0
    num_channels: int = 0
    seconds: float = 0.0


def read_header(file: Path | bytes) -> Header:
    """All zeros for a file that cannot be opened, which is reported when its turn comes to be decoded."""
    with suppress(BadAudio), open_decoder(file) as decoder:
        return Header(decoder.rate, decoder.num_channels, decoder.seconds)
    return Header()


def name_unread(kind: str, place: object, names: Iterable[str]) -> None:
    if listed := ", ".join(names):
        log.info("%s of %s that are not read: %s", kind, place, listed)


def stem(path: str) -> str:
    """`Path(path).stem`, ten times faster."""
    name = path.rpartition("/")[2]
    return name.rpartition(".")[0] or name


def is_audio(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in AUDIO_SUFFIXES


def without_audio_suffix(name: str) -> str:
    return name.rpartition(".")[0] if is_audio(name) else name


def is_litter(name: str) -> bool:
    """Hidden files, and what operating systems and storage boxes leave behind."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
