"""Opening audio files: libsndfile for what it reads exactly, FFmpeg for the rest, and joined files part by part."""

import io
import logging
import math
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np
import soundfile
import soxr

from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.media.decoder_base import BadAudio, Decoder, Track, open_bytes
from hubert_lightning.media.ffmpeg import MISSING_SHARE, FFmpegDecoder
from hubert_lightning.media.joins import XING_HEADER, Contents, find_parts, tag_size, unlisted_bytes
from hubert_lightning.media.shorten import HEADER_BYTES, ShortenDecoder, is_shortened

log = logging.getLogger(__name__)

BLOCK_VALUES = 1 << 19
UNKNOWN_FRAMES = 1 << 62  # libsndfile's length for a FLAC that was written to a pipe, or for chained Ogg
PLACEHOLDER_BYTES = range(0x7FFF0000, 0x80010000), range(0xFFFF0000, 1 << 32)  # a WAV's, likewise
SNDFILE_SIGNATURES = b"RIFF", b"RIFX", b"RF64", b"riff", b"FORM", b"fLaC", b"OggS", b"NIST", b".snd", b"dns.", b"caff"
ID3V1_BYTES = 128
MP3_CLIP_FRAMES = 1 << 21
VORBIS_PAGE_FRAMES = 255 * 2048  # at most. libsndfile misses its mark when it seeks into the last page
FLAC_STEP_SECONDS = 0.25
TRAILER_BYTES = 4096  # what programs append to a WAV, other than chunks and tags, is shorter
COPIED_SECONDS = 600  # a corpus may copy a 16 kHz mono FLAC of up to this length, so its own bytes must be sound
ENDS_EARLY = "truncated (the file ends before its audio does)"


