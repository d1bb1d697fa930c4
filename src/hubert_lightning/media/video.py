"""Any talking video as 96 by 96 grey crops of the mouth, 25 a second, in step with its audio."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from hubert_lightning.frames import MOUTH_SIZE, VIDEO_RATE
from hubert_lightning.media.decoder_base import bad_file
from hubert_lightning.media.decoders import BadAudio, open_decoder
from hubert_lightning.media.pictures import (
    SLACK_SECONDS,
    BadVideo,
    Pictures,
    Shown,
    moving_stream,
    open_container,
    open_pictures,
)

BLOCK_FRAMES = 250
SLACK_FRAMES = int(SLACK_SECONDS * VIDEO_RATE)
LONGEST_SIDE = 1920  # larger pictures are scaled down before the face is looked for
BLANK_RANGE = 8  # grey levels between a blank crop's darkest and lightest pixels
MAX_BAD_SHARE = 0.25


def media_streams(path: Path) -> tuple[bool, bool]:
    """Whether a file has audio, and whether it has moving pictures."""
    try:
        with open_container(Path(path)) as container:
            return bool(container.streams.audio), moving_stream(container) is not None
    except BadVideo:
        pass  # libsndfile reads some files that FFmpeg does not
    try:
        with open_decoder(Path(path)):
            return True, False
    except BadAudio as error:
        raise bad_file(path, error) from None


def stream_mouths(path: Path) -> Iterator[np.ndarray]:
    """Successive (frames, 96, 96) uint8 blocks, from the audio's first sample, if any, to the last picture."""
    try:
        with open_pictures(Path(path)) as pictures:
            mouths = _mouths(pictures, pictures.sample(0.0))
            while block := list(islice(mouths, BLOCK_FRAMES)):
                yield np.stack(block)
    except BadVideo as error:
        raise bad_file(path, error) from None


def read_mouths(pictures: Pictures, start: float, num_frames: int, to_end: bool) -> np.ndarray:
    """(num_frames, 96, 96) uint8 from `start` seconds on. With `to_end`, the pictures must end about there too."""
    frames = np.empty((num_frames + (SLACK_FRAMES + 1) * to_end, MOUTH_SIZE, MOUTH_SIZE), np.uint8)
    found = 0
    for found, mouth in enumerate(_mouths(pictures, islice(pictures.sample(start), len(frames))), 1):
        frames[found - 1] = mouth
    if found < num_frames - SLACK_FRAMES:
        raise BadVideo(f"out of step (the pictures end {(num_frames - found) / VIDEO_RATE:.1f} s before the audio)")
    if found > num_frames + SLACK_FRAMES:
        raise BadVideo(f"out of step (the pictures go on for over {SLACK_SECONDS} s after the audio)")
    frames[found:] = frames[found - 1]
    return frames[:num_frames]


def _mouths(pictures: Pictures, samples: Iterator[Shown]) -> Iterator[np.ndarray]:
    """A crop per sample. Whether too many were bad is known, and raised, after the last."""
    total = damaged = blank = faceless = 0

    def pixels(size: tuple[int, int], format: str) -> Iterator[np.ndarray]:
        nonlocal total, damaged
        for shown in samples:
            total, damaged = total + 1, damaged + shown.damaged
            yield pictures.pixels(shown, size, format)

    crops: Iterator[tuple[np.ndarray, bool]]
    if pictures.is_ready_crop:
        crops = ((crop, True) for crop in pixels((MOUTH_SIZE, MOUTH_SIZE), "gray"))
    else:
        from hubert_lightning.media.faces import crop_faces

        scale = min(1, LONGEST_SIDE / max(pictures.size))
        width, height = (max(1, round(side * scale)) for side in pictures.size)
        crops = crop_faces(pixels((width, height), "rgb24"))
    for crop, has_face in crops:
        faceless += not has_face
        blank += bool(np.ptp(crop[::4, ::4]) < BLANK_RANGE)
        yield crop
    if not total:
        raise BadVideo("out of step (the pictures end before the audio begins)")
    for count, fault, detail in (
        (damaged, "damaged picture", "decode with errors"),
        (faceless, "no face", "show none"),
        (blank, "damaged picture", "are blank"),
    ):
        if count > MAX_BAD_SHARE * total:
            raise BadVideo(f"{fault} ({count} of {total} frames {detail})")
