"""Every kind of source as one stream of records."""

from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources.fairseq import is_fairseq, open_fairseq
from hubert_lightning.prepare.sources.folder import read_folder, walk
from hubert_lightning.prepare.sources.kaldi import open_kaldi
from hubert_lightning.prepare.sources.manifests import read_json_lines, read_table
from hubert_lightning.prepare.sources.record import Listing, Record, is_audio, stem
from hubert_lightning.prepare.sources.tars import TAR_SUFFIXES, read_tars

SOURCES = "a folder of audio, a .tsv, .csv or .jsonl manifest, a Kaldi data folder or WebDataset tars"


def open_source(source: Path) -> Listing:
    if not source.exists():
        raise UserError(f"{source} does not exist. Give {SOURCES}.")
    if source.is_dir():
        return _open_folder(source)
    suffix = source.suffix.lower()
    if source.name == "wav.scp":
        return open_kaldi(source.parent)
    if source.name.endswith(TAR_SUFFIXES):
        return Listing(source.parent, read_tars(source.parent, [source.name]))
    if is_audio(source.name):
        return Listing(source.parent, iter([Record(source.name, stem(source.name))]))
    if suffix in (".jsonl", ".ndjson", ".json"):
        return Listing(source.parent, read_json_lines(source))
    if suffix in (".tsv", ".csv", ".txt"):
        return open_fairseq(source) if is_fairseq(source) else Listing(source.parent, read_table(source))
    raise UserError(f"{source} is not a kind of source that can be read. Give {SOURCES}.")


def _open_folder(folder: Path) -> Listing:
    if (folder / "wav.scp").exists():
        return open_kaldi(folder)
    tars = []
    for prefix, names in walk(folder):
        if any(map(is_audio, names)):  # archives beside audio are what it was unpacked from
            return Listing(folder, read_folder(folder))
        tars += [prefix + name for name in names if name.endswith(TAR_SUFFIXES)]
    return Listing(folder, read_tars(folder, tars))
