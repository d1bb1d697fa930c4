"""Decoding one record of a source for a model, in blocks, so that its length does not matter."""

import os
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch

from hubert_lightning.errors import UserError
from hubert_lightning.frames import MOUTH_SIZE, VIDEO_RATE, count_frames
from hubert_lightning.media.audio import resampled_blocks
from hubert_lightning.media.decoder_base import bad_file
from hubert_lightning.media.decoders import BadAudio, open_decoder
from hubert_lightning.media.pictures import BadVideo, moving_stream, open_container, open_pictures
from hubert_lightning.media.video import media_streams, read_mouths, stream_mouths
from hubert_lightning.models.clip import Clip, InputSpec
from hubert_lightning.prepare.sources.record import Record


def read_record(record: Record, root: Path, input_spec: InputSpec, needs_both: bool) -> Iterator[Clip]:
    """Unless it `needs_both`, a model that takes both streams makes do with the one that a record has."""
    path = root / record.path
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises where a folder cannot be entered
        raise UserError(f"{path} is not a file. Correct the path, or leave it out.")
    try:
        audio = _audio(record, root)
        if not input_spec.sees:
            yield from (Clip.of(block, None) for block in audio)
        elif _is_whole_file(record, root):
            yield from _whole_video(path, map(torch.from_numpy, audio), input_spec.hears, needs_both)
        else:
            yield _stretch_of_video(record, root, np.concatenate(list(audio)), needs_both or not input_spec.hears)
    except (BadAudio, OSError) as error:
        part = f" ({record.id})" if record.start is not None or record.span or record.cell else ""
        raise bad_file(f"{path}{part}", error) from None


def _audio(record: Record, root: Path) -> Iterator[np.ndarray]:
    with open_decoder(record.audio(root)) as decoder:
        yield from resampled_blocks(decoder, record.start or 0.0, record.end)


def _is_whole_file(record: Record, root: Path) -> bool:
    """Whether its sound and its pictures are all those of the file at its path."""
    is_elsewhere = record.video or record.span or record.cell
    return not is_elsewhere and record.start is None and _reaches_end(record, root)


def _reaches_end(record: Record, root: Path) -> bool:
    """Only the file's header can tell whether a `duration` cuts anything."""
    if record.end is not None or record.duration is None:
        return record.end is None
    with open_decoder(record.audio(root)) as decoder:
        return decoder.end is None


def _whole_video(path: Path, audio: Iterator[torch.Tensor], hears: bool, needs_both: bool) -> Iterator[Clip]:
    has_audio, has_video = media_streams(path)
    if needs_both and not (has_audio and has_video):
        lacking = "video" if has_audio else "audio"
        raise UserError(f"{path} has no {lacking}. Leave out --streams both to use what each file has.")
    if hears and not has_video:
        return map(Clip, audio)
    mouths = map(torch.from_numpy, stream_mouths(path))
    return _in_step(audio, chain.from_iterable(mouths), path) if has_audio else map(Clip.silent, mouths)


def _stretch_of_video(record: Record, root: Path, audio: np.ndarray, needs_video: bool) -> Clip:
    """A segment, a member of an archive, or audio whose pictures are in another file: read as `prepare` does."""
    source, start = record.pictures(root), record.start or 0.0
    if not (needs_video or record.video or _has_pictures(source)):
        return Clip.of(audio, None)
    with open_pictures(source, start) as pictures:
        mouths = read_mouths(pictures, start, count_frames(len(audio), VIDEO_RATE), to_end=_reaches_end(record, root))
    return Clip.of(audio, mouths)


def _has_pictures(source: Path | bytes) -> bool:
    try:
        with open_container(source) as container:
            return moving_stream(container) is not None
    except BadVideo:  # libsndfile reads some files that FFmpeg does not
        return False


def _in_step(audio: Iterator[torch.Tensor], mouths: Iterator[torch.Tensor], path: Path) -> Iterator[Clip]:
    """The last picture stays on screen if the audio goes on a little longer."""
    num_samples = num_frames = repeated = 0
    last = torch.zeros(MOUTH_SIZE, MOUTH_SIZE, dtype=torch.uint8)
    for block in audio:
        num_samples += len(block)
        wanted = count_frames(num_samples, VIDEO_RATE) - num_frames
        frames = [last, *islice(mouths, wanted)]
        last, missing = frames[-1], wanted + 1 - len(frames)
        num_frames, repeated = num_frames + wanted, repeated + missing
        if repeated > VIDEO_RATE:
            raise UserError(f"{path}: the picture ends over a second before the sound. Cut them to one length.")
        yield Clip(block, torch.stack(frames + [last] * missing)[1:])
    if len(list(islice(mouths, VIDEO_RATE + 1))) > VIDEO_RATE:
        raise UserError(f"{path}: the sound ends over a second before the picture. Cut them to one length.")
