"""The names under which manifests give a record's fields, and the record that their values make."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from hubert_lightning.prepare.sources.record import Record, read_header, stem
from hubert_lightning.system.text import is_number, parse_seconds, parse_times

# Compared in lower case with only letters and digits kept. The first name is ours.
NAMES = {
    "path": "path file filename filepath audio audiopath audiofile audiofilepath audiofilename wav wavpath wavfilename",
    "video": "video videopath",
    "id": "id uttid utteranceid key",
    "text": "text sentence transcript transcription wrd",
    "speaker": "speaker speakerid spk spkid clientid",
    "language": "language lang locale",
    "start": "start starttime begin begintime onset offset",
    "end": "end endtime stop",
    "duration": "duration",
    "channel": "channel channelselector",
}
FIELDS = {name: field for field, names in NAMES.items() for name in names.split()}
# Hugging Face datasets and SpeechBrain also use these. The first that is there serves, if none of the above is.
OTHER_TEXT_NAMES = (
    "words",
    "normalizedtext",
    "textnormalized",
    "normalizedtranscription",
    "rawtext",
    "rawtranscription",
)
# Paths and times beside embedded audio tell where it came from, and no longer apply.
EMBEDDED_FIELDS = ("id", "text", "speaker", "language", "channel")
SIDES = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}
ALL_CHANNELS = ("", "all", "average", "both", "mono", "stereo")
LEAST_ROUNDING_SECONDS = 0.1  # decoders disagree by this much about an MP3's length


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


@lru_cache(maxsize=256)
def match_fields(names: tuple[str, ...]) -> dict[str, int]:
    """The place of each field among a manifest's column names. Raises a ValueError that completes "line N ..."."""
    plain = [plain_name(name) for name in names]
    for name, typed in zip(plain, names, strict=True):
        if name not in FIELDS and re.fullmatch(
            r"(start|begin|onset|end|offset)(time|at)?(m?s|secs?|seconds|samples?|frame)", name
        ):
            raise ValueError(f"has the column {typed!r}. Name the times `start` and `end`, and give them in seconds.")
    if "onset" in plain:  # phoneticians' offset is the end, where NeMo's is the start
        plain = ["end" if name == "offset" else name for name in plain]
    places = {}
    for field in NAMES:
        found = [place for place, name in enumerate(plain) if name == field]
        found = found or [place for place, name in enumerate(plain) if FIELDS.get(name) == field]
        if len(found) > 1:
            both = " and ".join(repr(names[place]) for place in found)
            raise ValueError(f"has {both}, which may each be the {field}. Name just one of them `{field}`.")
        if found:
            places[field] = found[0]
    if "start" not in places and ("end" in places or "duration" in places):
        for name, typed in zip(plain, names, strict=True):
            if re.search(r"start|begin|onset|^from$", name):
                raise ValueError(f"has the column {typed!r}. If it is when the utterance starts, name it `start`.")
    return places


def with_text_named(names: list[str]) -> list[str]:
    """The same column names, with the best of `OTHER_TEXT_NAMES` called `text` if no column gives the text."""
    plain = [plain_name(name) for name in names]
    others = [plain.index(name) for name in OTHER_TEXT_NAMES if name in plain]
    if not others or "text" in map(FIELDS.get, plain):
        return names
    return [*names[: others[0]], "text", *names[others[0] + 1 :]]


def unread_names(names: Iterable[str], places: Mapping[str, int]) -> list[str]:
    return [name for place, name in enumerate(names) if name and place not in places.values()]


def text_values(item: Mapping[str, Any]) -> dict[str, str]:
    """The fields in a JSON object that was parsed with its numbers left as text."""
    values = list(item.values())
    fields = {field: values[place] for field, place in match_fields(tuple(item)).items() if values[place] is not None}
    if not isinstance(fields.get("video", ""), str):  # such as a flag, or facts about the recording
        del fields["video"]
    if isinstance(audio := fields.get("path"), dict):  # as Hugging Face writes its audio column
        fields["path"] = audio.get("path") or ""
    if isinstance(fields.get("channel"), list):
        fields["channel"] = str(fields["channel"]).replace("'", "")
    for field, value in fields.items():
        if not isinstance(value, str):
            raise ValueError(f"has a {type(value).__name__} as its {field}. Give a string or a number.")
        fields[field] = value.strip()
    return fields


def make_record(values: Mapping[str, str]) -> Record:
    """Raises a ValueError that completes "line N ..."."""
    get = values.get
    path = get("path", "").replace("\\", "/")
    if not path:
        raise ValueError("has no path. Give one, or remove the line.")
    if "\0" in path:
        raise ValueError("has a NUL character in its path. Remove it.")
    id_, start, end, duration, suffix = get("id"), None, None, None, ""
    if get("start") or get("end"):
        start, end = parse_times(get("start"), get("end"))
        if end is None and get("duration"):
            end = start + parse_seconds(values["duration"])
        suffix = f"@{start:.2f}" if end is None else f"@{start:.2f}-{end:.2f}"
    elif get("duration"):
        duration = _parse_duration(values["duration"])
    channels = parse_channels(values["channel"]) if "channel" in values else ()
    if any(channels):
        suffix += "#" + "+".join(map(str, channels))
    text, speaker, language = get("text") or None, get("speaker") or None, get("language") or None
    video = get("video", "").replace("\\", "/") or None
    name = id_ or stem(path) + suffix
    return Record(path, name, text, speaker, language, start, end, bool(id_), None, video, channels, duration)


def _parse_duration(value: str) -> tuple[float, float] | None:
    """Its seconds, and how far it may have been rounded. Zero, -1, `unknown` and the like leave the file whole."""
    if value.startswith("-") or not is_number(value) or not (seconds := parse_seconds(value)):
        return None
    # A table of rounded seconds may have them written as 4.0.
    return seconds, 1.0 if re.fullmatch(r"\d+([.,]0)?", value) else LEAST_ROUNDING_SECONDS


def parse_channels(value: str) -> tuple[int, ...]:
    """Counted from 0. Raises a ValueError that completes "line N ..."."""
    word = value.lower()
    if word in ALL_CHANNELS:
        return ()
    if word in SIDES:
        return (SIDES[word],)
    if re.fullmatch(r"\d{1,4}([.,]0)?", word):  # a table with empty cells gets its numbers written as 1.0
        return (int(re.split("[.,]", word)[0]),)
    if re.fullmatch(r"\[\d{1,4}(, ?\d{1,4})*\]", word):
        return tuple(map(int, word[1:-1].split(",")))
    raise ValueError(
        f"has the channel {value[:40]!r}. Give a number from 0, A or B, or left or right. "
        "If it is not a channel of the audio, rename the field."
    )


def parse_side(value: str, from_zero: bool = False) -> tuple[int, ...]:
    """A channel as NIST's files name it: A or 1, B or 2. A file that has a channel 0 counts `from_zero`."""
    return (int(value) - 1,) if re.fullmatch(r"[1-9]\d?", value) and not from_zero else parse_channels(value)


def with_own_channel(record: Record, root: Path, value: str | None) -> Record:
    """For embedded audio, whose description may name the channel that it was taken from, or a broadcaster."""
    with suppress(ValueError, OSError):
        if (channels := parse_channels(value or "")) and read_header(record.file(root)).num_channels > 1:
            return record._replace(channels=channels)
    return record
