"""The prepare stage: whatever the user has, to a corpus."""

import csv
import io
import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hubert_lightning.corpus.catalog import Catalog, open_catalog
from hubert_lightning.corpus.convert import MAX_UTTERANCE_SECONDS, Converter
from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.imported_units import import_units
from hubert_lightning.corpus.video_source import keeps_video, require_footage, video_fingerprint
from hubert_lightning.corpus.workers import run_jobs, usable_cores
from hubert_lightning.corpus.writer import Part, ShardWriter, stored_settings
from hubert_lightning.errors import UserError
from hubert_lightning.files import atomic_write
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.progress import Progress

log = logging.getLogger(__name__)

REJECTS_FILE = "rejects.tsv"
LABELS_FOLDER = "labels"
MAX_REJECT_SHARE = 0.05


@dataclass(frozen=True)
class Survey:
    utterances: int
    """Files or manifest rows, before long ones are cut."""
    seconds: float
    """Estimated from a sample of the files' headers."""
    fingerprint: str
    has_transcripts: bool
    ids: frozenset[str]
    """Empty unless asked for."""


def survey(
    source: Path, max_reject_share: float = MAX_REJECT_SHARE, with_ids: bool = False, video: bool = False
) -> Survey:
    """Check a source and size it up, without decoding or writing anything."""
    with open_catalog(source) as catalog:
        catalog.require_files(max_reject_share)
        if video:
            require_footage(catalog)
        ids = frozenset(catalog[number].id for number in range(len(catalog) * with_ids))
        return Survey(len(catalog), catalog.seconds, catalog.fingerprint, catalog.has_transcripts, ids)


def prepare(
    source: Path,
    corpus: Path,
    workers: int | None = None,
    language: str | None = None,
    transcripts: bool = True,
    max_seconds: float = 40.0,
    max_reject_share: float = MAX_REJECT_SHARE,
    part: Part | None = None,
    video: bool | None = None,
) -> Corpus | None:
    """Turn audio or video files into a corpus of 16 kHz shards. Run it again to continue.

    Args:
        source: A folder of audio, a TSV, CSV or JSON Lines manifest, a fairseq manifest, a Kaldi data folder,
            or WebDataset tars.
        corpus: The folder to write. Units that come with a fairseq manifest go to `labels` inside it.
        workers: Processes to use. By default, one per core.
        language: The language of the utterances for which the source names none.
        transcripts: Whether to keep transcripts. Without them, long transcribed recordings can be cut.
        max_seconds: Untranscribed recordings longer than this are cut at pauses.
        max_reject_share: Fail if more than this share of the files cannot be used.
        part: Write only this share of the shards, and leave the corpus unfinished.
        video: Whether to keep the mouth, from ready crops or from a talking face. By default, only from ready crops.
    """
    if workers is not None and workers < 1:
        raise UserError(f"workers is {workers}. Give 1 or more, or leave it out to use every core.")
    if not 2 <= max_seconds <= MAX_UTTERANCE_SECONDS:
        raise UserError(f"max_seconds is {max_seconds}. Give a number from 2 to {MAX_UTTERANCE_SECONDS}.")
    if not 0 <= max_reject_share <= 1:
        raise UserError(f"max_reject_share is {max_reject_share}. Give a number from 0 to 1.")
    corpus = Path(corpus)
    if corpus.is_file():
        raise UserError(f"{corpus} is a file. Choose a new or empty folder for the corpus.")
    with open_catalog(source, max_seconds, language, transcripts) as catalog:
        finished = Corpus.exists(corpus)
        if not finished:
            catalog.require_files(max_reject_share)
        video = keeps_video(catalog, video, corpus, stored_settings(corpus, Corpus.kind))
        settings = {
            "source": {"records": len(catalog), "fingerprint": catalog.fingerprint},
            "imports_units": catalog.units is not None,
            "language": language,
            "transcripts": transcripts,
            "max_seconds": max_seconds,
            "num_shards": len(Corpus(corpus).shards) if finished else catalog.num_shards,
            "video": video,
        }
        if video and catalog.has_video_files:
            settings["video_files"] = video_fingerprint(catalog, 1 if finished else max_reject_share)
        writer = ShardWriter(corpus, Corpus.kind, settings)
        if not writer.sealed:
            _write_shards(catalog, writer, workers or usable_cores(), part)
        if part is not None:
            return None
        if not writer.sealed:
            writer.seal(catalog.num_shards, _summarize(catalog, writer, max_reject_share))
        prepared = Corpus(corpus)
        if catalog.units:
            import_units(catalog.units, prepared, corpus / LABELS_FOLDER)
        return prepared


