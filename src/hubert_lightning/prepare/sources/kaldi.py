"""A Kaldi data folder."""

import re
from collections.abc import Iterator
from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources.record import Listing, Record
from hubert_lightning.system.text import parse_times, read_keyed_lines


def open_kaldi(folder: Path) -> Listing:
    scp = folder / "wav.scp"
    paths = read_keyed_lines(scp)
    for id_, path in paths.items():
        if path.endswith("|") or path.startswith("|"):
            raise UserError(f"{scp} gives a command for {id_}, and commands are never run. Give the audio file's path.")
        if path in ("", "-") or re.search(r"\.ark:\d+$", path):
            raise UserError(f"{scp} gives {path!r} for {id_}, which is not an audio file. Give the audio file's path.")
    return Listing(_find_root(folder, paths), _records(folder, paths))


def _find_root(folder: Path, paths: dict[str, str]) -> Path:
    """Kaldi runs from the recipe's folder, which is usually two above the data folder."""
    relative = [path for path in paths.values() if not path.startswith("/")][:100]
    roots = [folder, *folder.absolute().parents[:3], Path.cwd()]
    return max(roots, key=lambda root: sum((root / path).exists() for path in relative))


def _records(folder: Path, paths: dict[str, str]) -> Iterator[Record]:
    tables = [
        read_keyed_lines(folder / name) if (folder / name).is_file() else {} for name in ("text", "utt2spk", "utt2lang")
    ]

    def record(id_: str, recording: str, start: float | None = None, end: float | None = None) -> Record:
        text, speaker, language = (table.get(id_) or None for table in tables)
        return Record(paths[recording], id_, text, speaker, language, start, end, id_is_given=True)

    segments = folder / "segments"
    if not segments.exists():
        yield from (record(id_, id_) for id_ in paths)
        return
    for id_, line in read_keyed_lines(segments).items():
        cells = line.split()
        if len(cells) != 3 or cells[0] not in paths:
            raise UserError(f"In {segments}, {id_} must be followed by a recording from wav.scp, a start and an end.")
        try:
            yield record(id_, cells[0], *parse_times(cells[1], None if cells[2] == "-1" else cells[2]))
        except ValueError as error:
            raise UserError(f"In {segments}, {id_} {error}") from None
