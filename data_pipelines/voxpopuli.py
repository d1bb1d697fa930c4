"""VoxPopuli (Wang and others, 2021): recordings of the European Parliament, in 23 languages."""

import csv
import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from steps import choose, download, fetch_archive, prepare_set, run

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources.record import Record
from hubert_lightning.system.text import read_lines

TRANSCRIBED_LANGUAGES = ["en", "de", "fr", "es", "pl", "it", "ro", "hu", "cs", "nl", "fi", "hr", "sk", "sl", "et", "lt"]
LANGUAGES = [*TRANSCRIBED_LANGUAGES, "pt", "bg", "el", "lv", "mt", "sv", "da"]
SPLITS = ("train", "dev", "test")
YEARS = [str(year) for year in range(2009, 2021)]
# The archives that each untranscribed set needs of a language. Those that end in _2 came with the second release.
UNLABELLED = {"unlab-10k": YEARS[-2:], "unlab-100k": YEARS, "unlab-400k": YEARS + [f"{year}_2" for year in YEARS]}


def voxpopuli(
    root: Path,
    languages: str,
    sets: str = "unlab-10k",
    mirror: str = "https://dl.fbaipublicfiles.com/voxpopuli",
    workers: int | None = None,
    manifest_only: bool = False,
) -> None:
    """Download VoxPopuli and prepare a corpus for each set, which all the languages share. Run it again to continue.

    Args:
        root: The folder for downloads, audio, manifests and corpora.
        languages: Codes with commas between them, such as en,de, or `all`.
        sets: Names with commas between them: unlab-10k, unlab-100k or unlab-400k; or, transcribed, train, dev or test.
        mirror: Where the archives are.
        workers: Processes to prepare with. By default, one per core.
        manifest_only: Stop at the manifests, to prepare them later or on a cluster.
    """
    names = choose("VoxPopuli", "set", sets, [*UNLABELLED, *SPLITS])
    codes = LANGUAGES if languages == "all" else choose("VoxPopuli", "language", languages, LANGUAGES)
    transcribed = [code for code in codes if code in TRANSCRIBED_LANGUAGES]
    if set(names) & set(SPLITS) and languages != "all" and transcribed != codes:
        raise UserError(f"VoxPopuli has transcripts only in {', '.join(TRANSCRIBED_LANGUAGES)}. Choose from those.")

    def table(name: str) -> Path:
        path = root / "downloads" / name.rpartition("/")[2]
        download(f"{mirror}/annotations/{name}", path, None)
        return path

    for name in names:
        if name in SPLITS:
            archives = [f"original_{year}" for year in YEARS]  # as spoken in the chamber, in whatever language
            tables = {code: table(f"asr/asr_{code}.tsv.gz") for code in transcribed}
            records = chain.from_iterable(speeches(path, code, name) for code, path in tables.items())
        else:
            archives = [f"{code}_{year}" for code in codes for year in UNLABELLED[name]]
            records = segments(table("unlabelled_v2.tsv.gz"), codes, name)
        for archive in archives:
            fetch_archive(f"{mirror}/audios/{archive}.tar", None, root)
        prepare_set(root, name, records, workers, manifest_only)


def _rows(table: Path, delimiter: str) -> Iterator[dict[str, str]]:
    return csv.DictReader((line + "\n" for _, line in read_lines(table)), delimiter=delimiter)


def segments(table: Path, languages: list[str], name: str) -> Iterator[Record]:
    """An event's id starts with its date and ends with its language."""
    for row in _rows(table, "\t"):
        event = row["event_id"]
        language, is_recent = event.rpartition("_")[2], "20190101" <= event[:8] < "20200801"
        is_in_set = name == "unlab-400k" or ("PLENARY" in event and (name == "unlab-100k" or is_recent))
        start, end = float(row["start"]), float(row["end"])
        if language in languages and is_in_set and end > start:
            path, id_ = f"../audio/{language}/{event[:4]}/{event}.ogg", f"{event}_{row['segment_no']}"
            yield Record(path, id_, None, None, language, start, end, id_is_given=True)


def speeches(table: Path, language: str, split: str) -> Iterator[Record]:
    """Each runs from its first stretch of speech to its last. The published clips leave out the pauses between."""
    for row in _rows(table, "|"):
        if row["split"] == split and (spans := json.loads(row["vad"].replace("(", "[").replace(")", "]"))):
            session, speaker = row["session_id"], None if row["speaker_id"] == "None" else row["speaker_id"]
            path, id_ = f"../audio/original/{session[:4]}/{session}_original.ogg", f"{session}-{row['id_']}"
            text = row["normed_text"] or None
            yield Record(path, id_, text, speaker, language, spans[0][0], spans[-1][1], id_is_given=True)


if __name__ == "__main__":
    run(voxpopuli)