class SndfileDecoder(Decoder):
    length_is_stated = True

    def __init__(self, source: Path | bytes, file: soundfile.SoundFile, head: bytes) -> None:
        self.source, self.file = source, file
        self.rate, self.num_channels, self.seconds = file.samplerate, file.channels, file.frames / file.samplerate
        self.is_stored_format = (file.format, self.rate, file.channels) == ("FLAC", SAMPLE_RATE, 1)
        # libsndfile reads a cut file as a shorter one, and says so only in its log.
        sizes = re.search(r"(?:data|riff|SSND|Data Size) *: (\d+) \(should be (\d+)\)", file.extra_info)
        stated, found = map(int, sizes.groups()) if sizes else (0, 0)
        sphere = re.search(rb"sample_count -i (\d+)", head) if file.format == "NIST" else None
        if (
            (stated > found + 1 and not any(stated in sizes for sizes in PLACEHOLDER_BYTES))
            or (sphere and int(sphere[1]) > file.frames * file.channels)
            or "does not match value from 'ds64'" in file.extra_info
            # Live recorders leave out Ogg's end mark, but stop after a whole page.
            or ("lacks an end-of-stream" in file.extra_info and "Junk after the last page" in file.extra_info)
        ):
            raise BadAudio(ENDS_EARLY)
        self._overruns = sphere is not None and int(sphere[1]) < file.frames  # it would take a header for audio

    def blocks(self, first: int) -> Iterator[np.ndarray]:
        """Joins are looked for only where libsndfile stops, so that a segment does not cost a whole file's reading."""
        if self._overruns and (parts := _parts_of(self.source)):
            yield from _joined_blocks(self, self.source, parts, first)
            return
        with suppress(soundfile.LibsndfileError):
            for block in self._sound_blocks(first):
                first += len(block)
                yield block
        may_be_copied = self.is_stored_format and self.seconds <= COPIED_SECONDS
        if parts := _parts_of(self.source):
            if may_be_copied:
                raise BadAudio(f"joined (it is {len(parts)} FLAC files end to end; give each as a file of its own)")
            yield from _joined_blocks(self, self.source, parts, first)
        elif first < self.file.frames:
            if may_be_copied:
                raise BadAudio("truncated or damaged (part of it cannot be decoded)")
            yield from self._damaged_flac(first) if self.file.format == "FLAC" else self._damaged_blocks(first)
        elif self.file.format in ("WAV", "WAVEX"):
            with _contents(self.source) as data:
                if (unlisted := unlisted_bytes(data)) > TRAILER_BYTES:
                    raise BadAudio(f"damaged (its header leaves out the last {unlisted:,} of its {len(data):,} bytes)")

    def _sound_blocks(self, first: int) -> Iterator[np.ndarray]:
        """Up to the block with the first fault."""
        if first >= self.file.frames:
            return
        mp3 = self.file.format == "MP3"  # read in one go: soundfile seeks between reads, which makes an MP3 click
        step = self.file.frames if mp3 else min(BLOCK_VALUES // self.file.channels, 10 * self.rate)
        target = min(first, self.file.frames - VORBIS_PAGE_FRAMES) if self.file.subtype == "VORBIS" else first
        position = self.file.seek(target) if target > 0 and self.file.seekable() and not mp3 else 0
        while position < self.file.frames:
            wanted = min(step, self.file.frames - position)
            block = self.file.read(wanted, dtype="float32", always_2d=True)
            if len(block) < wanted or (self.file.format == "OGG" and "reports a hole" in self.file.extra_info):
                return
            yield self.downmix(block.T)[max(0, first - position) :]
            position += wanted

    def _damaged_flac(self, first: int) -> Iterator[np.ndarray]:
        """Its frames are numbered, so each short stretch can be sought afresh. FFmpeg would lose count."""
        step, missing = round(FLAC_STEP_SECONDS * self.rate), 0
        for start in range(first, self.file.frames, step):
            wanted, block = min(step, self.file.frames - start), np.zeros((0, 1), np.float32)
            with suppress(soundfile.LibsndfileError), _sound_file(self.source) as file:
                file.seek(start)
                block = file.read(wanted, dtype="float32", always_2d=True)
            missing = 0 if len(block) == wanted else missing + wanted
            self.lost_seconds += wanted / self.rate if missing else 0
            yield np.zeros(wanted, np.float32) if missing else self.downmix(block.T)
        if missing > MISSING_SHARE * self.file.frames:
            raise BadAudio(ENDS_EARLY)

    def _damaged_blocks(self, first: int) -> Iterator[np.ndarray]:
        with ExitStack() as stack, _ffmpeg_faults():
            rest = FFmpegDecoder(stack.enter_context(open_bytes(self.source)), stack, length_is_stated=True)
            rest.channels = self.channels
            yield from _taken_over(self, rest, first)


class OtherDecoder(FFmpegDecoder):
    """For AAC, video, and long or irregular MP3."""

    def __init__(self, source: Path | bytes, file: IO[bytes], stack: ExitStack, is_exact_mp3: bool) -> None:
        super().__init__(file, stack, length_is_stated=is_exact_mp3)
        self.source, self._is_exact_mp3 = source, is_exact_mp3

    def blocks(self, first: int) -> Iterator[np.ndarray]:
        parts = [] if self._is_exact_mp3 else _parts_of(self.source)
        return _joined_blocks(self, self.source, parts, first) if parts else super().blocks(first)


@contextmanager
def open_decoder(source: Path | bytes | Track) -> Iterator[Decoder]:
    """Any fault in opening or decoding, inside the block too, is raised as BadAudio."""
    track = source if isinstance(source, Track) else Track(source)
    with _open_file(track.file) as decoder:
        decoder.channels = track.channels
        if track.duration:
            seconds, rounding = track.duration
            decoder.end = seconds if decoder.seconds >= seconds + rounding else None
        yield decoder


@contextmanager
def _open_file(source: Path | bytes) -> Iterator[Decoder]:
    with ExitStack() as stack:
        try:
            file = stack.enter_context(open_bytes(source))
            head = file.read(HEADER_BYTES)
            if not head:
                raise BadAudio("empty")
            if is_shortened(head):
                yield ShortenDecoder(source)
                return
            is_exact_mp3 = _is_exact_mp3(file, head)
            # Chosen by content, since extensions lie.
            sound = _open_sndfile(source, head) if head.startswith(SNDFILE_SIGNATURES) or is_exact_mp3 else None
            decoder: Decoder
            if sound is not None:
                yield (decoder := SndfileDecoder(source, stack.enter_context(sound), head))
            else:
                with _ffmpeg_faults():
                    yield (decoder := OtherDecoder(source, file, stack, is_exact_mp3))
        except soundfile.LibsndfileError as error:
            raise BadAudio(f"truncated or damaged ({error.error_string.rstrip('.')})") from None
        except OSError as error:
            raise BadAudio(f"unreadable ({error.strerror})") from None
        except UnicodeEncodeError:
            raise BadAudio("unreadable (this locale cannot spell its name; use a UTF-8 locale)") from None
    if decoder.lost_seconds and isinstance(source, Path):
        log.warning("%s is damaged: %.2f s of it cannot be decoded. The rest is used.", source, decoder.lost_seconds)


def _joined_blocks(whole: Decoder, source: Path | bytes, parts: list[slice], first: int) -> Iterator[np.ndarray]:
    """The parts in turn, at the rate of `whole`, from its sample `first` on."""
    skip = first / whole.rate
    for span in parts:
        with _contents(source) as data, open_decoder(Track(data[span], whole.channels)) as part:
            if skip:
                seconds = part.seconds if part.length_is_stated else _decoded_seconds(data[span])
                if round(skip * part.rate) >= round(seconds * part.rate):
                    skip = max(0.0, skip - seconds)
                    continue
            yield from _taken_over(whole, part, round(skip * part.rate))
            skip = 0.0


def _decoded_seconds(source: bytes) -> float:
    with open_decoder(source) as decoder:
        return sum(map(len, decoder.blocks(0))) / decoder.rate


def _taken_over(whole: Decoder, part: Decoder, first: int) -> Iterator[np.ndarray]:
    """The blocks of `part` from its sample `first` on, at the rate of `whole`, which is told what they lose."""
    lost_before = whole.lost_seconds
    resampler = None if part.rate == whole.rate else soxr.ResampleStream(part.rate, whole.rate, 1)
    for block in part.blocks(first):
        whole.lost_seconds = lost_before + part.lost_seconds
        yield resampler.resample_chunk(block) if resampler else block
    whole.lost_seconds = lost_before + part.lost_seconds
    if resampler:
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def _parts_of(source: Path | bytes) -> list[slice]:
    with _contents(source) as data:
        return find_parts(data)


@contextmanager
def _contents(source: Path | bytes) -> Iterator[Contents]:
    if isinstance(source, bytes):
        yield source
        return
    with source.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as data:
        yield data


@contextmanager
def _ffmpeg_faults() -> Iterator[None]:
    import av

    try:
        yield
    except (av.FFmpegError, ValueError) as error:
        raise BadAudio(f"unreadable ({getattr(error, 'strerror', error)})") from None


def _sound_file(source: Path | bytes) -> soundfile.SoundFile:
    return soundfile.SoundFile(os.fsencode(source) if isinstance(source, Path) else io.BytesIO(source))


def _open_sndfile(source: Path | bytes, head: bytes) -> soundfile.SoundFile | None:
    try:
        sound = _sound_file(source)
    except soundfile.LibsndfileError as error:
        # FFmpeg would read the first as little-endian noise, and the second as a shorter file.
        if head.startswith(b"RIFX") or (head.startswith(b"caff") and "malformed" in error.error_string):
            raise
        return None
    is_chain = sound.format == "OGG" and sound.frames >= UNKNOWN_FRAMES and _parts_of(source)
    if is_chain or sound.frames >= {"FLAC": UNKNOWN_FRAMES, "MP3": MP3_CLIP_FRAMES}.get(sound.format, math.inf):
        sound.close()
        return None
    return sound


def _is_exact_mp3(file: IO[bytes], head: bytes) -> bool:
    """libsndfile decodes MP3 faster, but stops at the length in the Xing header, or without one at a guess."""
    start = file.seek(tag_size(head))
    header = XING_HEADER.match(file.read(64))
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if not header:
        return False
    stated = int.from_bytes(header[1])
    if size - start < 0.99 * stated and abs(size - stated) > ID3V1_BYTES:  # some encoders count the tags
        raise BadAudio(ENDS_EARLY)
    return size - start - stated in (0, ID3V1_BYTES)
