"""Existing WebDataset tars. Only audio, text and JSON members are read."""

import tarfile
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources.fields import EMBEDDED_FIELDS, FIELDS, plain_name, text_values, with_own_channel
from hubert_lightning.prepare.sources.manifests import JSON
from hubert_lightning.prepare.sources.record import Record, is_audio, is_litter, name_unread

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
MAX_TEXT_BYTES = 1 << 24


def read_tars(root: Path, names: Iterable[str]) -> Iterator[Record]:
    unread: set[str] = set()
    for name in names:
        if not name.lower().endswith(".tar"):
            raise UserError(f"{root / name} is compressed. Run gunzip on WebDataset shards, and unpack other archives.")
        try:
            with (root / name).open("rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
                members = (member for member in tar if member.isfile() and not _is_litter(member.name))
                for key, group in groupby(members, key=_key):
                    yield _record(root, name, tar, key, list(group), unread)
                # A tar that was cut between two members looks whole, but lacks the closing block of zeros.
                file.seek(tar.offset)
                if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                    raise tarfile.ReadError("it ends early")
        except (tarfile.TarError, OSError) as error:
            raise UserError(f"{root / name} is not a whole tar file ({error}). Copy it again.") from None
    name_unread("Members and fields", f"the tars in {root}", sorted(unread))


def _is_litter(name: str) -> bool:
    return any(is_litter(part) for part in name.split("/") if part not in (".", ".."))


def _key(member: tarfile.TarInfo) -> str:
    """WebDataset ends a key at the first dot of the base name."""
    folder, slash, base = member.name.removeprefix("./").rpartition("/")
    return folder + slash + base.partition(".")[0]


def _record(
    root: Path, name: str, tar: tarfile.TarFile, key: str, members: list[tarfile.TarInfo], unread: set[str]
) -> Record:
    audio = [member for member in members if is_audio(member.name)]
    if len(audio) != 1:
        raise UserError(
            f"{root / name} has {len(audio)} audio files in the sample {key}, not one. "
            "If it is not a WebDataset shard, unpack it and give the folder."
        )
    values: dict[str, str] = {}
    for member in members:
        extension = member.name.rpartition("/")[2].partition(".")[2].lower()
        if extension not in ("json", "txt", "text") or not (file := tar.extractfile(member)):
            if member is not audio[0]:
                unread.add(f".{extension}")
            continue
        try:
            if member.size > MAX_TEXT_BYTES:
                raise ValueError(f"it is over {MAX_TEXT_BYTES:,} bytes")
            text = file.read().decode("utf-8-sig")
            values |= _described(JSON.decode(text), unread) if extension == "json" else {"text": text.strip()}
        except ValueError as error:
            raise UserError(f"{member.name} in {root / name} cannot be read: {error}") from None
    id_, text_, speaker, language = (values.get(field) or None for field in ("id", "text", "speaker", "language"))
    span = audio[0].offset_data, audio[0].size
    record = Record(name, id_ or key, text_, speaker, language, id_is_given=bool(id_), span=span)
    return with_own_channel(record, root, values.get("channel"))


def _described(item: object, unread: set[str]) -> dict[str, str]:
    if not isinstance(item, dict):
        raise ValueError("it is not a JSON object")
    wanted = {name: value for name, value in item.items() if FIELDS.get(plain_name(name)) in EMBEDDED_FIELDS}
    unread.update(item.keys() - wanted.keys())
    return text_values(wanted)
