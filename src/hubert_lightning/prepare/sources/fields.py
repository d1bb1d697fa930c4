"""The names under which manifests give a record's fields, and the record that their values make."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from hubert_lightning.prepare.sources.record import Record, stem
from hubert_lightning.system.text import parse_seconds, parse_times

# Compared in lower case with only letters and digits kept. The first name is ours.
NAMES = {
    "path": "path file filename filepath audio audiopath audiofile audiofilepath wav wavpath wavfilename",
    "video": "video videopath",
    "id": "id uttid utteranceid key",
    "text": "text sentence transcript transcription wrd",
    "speaker": "speaker speakerid spk spkid clientid",
    "language": "language lang locale",
    "start": "start starttime begin offset",
    "end": "end endtime stop",
    "duration": "duration",
}
FIELDS = {name: field for field, names in NAMES.items() for name in names.split()}


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


@lru_cache(maxsize=256)
def match_fields(names: tuple[str, ...]) -> dict[str, int]:
    """The place of each field among a manifest's column names. Raises a ValueError that completes "line N ..."."""
    plain = [plain_name(name) for name in names]
    for name, typed in zip(plain, names, strict=True):
        if name not in FIELDS and re.fullmatch(r"(start|end|offset)(time|at)?(m?s|secs?|seconds|samples?|frame)", name):
            raise ValueError(f"has the column {typed!r}. Name the times `start` and `end`, and give them in seconds.")
    places = {}
    for field in NAMES:
        found = [place for place, name in enumerate(plain) if name == field]
        found = found or [place for place, name in enumerate(plain) if FIELDS.get(name) == field]
        if len(found) > 1:
            both = " and ".join(repr(names[place]) for place in found)
            raise ValueError(f"has {both}, which may each be the {field}. Name just one of them `{field}`.")
        if found:
            places[field] = found[0]
    return places


def text_values(item: Mapping[str, Any]) -> dict[str, str]:
    """The fields in a JSON object that was parsed with its numbers left as text."""
    values = list(item.values())
    fields = {field: values[place] for field, place in match_fields(tuple(item)).items() if values[place] is not None}
    if not isinstance(fields.get("video", ""), str):  # such as a flag, or facts about the recording
        del fields["video"]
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
    id_, start, end, times = get("id"), None, None, ""
    if get("start") or get("end"):
        start, end = parse_times(get("start"), get("end"))
        if end is None and get("duration"):
            end = start + parse_seconds(values["duration"])
        times = f"@{start:.2f}" if end is None else f"@{start:.2f}-{end:.2f}"
    text, speaker, language = get("text") or None, get("speaker") or None, get("language") or None
    video = get("video", "").replace("\\", "/") or None
    return Record(path, id_ or stem(path) + times, text, speaker, language, start, end, bool(id_), video=video)
