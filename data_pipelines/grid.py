"""GRID (Cooke, Barker, Cunningham and Shao, 2006; CC BY 4.0): 1,000 filmed six-word sentences from each speaker."""

import json
import logging
import re
import urllib.request
import zlib
from collections.abc import Iterator
from pathlib import Path
from string import ascii_lowercase

from steps import choose, fetch_archive, is_unpacked, prepare_set, run

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources.record import Record

log = logging.getLogger(__name__)

RECORD = "records/3625687"
SPEAKERS = [f"s{number}" for number in range(1, 35) if number != 21]  # s21 has no video
TEST_SPEAKERS = ("s1", "s2", "s20", "s22")  # the usual unseen speakers
SETS = ("train", "valid", "test")
VALID_ONE_IN = 20
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
# A file's name spells its sentence. The published alignments are filed under the wrong speakers in places.
WORDS = [
    {"b": "bin", "l": "lay", "p": "place", "s": "set"},
    {"b": "blue", "g": "green", "r": "red", "w": "white"},
    {"a": "at", "b": "by", "i": "in", "w": "with"},
    {letter: letter for letter in ascii_lowercase},
    dict(zip("z123456789", DIGITS, strict=True)),
    {"a": "again", "n": "now", "p": "please", "s": "soon"},
]
NAME = re.compile("".join(f"[{''.join(words)}]" for words in WORDS))


def grid(
    root: Path,
    sets: str = "train,valid,test",
    speakers: str = ",".join(SPEAKERS),
    mirror: str = "https://zenodo.org",
    workers: int | None = None,
    manifest_only: bool = False,
) -> None:
    """Download GRID and prepare a corpus with video for each set. Run it again to continue.

    Args:
        root: The folder for downloads, videos, manifests and corpora.
        sets: Names with commas between them. test is s1, s2, s20 and s22; valid is 5% of the other speakers' clips.
        speakers: The speakers to take, with commas between them.
        mirror: Where the archives and their checksums are.
        workers: Processes to prepare with. By default, one per core.
        manifest_only: Stop at the manifests, to prepare them later or on a cluster.
    """
    chosen = list(dict.fromkeys(speakers.split(",")))
    if unknown := set(chosen) - set(SPEAKERS):
        raise UserError(f"GRID has no video of {min(unknown)!r}. Choose from s1 to s34, except s21.")
    names = choose("GRID", "set", sets, SETS)
    members = {name: [one for one in chosen if (one in TEST_SPEAKERS) == (name == "test")] for name in names}
    for name in members:
        if not members[name]:
            raise UserError(f"None of {speakers} is in {name}; test is {', '.join(TEST_SPEAKERS)}. Change --sets.")
    for name in members:
        if wanted := [f"{one}.zip" for one in members[name] if not is_unpacked(f"{one}.zip", root)]:
            for archive, md5 in checksums(mirror, wanted).items():
                fetch_archive(f"{mirror}/{RECORD}/files/{archive}", md5, root)
        prepare_set(root, name, clips(root, members[name], name), workers, manifest_only, video=True)


def checksums(mirror: str, archives: list[str]) -> dict[str, str]:
    url = f"{mirror}/api/{RECORD}"
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            published = {file["key"]: file["checksum"] for file in json.load(response)["files"]}
        return {archive: published[archive].removeprefix("md5:") for archive in archives}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read the checksums at {url}: {error}. Run this again, or give --mirror.") from None


def clips(root: Path, speakers: list[str], name: str) -> Iterator[Record]:
    for speaker in speakers:
        for file in sorted((root / "audio" / speaker).glob("[!.]*.mpg")):
            id_ = f"{speaker}_{file.stem}"
            if not NAME.fullmatch(file.stem):
                log.warning("The name of %s spells no sentence, so it is left out", file)
            elif name == "test" or (zlib.crc32(id_.encode()) % VALID_ONE_IN == 0) == (name == "valid"):
                text = " ".join(words[letter] for words, letter in zip(WORDS, file.stem, strict=True))
                yield Record(f"../audio/{speaker}/{file.name}", id_, text, speaker, "en", id_is_given=True)


if __name__ == "__main__":
    run(grid)