def _write_shards(catalog: Catalog, writer: ShardWriter, workers: int, part: Part | None) -> None:
    max_seconds, video = writer.settings["max_seconds"], writer.settings["video"]
    converter = Converter(writer, catalog.root, catalog.languages, max_seconds, bool(catalog.units), video)
    missing = writer.missing(catalog.num_shards, part)
    total = len(range(part.index, catalog.num_shards, part.count)) if part else catalog.num_shards
    jobs = ((shard, catalog.entries(shard)) for shard in missing)
    with Progress("prepare", total, "shards", done=total - len(missing)) as progress:
        run_jobs(converter.write_shard, jobs, min(workers, len(missing)), progress)


def _summarize(catalog: Catalog, writer: ShardWriter, max_reject_share: float) -> dict[str, Any]:
    totals: Counter[str] = Counter()
    speakers: set[str] = set()
    pieces: list[dict[str, Any]] = []  # left out of recordings that are otherwise kept
    by_record: dict[int, dict[str, Any]] = {}  # a long recording may fail in several shards
    for notes in writer.notes(catalog.num_shards):
        totals.update({name: notes[name] for name in ("utterances", "num_samples", "transcribed")})
        speakers.update(notes["speakers"])
        by_record |= {reject["number"]: reject for reject in notes["rejects"]}
        pieces += notes.get("rejected_pieces", [])
    rejects = [by_record[number] for number in sorted(by_record)]
    listed = writer.folder / REJECTS_FILE
    if rejects or pieces:
        _write_rejects(listed, rejects + pieces)
    if pieces:
        log.warning("%d pieces of long recordings have no usable picture. %s lists them.", len(pieces), listed)
    if rejects:
        # A clip of under one frame holds no speech, so leaving it out loses nothing.
        failures = [reject for reject in rejects if not reject["too_short"]]
        example = (failures or rejects)[0]
        report = (
            f"{len(rejects)} of {len(catalog)} files cannot be used, such as {example['path']}: {example['reason']}. "
            f"{listed} lists them"
        )
        if not totals["utterances"]:
            raise UserError(f"{report}. Correct the source and prepare it into a new folder.")
        if len(failures) > max_reject_share * len(catalog):
            raise UserError(
                f"{report}. Repair them and prepare into a new folder, "
                f"or raise --max-reject-share from {max_reject_share} to go on without them."
            )
        log.warning("%s.", report)
    return {
        "utterances": totals["utterances"],
        "seconds": totals["num_samples"] / SAMPLE_RATE,
        "speakers": len(speakers),
        "transcribed": totals["transcribed"],
        "rejects": len(rejects) + len(pieces),
        "languages": catalog.languages,
    }


def _write_rejects(path: Path, rejects: list[dict[str, Any]]) -> None:
    text = io.StringIO()
    table = csv.DictWriter(text, ["id", "path", "reason"], extrasaction="ignore", delimiter="\t", lineterminator="\n")
    table.writeheader()
    table.writerows(rejects)
    with atomic_write(path) as file:
        file.write(text.getvalue().encode(errors="backslashreplace"))  # file names need not be valid UTF-8
