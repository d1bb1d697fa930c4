"""A Kaldi data folder."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources.commands import Decoded, mixes_down, read_command
from hubert_lightning.prepare.sources.fields import parse_channels, parse_side
from hubert_lightning.prepare.sources.record import Listing, Record, is_audio, is_litter, name_unread, read_header
from hubert_lightning.prepare.sources.roots import find_root
from hubert_lightning.system.names import composed
from hubert_lightning.system.text import parse_times, read_keyed_lines

READ = ("wav.scp", "segments", "text", "utt2spk", "utt2lang", "reco2file_and_channel")
DERIVED = ("spk2utt", "utt2dur", "reco2dur", "utt2num_frames", "frame_shift")  # these say nothing new


def open_kaldi(scp: Path) -> Listing:
    folder = scp.parent
    entries = read_keyed_lines(scp)
    recordings = {composed(id_): _read_entry(scp, id_, entry) for id_, entry in entries.items()}
    root = find_root(folder, [path for path, _ in recordings.values()])
    names = sorted(file.name for file in folder.iterdir() if file.is_file() and file != scp)
    name_unread("Files", folder, (n for n in names if not (n in READ + DERIVED or is_audio(n) or is_litter(n))))
    mixed = {composed(id_) for id_, entry in entries.items() if mixes_down(entry)}
    _take_sides(folder / "reco2file_and_channel", recordings, mixed, root)
    return Listing(root, _records(folder, list(entries), recordings))


def _read_entry(scp: Path, id_: str, entry: str) -> Decoded:
    if entry.endswith("|") or entry.startswith("|"):
        try:
            return read_command(entry)
        except ValueError as fault:
            raise UserError(
                f"{scp} gives a command for {id_} that does more than decode a file: {fault}. Since commands are never "
                "run, write its output to a file, and give that file's path."
            ) from None
    if entry in ("", "-") or re.search(r"\.ark:\d+$", entry):
        raise UserError(f"{scp} gives {entry!r} for {id_}, which is not an audio file. Give the audio file's path.")
    return entry, ()


def _take_sides(table: Path, recordings: dict[str, Decoded], mixed: set[str], root: Path) -> None:
    """A side is a channel where wav.scp gives the whole of a two-channel file."""
    header = lru_cache(maxsize=1)(read_header)
    sides = {id_: line.split()[-1] for id_, line in _read_table(table).items() if line and id_ not in mixed}
    from_zero = "0" in sides.values()
    for id_, side in sides.items():
        path, channels = recordings.get(id_, ("", ()))
        if path and not channels and header(root / path).num_channels > 1:
            try:
                recordings[id_] = path, parse_side(side, from_zero)
            except ValueError as error:
                raise UserError(f"In {table}, {id_} {error}") from None


def _read_table(path: Path) -> dict[str, str]:
    return {composed(id_): value for id_, value in read_keyed_lines(path).items()} if path.is_file() else {}


def _records(folder: Path, ids: list[str], recordings: dict[str, Decoded]) -> Iterator[Record]:
    tables = [_read_table(folder / name) for name in ("text", "utt2spk", "utt2lang")]

    def record(id_: str, recording: str) -> Record:
        text, speaker, language = (table.get(composed(id_)) or None for table in tables)
        path, channels = recordings[composed(recording)]
        return Record(path, id_, text, speaker, language, id_is_given=True, channels=channels)

    segments = folder / "segments"
    if not segments.exists():
        yield from (record(id_, id_) for id_ in ids)
        return
    for id_, line in read_keyed_lines(segments).items():
        cells = line.split()
        if len(cells) not in (3, 4) or composed(cells[0]) not in recordings:
            raise UserError(f"In {segments}, {id_} must be followed by a recording from wav.scp, a start and an end.")
        whole = record(id_, cells[0])
        try:
            start, end = parse_times(cells[1], None if re.fullmatch(r"-1(\.0*)?", cells[2]) else cells[2])
            # A fifth column chooses among the channels that the command leaves.
            channels = whole.channels or (parse_channels(cells[3]) if len(cells) == 4 else ())
        except ValueError as error:
            raise UserError(f"In {segments}, {id_} {error}") from None
        yield whole._replace(start=start, end=end, channels=channels)
