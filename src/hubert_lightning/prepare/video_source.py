"""Whether a source has video to keep, judged by a few of its files."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from hubert_lightning.errors import UserError
from hubert_lightning.media.face_models import load_models
from hubert_lightning.media.pictures import BadVideo, is_ready_crop, moving_stream, open_container
from hubert_lightning.prepare.catalog import Catalog
from hubert_lightning.settings.resume_guard import require_same_settings

log = logging.getLogger(__name__)

Footage = Literal["crops", "faces"]

VOTES = 15
SOUND_ONLY_SUFFIXES = (".flac", ".wav", ".mp3", ".sph", ".opus", ".parquet")


def footage(catalog: Catalog) -> Footage | None:
    """`crops` if most of the files tried are ready crops, or else `faces` if any has moving pictures."""
    votes: list[Footage | None] = []
    for record in map(catalog.__getitem__, catalog.probes):
        if (record.video or record.path).lower().endswith(SOUND_ONLY_SUFFIXES):
            votes.append(None)
            continue
        with suppress(BadVideo, OSError), open_container(record.pictures(catalog.root)) as container:
            stream = moving_stream(container)
            votes.append(None if stream is None else "crops" if is_ready_crop(stream) else "faces")
        if len(votes) >= VOTES:
            break
    return "crops" if 2 * votes.count("crops") > len(votes) else "faces" if any(votes) else None


def keeps_video(catalog: Catalog, wanted: bool | None, corpus: Path, stored: dict[str, Any] | None) -> bool:
    """Settle `prepare`'s option. A corpus that has been begun keeps its choice."""
    if stored is not None:
        chosen = stored.get("video", False)
        require_same_settings(corpus, {"video": chosen}, {"video": chosen if wanted is None else wanted})
        return chosen
    if wanted:
        require_footage(catalog)
    if wanted is not None:
        return wanted
    if (found := footage(catalog)) == "faces":
        log.info("%s has moving pictures, but only its audio is kept. Add --video to keep the mouth.", catalog.source)
    return found == "crops"


def require_footage(catalog: Catalog) -> None:
    if not (found := footage(catalog)):
        first = catalog[catalog.probes[0]]
        raise UserError(
            f"No video was found in {catalog.source}: {catalog.root / (first.video or first.path)} is missing or has "
            "no moving pictures. Give video files, or a manifest with a `video` column. For the audio alone, "
            "leave out --video, choose a recipe that reads no lips, or give `hubert finetune` --model.streams=audio."
        )
    if found == "faces":
        load_models()  # fetched once, and found wanting before anything is written


def video_fingerprint(catalog: Catalog, max_missing_share: float) -> str:
    """Of the names and sizes of the video files that are listed beside audio files."""
    digest, num_missing, example = hashlib.sha256(), 0, None
    for number in range(len(catalog)):
        if video := catalog[number].video:
            path = catalog.root / video
            try:
                size = path.stat().st_size
            except (OSError, ValueError):
                size, num_missing, example = -1, num_missing + 1, example or path
            digest.update(ascii((number, path.name, size)).encode())
    if num_missing > max_missing_share * len(catalog):
        raise UserError(
            f"{num_missing} of the {len(catalog)} video files in {catalog.source} are missing, such as {example}. "
            f"Correct the paths; relative ones start from {catalog.root}."
        )
    return digest.hexdigest()[:16]
