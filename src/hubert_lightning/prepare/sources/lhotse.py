"""lhotse manifests: cuts, or recordings with their supervisions."""

import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources.commands import read_command
from hubert_lightning.prepare.sources.fields import FIELDS, plain_name
from hubert_lightning.prepare.sources.record import Record, name_unread
from hubert_lightning.system.text import line_error, open_text, read_lines

log = logging.getLogger(__name__)

MANIFEST_NAME = re.compile(r".*(cuts|recordings|supervisions).*\.jsonl?(\.gz)?", re.IGNORECASE)
KINDS = {"supervisions": "cuts", "tracks": "cuts", "sources": "recordings", "recording_id": "supervisions"}
ROUNDING_SECONDS = 0.001
OVERHANG_SECONDS = 0.05  # how far a supervision may reach out of its cut
REMEDY = "Give the recordings and supervisions that it was made from, or write its audio out with `save_audios`."

Seconds = Annotated[float, msgspec.Meta(ge=0, lt=1e9)]


# The parts of lhotse's classes that matter here. Decoding straight into them is several times faster than into dicts.
class Source(msgspec.Struct, gc=False):
    type: str
    channels: list[int]
    source: str


class Transform(msgspec.Struct, gc=False):
    name: str


class Recording(msgspec.Struct, gc=False):
    id: str
    sources: list[Source]
    duration: Seconds
    transforms: list[Transform] | None = None


class Supervision(msgspec.Struct, gc=False):
    id: str
    recording_id: str
    start: float
    duration: Seconds
    channel: int | list[int] = 0
    text: str | None = None
    speaker: str | int | None = None
    language: str | None = None
    custom: dict[str, msgspec.Raw] | None = None


class Cut(msgspec.Struct, gc=False):
    id: str
    type: str = "MonoCut"
    start: Seconds = 0.0
    duration: Seconds = 0.0
    channel: int | list[int] = 0
    supervisions: list[Supervision] = []
    recording: Recording | None = None
    custom: dict[str, msgspec.Raw] | None = None


Item = TypeVar("Item", Recording, Supervision, Cut, dict[str, Any])


def lhotse_kind(path: Path) -> str | None:
    """`cuts`, `recordings` or `supervisions`, by the fields of its first item."""
    try:
        first = next(_read_items(path, dict[str, Any]), {})
    except UserError:
        return None
    if "id" not in first or any(FIELDS.get(plain_name(name)) == "path" for name in first):
        return None
    return next((kind for field, kind in KINDS.items() if field in first), None)


def read_lhotse(path: Path, kind: str) -> Iterator[Record]:
    if kind == "cuts":
        return _read_cuts(path)
    other = "supervisions" if kind == "recordings" else "recordings"
    partner = path.with_name(path.name.replace(kind, other))
    if partner != path and partner.exists():
        return _read_pair(path, partner) if kind == "recordings" else _read_pair(partner, path)
    if kind == "supervisions":
        raise UserError(f"{path} lists supervisions. Put their recordings beside it, named alike with `recordings`.")
    log.info("No supervisions lie beside %s under a like name, so its recordings have no transcripts", path)
    return (_record(path, each.id, each, None, 0, each.duration) for each in _read_items(path, Recording))


def _read_items(path: Path, kind: type[Item]) -> Iterator[Item]:
    """From JSON Lines, or from one JSON list."""
    opening = (line.lstrip() for _, line in islice(read_lines(path), 30) if line.strip())
    if path.name.lower().removesuffix(".gz").endswith(".json") and next(opening, "").startswith("["):
        try:
            with open_text(path) as file:
                yield from msgspec.json.decode(file.read(), type=list[kind])  # type: ignore[valid-type]
        except (ValueError, EOFError, OSError) as error:
            raise UserError(f"{path} is not as lhotse writes it ({error}). Write it again.") from None
        return
    decode = msgspec.json.Decoder(kind, strict=False).decode
    for number, line in read_lines(path):
        try:
            item = decode(line)
        except msgspec.DecodeError as error:
            if not line.strip():
                continue
            raise line_error(path, number, f"is not as lhotse writes it ({error}). Write it again.") from None
        yield item


