"""The prepare stage: whatever the user has, to a corpus."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.silence import MOSTLY, silence_caution, silence_share
from hubert_lightning.corpus.writer import Part, ShardWriter, stored_notes, stored_settings
from hubert_lightning.errors import UserError
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.media.speech import load_detector
from hubert_lightning.prepare.catalog import MAX_UTTERANCE_SECONDS, Catalog, open_catalog
from hubert_lightning.prepare.contents import Receipts, changed_file, changed_since_finished, save_digests
from hubert_lightning.prepare.convert import Converter
from hubert_lightning.prepare.imported_units import import_units
from hubert_lightning.prepare.rejects import Remedies, judge_rejects
from hubert_lightning.prepare.sources.record import Record
from hubert_lightning.prepare.video_source import keeps_video, require_footage, video_fingerprint
from hubert_lightning.system.disk_list import DiskList
from hubert_lightning.system.progress import Progress
from hubert_lightning.system.workers import run_jobs, usable_cores

log = logging.getLogger(__name__)

LABELS_FOLDER = "labels"
MAX_REJECT_SHARE = 0.05


@dataclass(frozen=True)
class Survey:
    utterances: int
    """Files or manifest rows, before long ones are cut."""
    seconds: float
    """Estimated from a sample of the files' headers."""
    catalog: Catalog


def survey(
    source: Path,
    max_reject_share: float = MAX_REJECT_SHARE,
    video: bool = False,
    language: str | None = None,
    transcripts: bool = True,
) -> Survey:
    """Check a source and size it up, without decoding or writing anything."""
    catalog = Catalog(Path(source), DiskList(), 0.0, language, transcripts)
    catalog.require_files(max_reject_share)
    if video:
        require_footage(catalog)
    return Survey(len(catalog), catalog.seconds, catalog)


def require_options(workers: int | None, max_seconds: float, max_reject_share: float) -> None:
    if workers is not None and workers < 1:
        raise UserError(f"workers is {workers}. Give 1 or more, or leave it out to use every core.")
    if not 2 <= max_seconds <= MAX_UTTERANCE_SECONDS:
        raise UserError(f"max_seconds is {max_seconds}. Give a number from 2 to {MAX_UTTERANCE_SECONDS}.")
    if not 0 <= max_reject_share <= 1:
        raise UserError(f"max_reject_share is {max_reject_share}. Give a number from 0 to 1.")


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
    leave_out: list[int] | None = None,
    speech_only: bool = False,
) -> Corpus | None:
    """Turn audio or video files into a corpus of 16 kHz shards. Run it again to continue.

    Args:
        source: A folder of audio; a TSV, CSV or JSON Lines manifest; a Hugging Face dataset's Parquet files; a
            manifest of fairseq, lhotse, NeMo or SpeechBrain; a Kaldi data folder; LDC transcripts; or WebDataset tars.
        corpus: The folder to write. Units that come with a fairseq manifest go to `labels` inside it.
        workers: Processes to use. By default, one per core.
        language: The language of the utterances for which the source names none.
        transcripts: Whether to keep transcripts. A recording with one is kept whole, up to 600 s.
        max_seconds: Other recordings longer than this are cut at pauses.
        max_reject_share: Fail if more than this share of the files, or of the hours, cannot be used.
        part: Write only this share of the shards, and leave the corpus unfinished.
        video: Whether to keep the mouth, from ready crops or from a talking face. By default, only from ready crops.
        leave_out: Rows of the source to pass over, counted from 0. A run gives those that hold its validation audio.
        speech_only: Keep only the speech of untranscribed recordings. It needs the `speech` extra.
    """
    require_options(workers, max_seconds, max_reject_share)
    corpus = Path(corpus)
    if corpus.is_file():
        raise UserError(f"{corpus} is a file. Choose a new or empty folder for the corpus.")
    with open_catalog(source, max_seconds, language, transcripts) as catalog:
        catalog.left_out = sorted(set(leave_out or ()))
        if leave_out and not (min(leave_out) >= 0 and max(*leave_out, len(catalog.left_out)) < len(catalog)):
            raise UserError(f"leave_out takes rows from 0 to {len(catalog) - 1}, and must leave some in.")
        finished, stored = Corpus.exists(corpus), stored_settings(corpus, Corpus.kind)
        if not finished:
            catalog.require_files(max_reject_share)
            if speech_only:
                _require_speech_finder(catalog)
        video = keeps_video(catalog, video, corpus, stored)
        if stored and "num_shards" in stored:
            catalog.num_shards = stored["num_shards"]
        settings = {
            "source": {"records": len(catalog), "fingerprint": catalog.fingerprint_without(catalog.left_out)},
            "imports_units": catalog.units is not None,
            "language": language,
            "transcripts": transcripts,
            "max_seconds": max_seconds,
            "num_shards": catalog.num_shards,
            "video": video,
            "speech_only": speech_only,
        }
        if not stored or "selection" in stored:
            settings["selection"] = catalog.selection
        if video and catalog.has_video_files:
            settings["video_files"] = video_fingerprint(catalog, 1 if finished else max_reject_share)
        writer = ShardWriter(corpus, Corpus.kind, settings)
        if writer.sealed:
            _refuse(changed_since_finished(catalog, Corpus(corpus)), catalog, corpus)
        else:
            _keep_sound_shards(catalog, writer, part or Part())
            _write_shards(catalog, writer, workers or usable_cores(), part)
        if part is not None:
            return None
        if not writer.sealed:
            _seal(catalog, writer, max_reject_share)
        prepared = Corpus(corpus)
        if not finished and not speech_only and catalog.may_be_cut and (share := silence_share(prepared)) > MOSTLY:
            log.warning("%s", silence_caution(prepared, share, Remedies.of(corpus).speech_only))
        if catalog.units:
            import_units(catalog.units, prepared, corpus / LABELS_FOLDER)
        return prepared


