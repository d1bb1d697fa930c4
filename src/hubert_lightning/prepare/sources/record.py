"""What every kind of source is turned into."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

AUDIO_SUFFIXES = frozenset(
    "3gp aac ac3 aif aifc aiff amr ape au avi caf flac m4a m4b m4v mka mkv mov mp2 mp3 mp4 mpeg mpg "  # noqa: SIM905
    "oga ogg ogv opus rf64 sph spx w64 wav wave webm wma wmv wv".split()
)


class Record(NamedTuple):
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

    def audio(self, root: Path) -> Path | bytes:
        if self.span is None:
            return root / self.path
        with (root / self.path).open("rb") as archive:
            return os.pread(archive.fileno(), self.span[1], self.span[0])

    def pictures(self, root: Path) -> Path | bytes:
        return root / self.video if self.video else self.audio(root)


@dataclass(frozen=True)
class Listing:
    root: Path
    records: Iterator[Record]
    units: Path | None = None
    """A fairseq `.km` file, with a line per record."""


def stem(path: str) -> str:
    """`Path(path).stem`, ten times faster."""
    name = path.rpartition("/")[2]
    return name.rpartition(".")[0] or name


def is_audio(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in AUDIO_SUFFIXES


def is_litter(name: str) -> bool:
    """Hidden files, and what operating systems and storage boxes leave behind."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