def _read_pair(recordings: Path, supervisions: Path) -> Iterator[Record]:
    by_id = {recording.id: recording for recording in _read_items(recordings, Recording)}
    unused, custom = set(by_id), set[str]()
    for each in _read_items(supervisions, Supervision):
        if not (recording := by_id.get(each.recording_id)):
            raise UserError(
                f"{supervisions} names the recording {each.recording_id}, which {recordings} lacks. Add it."
            )
        unused.discard(each.recording_id)
        custom.update(each.custom or ())
        yield _record(recordings, each.id, recording, each.channel, each.start, each.duration, each)
    name_unread("Custom fields", supervisions, sorted(custom))
    if unused:
        log.info(
            "%d recordings in %s, such as %s, have no supervision and are not read",
            len(unused),
            recordings,
            min(unused),
        )


def _read_cuts(path: Path) -> Iterator[Record]:
    custom: set[str] = set()
    taken: set[tuple[str, str]] = set()  # supervisions that overlap others are listed in several cuts
    untranscribed = 0
    for cut in _read_items(path, Cut):
        if cut.recording is None:
            fault = "has no recording" if cut.type in ("MonoCut", "MultiCut") else f"is a {cut.type}, and not a file"
            raise UserError(f"In {path}, {cut.id} {fault}. {REMEDY}")
        if cut.custom:
            custom.update(cut.custom)
        spoken = _own_supervisions(cut)
        if not spoken:
            untranscribed += any(each.text for each in cut.supervisions)
            yield _record(path, cut.id, cut.recording, cut.channel, cut.start, cut.duration)
        for each in spoken:
            if each.custom:
                custom.update(each.custom)
            id_ = cut.id
            if len(cut.supervisions) > 1:
                if (cut.recording.id, id_ := each.id) in taken:
                    continue
                taken.add((cut.recording.id, id_))
            channel = cut.channel if isinstance(cut.channel, int) else each.channel
            yield _record(path, id_, cut.recording, channel, cut.start + each.start, each.duration, each)
    name_unread("Custom fields", path, sorted(custom))
    if untranscribed:
        log.warning(
            "%d cuts in %s hold only part of a supervision, so their transcripts are not used. "
            "To use them, give cuts from `trim_to_supervisions`.",
            untranscribed,
            path,
        )


def _own_supervisions(cut: Cut) -> list[Supervision]:
    """Those to make utterances of. With none, the cut is taken whole, since no text would match its audio."""
    last = cut.duration + OVERHANG_SECONDS
    inside = [each for each in cut.supervisions if each.start > -OVERHANG_SECONDS and each.start + each.duration < last]
    if len(inside) == len(cut.supervisions):
        return inside
    # `trim_to_supervisions` gives each supervision a cut, and lists in it all others that overlap.
    return [each for each in inside if each.id == cut.id or each.duration > cut.duration - ROUNDING_SECONDS]


def _record(
    manifest: Path,
    id_: str,
    recording: Recording,
    channel: int | list[int] | None,
    start: float,
    duration: float,
    spoken: Supervision | None = None,
) -> Record:
    try:
        path, channels = _locate(recording, channel)
    except ValueError as fault:
        raise UserError(f"In {manifest}, {id_} {fault}. {REMEDY}") from None
    is_whole = start < ROUNDING_SECONDS and abs(duration - recording.duration) < ROUNDING_SECONDS
    first, last = (None, None) if is_whole else (max(0.0, start), start + max(duration, ROUNDING_SECONDS))
    if spoken is None:
        return Record(path, id_, None, None, None, first, last, True, None, None, channels)
    text = spoken.text.strip() or None if spoken.text else None
    speaker = None if spoken.speaker is None else str(spoken.speaker)
    return Record(path, id_, text, speaker, spoken.language, first, last, True, None, None, channels)


def _locate(recording: Recording, channel: int | list[int] | None) -> tuple[str, tuple[int, ...]]:
    """The file that holds some of a recording's channels, or all of them, and their places in it."""
    for transform in recording.transforms or ():
        if transform.name != "Resample":
            raise ValueError(f"has the transform {transform.name}, and only files are read")
    wanted = [channel] if isinstance(channel, int) else channel
    wanted = wanted or [number for source in recording.sources for number in source.channels]
    for source in recording.sources:
        if source.channels == wanted or set(source.channels).issuperset(wanted):
            break
    else:
        raise ValueError(f"needs the channels {wanted}, and no one file of its recording has them")
    channels = () if source.channels == wanted else tuple(map(source.channels.index, wanted))
    if source.type == "file" and source.source:
        return source.source, channels
    if source.type != "command":
        raise ValueError(f"has a source of the type {source.type!r}, and only files are read")
    try:
        path, chosen = read_command(source.source)
    except ValueError as fault:
        raise ValueError(f"has a command that does more than decode a file ({fault}), and none is ever run") from None
    return path, chosen or channels
