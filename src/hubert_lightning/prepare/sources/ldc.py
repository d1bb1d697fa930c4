"""Transcripts that list the turns of a recording, as LDC and NIST ship them.

STM     recording channel speaker start end <labels> words
TDF     recording, channel, start, end, speaker, sex, dialect, words and more, with tabs between them
.txt    start end A: words, in Fisher and CALLHOME
ms98    sw2001A-ms98-a-0001 start end words, in Switchboard
"""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources.fields import make_record, parse_channels, parse_side
from hubert_lightning.prepare.sources.manifests import DELIMITERS, split_cells
from hubert_lightning.prepare.sources.record import Listing, Record, is_audio, is_litter, read_header, stem
from hubert_lightning.system.names import composed
from hubert_lightning.system.text import is_number, line_error, parse_seconds, read_lines

log = logging.getLogger(__name__)

TURN_SUFFIXES = (".stm", ".tdf", "-trans.text")
CALL_TURN = re.compile(r"\s*(\d+(?:[.,]\d+)?)\s+(\d+(?:[.,]\d+)?)\s+([AB]\d?):(.*)")
SWITCHBOARD_TURN = re.compile(r"sw0?(\d{4})([AB])\S*\s+(\S+)\s+(\S+)(.*)")
NO_SPEECH = ("", "[silence]", "ignore_time_segment_in_scoring")
LEVELS_SEARCHED = 3


class Turn(NamedTuple):
    recording: str
    channels: tuple[int, ...]
    speaker: str
    start: float
    end: float
    text: str


def lists_turns(path: Path) -> bool:
    if path.name.lower().endswith(TURN_SUFFIXES):
        return True
    if path.suffix.lower() != ".txt":
        return False
    return any(CALL_TURN.match(line) for _, line in islice(read_lines(path), 30))


def open_turns(folder: Path, transcripts: list[Path]) -> Listing:
    """The audio is looked for by name, in ever wider folders, since it is shipped apart from the transcripts."""
    wanted = {_key(turn.recording) for path in transcripts[:100] for turn in read_turns(path)}
    if not wanted:
        raise UserError(f"{transcripts[0]} lists no turns with a start, an end and words. Check its columns.")
    for root in (folder, *folder.resolve().parents[:LEVELS_SEARCHED]):
        files = audio_by_name(_all_files(root))
        if wanted & files.keys():
            turns = (turn for path in transcripts for turn in read_turns(path))
            return Listing(root, records_of_turns(turns, root, files))
    raise UserError(
        f"No audio was found for {transcripts[0]}, such as {min(wanted)}.sph. Put it, or a link "
        f"to its folder, in {folder} or up to {LEVELS_SEARCHED} folders above."
    )


def _all_files(root: Path) -> Iterator[str]:
    seen = set()
    for folder, folders, names in os.walk(root, followlinks=True):
        real = Path(folder).resolve()
        folders[:] = [] if real in seen else sorted(name for name in folders if not is_litter(name))
        if real not in seen:
            yield from (str(Path(folder, name).relative_to(root)) for name in names if not is_litter(name))
        seen.add(real)


def audio_by_name(paths: Iterable[str]) -> dict[str, list[str]]:
    files = defaultdict(list)
    for path in filter(is_audio, paths):
        files[_key(path)].append(path)
    return dict(files)


def _key(name: str) -> str:
    """Discs have their names in capitals, and Switchboard's sw2001 is sw02001.sph."""
    key = composed(stem(name) if is_audio(name) else name).lower()
    return re.sub(r"^sw0(\d{4})$", r"sw\1", key)


def has_audio(turn: Turn, files: Mapping[str, list[str]]) -> bool:
    return _key(turn.recording) in files


def records_of_turns(turns: Iterator[Turn], root: Path, files: Mapping[str, list[str]]) -> Iterator[Record]:
    header = lru_cache(maxsize=1)(read_header)
    for turn in turns:
        path, *others = files.get(_key(turn.recording), [f"{turn.recording}.sph"])  # which is then listed as missing
        if others:
            raise UserError(f"Both {root / path} and {root / others[0]} may be {turn.recording}. Move one away.")
        values = {"path": path, "start": repr(turn.start), "end": repr(turn.end), "text": turn.text}
        if turn.channels and header(root / path).num_channels > 1:  # or both sides are in one channel
            values["channel"] = str(turn.channels[0])
        yield make_record(values | {"speaker": turn.speaker})


def read_turns(path: Path) -> list[Turn]:
    name = path.name.lower()
    parse: Callable[[str, Path], Turn | None] = _call_turn
    for suffix, parser in zip(TURN_SUFFIXES, (_stm_turn, _tdf_turn, _switchboard_turn), strict=True):
        parse = parser if name.endswith(suffix) else parse
    if parse is _stm_turn and any(re.match(r"\s*[^;#\s]\S*\s+0\s", line) for _, line in read_lines(path)):
        parse = partial(_stm_turn, from_zero=True)
    turns: list[Turn] = []
    for number, line in read_lines(path):
        if not line.strip(DELIMITERS + " ") or line.lstrip(' "').startswith((";;", "#")):
            continue
        try:
            if turn := parse(line, path):
                turns.append(turn)
            elif turns and parse is _call_turn:  # CALLHOME breaks long turns
                turns[-1] = turns[-1]._replace(text=f"{turns[-1].text} {line}")
            elif turns and "file;unicode" not in line:  # lines above the first turn are titles
                raise ValueError("is not a turn with a start and an end. Correct it.")
        except ValueError as error:
            raise line_error(path, number, str(error)) from None
    spoken = [turn._replace(text=" ".join(turn.text.split())) for turn in turns]
    spoken = [turn for turn in spoken if turn.text.lower() not in NO_SPEECH]
    if backward := [turn for turn in spoken if turn.end <= turn.start]:  # published corpora have a few
        log.warning("%s has %d turns that do not end after they start, and they are not read", path, len(backward))
    return [turn for turn in spoken if turn.end > turn.start]


def _stm_turn(line: str, path: Path, from_zero: bool = False) -> Turn | None:
    words = line.split(maxsplit=5)
    if len(words) < 5 or not any(map(is_number, words[3:5])):
        return None
    text = re.sub(r"^<[^<>\s]*,[^<>\s]*>|^<(NA|[oO])>", "", "".join(words[5:]))  # labels, but not a word such as <unk>
    side = parse_side(words[1], from_zero)
    return Turn(words[0], side, words[2], parse_seconds(words[3]), parse_seconds(words[4]), text)


def _tdf_turn(line: str, path: Path) -> Turn | None:
    for delimiter in DELIMITERS:
        cells = split_cells(line, delimiter, quoted=delimiter != "\t" or line.startswith('"'))
        recording, channel, start, end, speaker, _, _, text, *_ = [cell.strip() for cell in cells] + [""] * 8
        if is_number(start) or is_number(end):
            return Turn(recording, parse_channels(channel), speaker, parse_seconds(start), parse_seconds(end), text)
    return None


def _call_turn(line: str, path: Path) -> Turn | None:
    if not (turn := CALL_TURN.match(line)):
        return None
    start, end, side, text = turn.groups()
    return Turn(path.stem, parse_side(side[0]), f"{path.stem}-{side}", parse_seconds(start), parse_seconds(end), text)


def _switchboard_turn(line: str, path: Path) -> Turn | None:
    if not (turn := SWITCHBOARD_TURN.match(line.strip())):
        return None
    call, side, start, end, text = turn.groups()
    return Turn(f"sw{call}", parse_side(side), f"sw{call}-{side}", parse_seconds(start), parse_seconds(end), text)
