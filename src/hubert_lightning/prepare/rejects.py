"""Listing the files that cannot be used, and deciding whether they are too many."""

import csv
import io
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.catalog import Catalog
from hubert_lightning.system.files import RUN_FILE, atomic_write, read_json

log = logging.getLogger(__name__)

REJECTS_FILE = "rejects.tsv"

Reject = dict[str, Any]


class Remedies(NamedTuple):
    """`hubert run` has other options than `hubert prepare`, and chooses its corpora's folders itself."""

    begin_again: str
    limit: str
    speech_only: str

    @classmethod
    def of(cls, corpus: Path) -> "Remedies":
        run = corpus.absolute().parent.parent / RUN_FILE
        for stage in read_json(run)["stages"] if run.is_file() else ():
            if f"corpus/{corpus.name}/corpus.json" in stage["outputs"]:
                return cls(f"add --redo {stage['name']}", "--prepare.max_reject_share", "--prepare.speech_only=true")
        return cls("prepare into a new folder", "--max-reject-share", "--speech-only")


def judge_rejects(
    catalog: Catalog,
    folder: Path,
    entries: list[Reject],
    pieces: list[Reject],
    gaps: list[Reject],
    kept_seconds: float,
    max_share: float,
) -> dict[str, Any]:
    """Returns the figures for the header. A long recording may be in `entries` once for each section that failed."""
    by_record = {reject["number"]: reject for reject in entries}
    rejects = [by_record[number] for number in sorted(by_record)]
    listed, num_files = folder.absolute() / REJECTS_FILE, len(catalog) - len(catalog.left_out)
    lost_pieces = sum(piece["seconds"] for piece in pieces)
    # A clip of under one frame, or one in which none was found, holds no speech. Leaving it out loses nothing.
    failures = [reject for reject in rejects if not reject["too_short"]]
    lost = _lost_seconds(catalog, [entry for entry in entries if not entry["too_short"]], kept_seconds)
    lost_in_gaps = sum(gap["seconds"] for gap in gaps)
    lost, kept_seconds = lost + lost_in_gaps, kept_seconds - lost_in_gaps
    if rejects or pieces or gaps:
        _write(listed, rejects + pieces + gaps)
    if pieces:
        log.warning(
            "%d pieces of long recordings, %.0f%% of the audio, have no usable picture. %s lists them.",
            len(pieces),
            100 * lost_pieces / (kept_seconds + lost_pieces + lost),
            listed,
        )
    if rejects or gaps:
        example, remedies = max(failures + gaps or rejects, key=lambda each: each["seconds"] or 0), Remedies.of(folder)
        lost_share = lost / (lost + kept_seconds + lost_pieces) if kept_seconds else 1.0
        damaged = f" and parts of {len({gap['path'] for gap in gaps})}" if gaps else ""
        report = (
            f"{len(rejects)} of {num_files} files{damaged}, with about {lost_share:.0%} of the audio, "
            "cannot be used, such as "
            f"{example['path']}: {example['reason']}. {listed} lists them"
        )
        if not kept_seconds:
            raise UserError(f"{report}. Correct the source and {remedies.begin_again}.")
        if (share := max(len(failures) / num_files, lost_share)) > max_share:
            raise UserError(
                f"{report}. Repair them and {remedies.begin_again}, "
                f"or go on without them with {remedies.limit}={min(1, int(share * 100 + 1) / 100):g}."
            )
        log.warning("%s.", report)
    return {
        "files": max(1, num_files - len(rejects)),
        "rejects": len(rejects) + len(pieces) + len(gaps),
        "rejected_seconds": lost + lost_pieces,
    }


def _lost_seconds(catalog: Catalog, entries: list[Reject], kept_seconds: float) -> float:
    """A file whose length cannot be read is judged by its size, and a missing one is taken for an average one."""
    sizes = np.delete(catalog.sizes, [*catalog.left_out, *(entry["number"] for entry in entries)])
    lost, kept_bytes = 0.0, max(1, int(sizes.sum()))
    for entry in entries:
        size = int(catalog.sizes[entry["number"]])
        share = size / kept_bytes if size >= 0 else 1 / max(1, len(sizes))
        lost += share * kept_seconds if entry["seconds"] is None else entry["seconds"]
    return lost


def _write(path: Path, rejects: list[Reject]) -> None:
    text = io.StringIO()
    table = csv.DictWriter(text, ["id", "path", "reason"], extrasaction="ignore", delimiter="\t", lineterminator="\n")
    table.writeheader()
    table.writerows(rejects)
    with atomic_write(path) as file:
        file.write(text.getvalue().encode(errors="backslashreplace"))  # file names need not be valid UTF-8
