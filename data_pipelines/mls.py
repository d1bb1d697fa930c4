"""Multilingual LibriSpeech (Pratap, Xu, Sriram, Synnaeve and Collobert, 2020; CC BY 4.0)."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from steps import choose, download, fetch_archive, prepare_set, run

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources.record import Record
from hubert_lightning.system.text import read_lines

LANGUAGES = {
    "en": "english",
    "de": "german",
    "nl": "dutch",
    "fr": "french",
    "es": "spanish",
    "it": "italian",
    "pt": "portuguese",
    "pl": "polish",
}
SPLITS = ("train", "dev", "test")
# The lists of ids, under train/limited_supervision, that make each small set.
LIMITED = {"10min": ["1hr/0"], "1h": ["1hr/*"], "10h": ["1hr/*", "9hr"]}


def mls(
    root: Path,
    languages: str,
    sets: str = "train,dev,test",
    opus: bool = False,
    mirror: str = "https://dl.fbaipublicfiles.com/mls",
    workers: int | None = None,
    manifest_only: bool = False,
) -> None:
    """Download MLS and prepare a corpus for each set, which all the languages share. Run it again to continue.

    Args:
        root: The folder for downloads, audio, manifests and corpora.
        languages: Codes with commas between them: en, de, nl, fr, es, it, pt or pl.
        sets: Names with commas between them: train, dev, test, 10min, 1h or 10h.
        opus: Download the Opus copy, which is about a quarter the size of the FLAC.
        mirror: Where the archives are.
        workers: Processes to prepare with. By default, one per core.
        manifest_only: Stop at the manifests, to prepare them later or on a cluster.
    """
    codes, names = choose("MLS", "language", languages, LANGUAGES), choose("MLS", "set", sets, [*SPLITS, *LIMITED])
    folders = {code: f"mls_{LANGUAGES[code]}_opus" if opus else f"mls_{LANGUAGES[code]}" for code in codes}
    sums = root / "downloads/md5sum.txt"
    download(f"{mirror}/md5sum.txt", sums, None)
    md5 = {words[1].lstrip("*"): words[0] for _, line in read_lines(sums) if len(words := line.split()) == 2}
    for archive in (f"{folder}.tar.gz" for folder in folders.values()):
        if archive not in md5:
            raise UserError(f"{sums} has no checksum for {archive}. Delete it and run this again, or give --mirror.")
        fetch_archive(f"{mirror}/{archive}", md5[archive], root)
    for name in names:
        parts = (utterances(root, folder, name, code, ".opus" if opus else ".flac") for code, folder in folders.items())
        prepare_set(root, name, chain.from_iterable(parts), workers, manifest_only)


def utterances(root: Path, folder: str, name: str, language: str, suffix: str) -> Iterator[Record]:
    split = f"{folder}/{name if name in SPLITS else 'train'}"
    limited = root / "audio" / split / "limited_supervision"
    lists = [file for part in LIMITED.get(name, []) for file in limited.glob(f"{part}/handles.txt")]
    chosen = {line.strip() for file in lists for _, line in read_lines(file)}
    for _, line in read_lines(root / "audio" / split / "transcripts.txt"):
        id_, _, text = line.partition("\t")
        if id_ and (name in SPLITS or id_ in chosen):
            speaker, book, _ = id_.split("_")
            yield Record(f"../audio/{split}/audio/{speaker}/{book}/{id_}{suffix}", id_, text, speaker, language)


if __name__ == "__main__":
    run(mls)