def _require_speech_finder(catalog: Catalog) -> None:
    if not catalog.may_be_cut:
        remedy = "move its .km file away" if catalog.units else "add --no-transcripts"
        raise UserError(
            f"--speech-only has no effect, as every row of {catalog.source} has a transcript or units, and is kept "
            f"whole. Leave it out, or {remedy}."
        )
    load_detector()


def require_same_source(catalog: Catalog, corpus: Path, leave_out: list[int]) -> None:
    """Refuse a source that is not the one from which a corpus has been begun, if it has."""
    if not (stored := stored_settings(corpus, Corpus.kind)):
        return
    video = stored.get("video", False)
    if (
        stored["source"]["fingerprint"] != catalog.fingerprint_without(leave_out)
        or stored.get("selection", catalog.selection) != catalog.selection
        or ("video_files" in stored and stored["video_files"] != video_fingerprint(catalog, 1))
    ):
        raise UserError(
            f"{corpus} was made from other rows or files than {catalog.source} has. "
            f"Give the source as it was, or {Remedies.of(corpus).begin_again}."
        )
    if Corpus.exists(corpus):
        _refuse(changed_since_finished(catalog, Corpus(corpus)), catalog, corpus)
    else:
        receipts = Receipts(catalog, stored_notes(corpus, range(stored["num_shards"])))
        _refuse(changed_file(catalog, receipts.digests, receipts.stamps, video), catalog, corpus)


def _refuse(changed: Record | None, catalog: Catalog, corpus: Path) -> None:
    if changed:
        files = " or ".join(str(catalog.root / path) for path in (changed.path, changed.video) if path)
        raise UserError(
            f"{corpus} was made from other audio: {files} has the same name and size, but other contents. "
            f"Give the source as it was, or {Remedies.of(corpus).begin_again}."
        )


def _keep_sound_shards(catalog: Catalog, writer: ShardWriter, part: Part) -> None:
    video = writer.settings["video"]
    receipts = Receipts(catalog, stored_notes(writer.folder, range(part.index, catalog.num_shards, part.count)))
    _refuse(changed_file(catalog, receipts.digests, receipts.stamps, video), catalog, writer.folder)
    if doubtful := list(receipts.doubtful_shards(catalog, video)):
        log.info("%d shards are written again, as nothing shows that their files are still the same", len(doubtful))
    for shard in doubtful:
        writer.forget(shard)


def _write_shards(catalog: Catalog, writer: ShardWriter, workers: int, part: Part | None) -> None:
    max_seconds, video, speech_only = (writer.settings[name] for name in ("max_seconds", "video", "speech_only"))
    converter = Converter(writer, catalog.root, catalog.languages, max_seconds, bool(catalog.units), video, speech_only)
    missing = writer.missing(catalog.num_shards, part)
    total = len(range(part.index, catalog.num_shards, part.count)) if part else catalog.num_shards
    jobs = ((shard, catalog.entries(shard, video)) for shard in missing)
    with Progress("prepare", total, "shards", done=total - len(missing)) as progress:
        run_jobs(converter.write_shard, jobs, min(workers, len(missing)), progress)


def _seal(catalog: Catalog, writer: ShardWriter, max_reject_share: float) -> None:
    totals: Counter[str] = Counter()
    speakers: set[str] = set()
    unused_transcripts: set[str] = set()
    cut_short: list[str] = []
    rejects: list[dict[str, Any]] = []
    pieces: list[dict[str, Any]] = []  # left out of recordings that are otherwise kept
    gaps: list[dict[str, Any]] = []  # damage in recordings that are kept
    for notes in writer.notes(catalog.num_shards):
        totals.update({name: notes[name] for name in ("utterances", "num_samples", "transcribed")})
        speakers.update(notes["speakers"])
        unused_transcripts.update(notes["unused_transcripts"])
        rejects += notes["rejects"]
        pieces += notes["rejected_pieces"]
        gaps += notes.get("gaps", [])
        cut_short += notes.get("cut_short", [])
        totals["dropped_samples"] += notes.get("dropped_samples", 0)
    seconds = totals["num_samples"] / SAMPLE_RATE
    losses = judge_rejects(catalog, writer.folder, rejects, pieces, gaps, seconds, max_reject_share)
    if not seconds:
        raise UserError(f"No speech was found in {catalog.source}. Check that it holds some.")
    dropped = totals["dropped_samples"] / SAMPLE_RATE
    if writer.settings["speech_only"]:
        log.info("%.0f%% of the audio has no speech, and is left out", 100 * dropped / (dropped + seconds))
    if cut_short:
        log.info("%d rows, such as %s, end at their `duration`, before their files do", len(cut_short), min(cut_short))
    if unused_transcripts:
        log.warning(
            "%d transcribed recordings, such as %s, are over %d s. They are cut at pauses, and their transcripts are "
            "not used. To fine-tune on them, list their segments in a manifest.",
            len(unused_transcripts),
            min(unused_transcripts),
            MAX_UTTERANCE_SECONDS,
        )
    receipts = Receipts(catalog, enumerate(writer.notes(catalog.num_shards)))
    save_digests(writer.folder, receipts.digests, catalog.stamps(writer.settings["video"]))
    summary = {
        "utterances": totals["utterances"],
        "seconds": seconds,
        "speakers": len(speakers),
        "transcribed": totals["transcribed"],
        "unused_transcripts": len(unused_transcripts),
        **losses,
        **({"non_speech_seconds": dropped} if writer.settings["speech_only"] else {}),
        "languages": catalog.languages,
    }
    writer.seal(catalog.num_shards, summary)
