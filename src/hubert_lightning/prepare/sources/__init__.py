"""Every kind of source as one stream of records."""

import glob
import os
from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources.fairseq import LABEL_SUFFIXES, open_fairseq
from hubert_lightning.prepare.sources.folder import UnreadFiles, read_folder, walk
from hubert_lightning.prepare.sources.hugging_face import is_table, read_tables
from hubert_lightning.prepare.sources.kaldi import open_kaldi
from hubert_lightning.prepare.sources.ldc import lists_turns, open_turns
from hubert_lightning.prepare.sources.lhotse import MANIFEST_NAME, lhotse_kind, read_lhotse
from hubert_lightning.prepare.sources.ljspeech import read_ljspeech
from hubert_lightning.prepare.sources.manifests import find_header, read_json_lines, read_table
from hubert_lightning.prepare.sources.record import Listing, is_audio, stem
from hubert_lightning.prepare.sources.roots import rooted
from hubert_lightning.prepare.sources.tars import TAR_SUFFIXES, read_tars
from hubert_lightning.system.names import find_file

SOURCES = (
    "a folder of audio, a .tsv, .csv or .jsonl manifest, a Kaldi data folder, a lhotse manifest, Parquet files, "
    "LDC transcripts or WebDataset tars"
)


def open_source(source: Path) -> Listing:
    if not (path := find_file(source)):
        return _open_pattern(source)
    return _open_folder(path) if path.is_dir() else _open_file(path)


def _open_file(path: Path) -> Listing:
    folder, name = path.parent, path.name
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if name.lower() == "wav.scp":
        return open_kaldi(path)
    if name.lower().endswith(TAR_SUFFIXES):
        return Listing(folder, read_tars(folder, [name]))
    if is_table(name):
        return rooted(folder, read_tables(folder, [name]))
    if is_audio(name):
        return Listing(folder, read_folder(folder, only=[name]))
    if suffix in (".jsonl", ".ndjson", ".json"):
        kind = lhotse_kind(path)
        return rooted(folder, read_lhotse(path, kind) if kind else read_json_lines(path))
    if lists_turns(path):
        return open_turns(folder, [path])
    if suffix in (".tsv", ".csv", ".txt"):
        return open_fairseq(path) or _open_table(path)
    manifest = find_file(path.with_suffix(".tsv")) if suffix in LABEL_SUFFIXES else None
    if manifest and (listing := open_fairseq(manifest, transcripts=path)):
        return listing
    raise UserError(f"{path} is not a kind of source that can be read. Give {SOURCES}.")


def _open_table(path: Path) -> Listing:
    clips = None if find_header(path) else read_ljspeech(path)
    return rooted(path.parent, clips or read_table(path))


def _open_folder(folder: Path) -> Listing:
    if scp := find_file(folder / "wav.scp"):
        return open_kaldi(scp)
    files = []
    for prefix, names in walk(folder):
        if any(map(is_audio, names)):  # archives beside audio are what it was unpacked from
            return Listing(folder, read_folder(folder))
        files += [prefix + name for name in names]
    if listing := _open_shards(folder, files):
        return listing
    if manifests := [name for name in files if MANIFEST_NAME.fullmatch(name.rpartition("/")[2])]:
        return _open_file(folder / _only_manifest(folder, manifests))
    if transcripts := [name for name in files if _may_list_turns(folder / name)]:
        _name_the_rest(folder, files, transcripts)
        return open_turns(folder, [folder / name for name in transcripts])
    return Listing(folder, iter(()))


def _open_pattern(pattern: Path) -> Listing:
    """Datasets keep the shards of all their splits in one folder, so a pattern such as train-*.parquet picks one."""
    matches = [Path(name) for name in sorted(glob.glob(str(pattern)))]  # noqa: PTH207
    if matches:
        folder = Path(os.path.commonpath([match.parent for match in matches]))
        if listing := _open_shards(folder, [str(match.relative_to(folder)) for match in matches]):
            return listing
        raise UserError(f"{pattern} matches no Parquet, Arrow or tar files. Give {SOURCES}.")
    raise UserError(f"{pattern} does not exist. Give {SOURCES}.")


def _open_shards(folder: Path, files: list[str]) -> Listing | None:
    if tars := [name for name in files if name.lower().endswith(TAR_SUFFIXES)]:
        _name_the_rest(folder, files, tars)
        return Listing(folder, read_tars(folder, tars))
    if tables := [name for name in files if is_table(name.rpartition("/")[2])]:
        _name_the_rest(folder, files, tables)
        return rooted(folder, read_tables(folder, tables))
    return None


def _only_manifest(folder: Path, names: list[str]) -> str:
    """Of lhotse's. Cuts are made from recordings and supervisions, and so come first."""
    cuts, recordings = ([name for name in names if kind in stem(name).lower()] for kind in ("cuts", "recordings"))
    first, *others = cuts or recordings or names
    if others:
        raise UserError(f"{folder} holds several lhotse manifests, such as {first} and {others[0]}. Give one of them.")
    return first


def _may_list_turns(path: Path) -> bool:
    try:
        return lists_turns(path)
    except UserError:  # documentation in another encoding, which is then named as unread
        return False


def _name_the_rest(folder: Path, files: list[str], read: list[str]) -> None:
    unread = UnreadFiles()
    unread.add("", sorted(set(files) - set(read)))
    unread.name(folder)
