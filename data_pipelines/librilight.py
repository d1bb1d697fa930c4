"""Libri-Light (Kahn and others, 2020): untranscribed audiobooks, and small transcribed sets for fine-tuning."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from steps import choose, fetch_archive, prepare_set, run, transcribed_folders

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources.folder import read_folder
from hubert_lightning.prepare.sources.record import Record
from hubert_lightning.system.files import read_json

MD5 = {
    "small.tar": "c49207eb86a8e8ac895561c37232041e",
    "medium.tar": "c75e7ac62471bfbf2db77528d62a9b74",
    "large.tar": "4dfbac018f50b99797ece101fc9f0c30",
    "librispeech_finetuning.tgz": "7f83024cb1334bfa372d1af2c75c3a77",
}
UNLABELLED = {"unlab-600": ["small"], "unlab-6k": ["small", "medium"], "unlab-60k": ["small", "medium", "large"]}
LABELLED = {"10min": ["1h/0"], "1h": ["1h"], "10h": ["1h", "9h"]}

MAX_SEGMENT_SECONDS = 40.0
MAX_PAUSE_SECONDS = 2.0


def librilight(
    root: Path,
    sets: str = "10min,1h,10h",
    mirror: str = "https://dl.fbaipublicfiles.com/librilight/data",
    workers: int | None = None,
    manifest_only: bool = False,
) -> None:
    """Download Libri-Light and prepare a corpus for each set. Run it again to continue.

    Args:
        root: The folder for downloads, audio, manifests and corpora.
        sets: Names with commas between them: 10min, 1h, 10h, unlab-600, unlab-6k or unlab-60k.
        mirror: Where the archives are.
        workers: Processes to prepare with. By default, one per core.
        manifest_only: Stop at the manifests, to prepare them later or on a cluster.
    """
    for name in choose("Libri-Light", "set", sets, LABELLED | UNLABELLED):
        if name in LABELLED:
            archives = ["librispeech_finetuning.tgz"]
            records = transcribed_folders(root, [f"librispeech_finetuning/{folder}" for folder in LABELLED[name]])
        else:
            archives = [f"{part}.tar" for part in UNLABELLED[name]]
            records = voiced_segments(root, UNLABELLED[name])
        for archive in archives:
            fetch_archive(f"{mirror}/{archive}", MD5[archive], root)
        prepare_set(root, name, records, workers, manifest_only)


def voiced_segments(root: Path, parts: list[str]) -> Iterator[Record]:
    for part in parts:
        for record in read_folder(root / "audio" / part):
            beside = (root / "audio" / part / record.path).with_suffix(".json")
            try:
                facts = read_json(beside)
                spans, speaker = facts["voice_activity"], str(facts["speaker"])
            except (OSError, ValueError, KeyError) as error:
                raise UserError(f"Cannot read voice activity from {beside} ({error!r}). Restore the file.") from None
            for start, end in join_spans(spans):
                yield Record(f"../audio/{part}/{record.path}", record.id, None, speaker, "en", start, end)


def join_spans(spans: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Join stretches of speech across short pauses, which stay in the audio."""
    joined: list[tuple[float, float]] = []
    for start, end in spans:
        if joined and start - joined[-1][1] <= MAX_PAUSE_SECONDS and end - joined[-1][0] <= MAX_SEGMENT_SECONDS:
            joined[-1] = joined[-1][0], end
        elif end > start:
            joined.append((start, end))
    return joined


if __name__ == "__main__":
    run(librilight)
