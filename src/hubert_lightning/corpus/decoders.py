"""Opening audio files: libsndfile for what it reads exactly, and FFmpeg for AAC, video and long or irregular MP3."""

import io
import math
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Protocol

import numpy as np
import soundfile

if TYPE_CHECKING:
    import av

BLOCK_VALUES = 1 << 19
FFMPEG_BLOCK = 24_000  # the allocator reuses blocks this small, where larger ones cost page faults
UNKNOWN_FRAMES = 1 << 62  # libsndfile's length for a FLAC that was written to a pipe
PLACEHOLDER_BYTES = range(0x7FFF0000, 0x80010000), range(0xFFFF0000, 1 << 32)  # a WAV's, likewise
PREROLL_SECONDS = 0.5  # lossy decoders need the packets before a seek's target
MISSING_SECONDS = 0.2  # codec delay and padding make a stated length inexact
AAC_FRAME = 2048
SNDFILE_SIGNATURES = b"RIFF", b"RIFX", b"RF64", b"riff", b"FORM", b"fLaC", b"OggS", b"NIST", b".snd", b"dns.", b"caff"
# An MP3's first frame may be empty but for flags, the number of frames and the number of bytes.
XING_HEADER = re.compile(rb"\xff...\0{9,32}(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL)
ID3V1_BYTES = 128
MP3_CLIP_FRAMES = 1 << 21
ENDS_EARLY = "truncated (the file ends before its audio does)"


class BadAudio(Exception):
    """The message says what is wrong, and reads well after the file's name and a colon."""


class Decoder(Protocol):
    rate: int
    seconds: float
    """From the header; 0 if it does not say."""

    def blocks(self, first: int) -> Iterator[np.ndarray]:
        """(samples,) float32 with the channels averaged, from sample `first` on."""


class SndfileDecoder:
    def __init__(self, file: soundfile.SoundFile, head: bytes) -> None:
        self.file, self.rate, self.seconds = file, file.samplerate, file.frames / file.samplerate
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

    def blocks(self, first: int) -> Iterator[np.ndarray]:
        if first >= self.file.frames:
            return
        mp3 = self.file.format == "MP3"  # read in one go: soundfile seeks between reads, which makes an MP3 click
        step = self.file.frames if mp3 else min(BLOCK_VALUES // self.file.channels, 10 * self.rate)
        position = self.file.seek(first) if first and self.file.seekable() and not mp3 else 0
        while position < self.file.frames:
            block = self.file.read(min(step, self.file.frames - position), dtype="float32", always_2d=True)
            if not len(block):
                raise BadAudio(ENDS_EARLY)
            yield _downmix(block.T)[max(0, first - position) :]
            position += len(block)


class FFmpegDecoder:
    def __init__(self, file: IO[bytes], stack: ExitStack) -> None:
        import av

        # With no protocol allowed, a playlist cannot make FFmpeg open other files or addresses.
        options = {"protocol_whitelist": "none"}
        self.container = stack.enter_context(av.open(file, "r", container_options=options, metadata_errors="ignore"))
        if not self.container.streams.audio or not self.container.streams.audio[0].codec_context:
            raise BadAudio("unreadable (it has no audio track)")
        self.stream = stream = self.container.streams.audio[0]
        stream.codec_context.thread_count = 1
        self.rate, self.tick = stream.rate, float(stream.time_base or 0)
        self.seconds = stream.duration * self.tick if stream.duration else (self.container.duration or 0) / av.time_base
        # Other containers' lengths are guessed from the bit rate, or include a video track.
        name = self.container.format.name
        self.mp4 = "mp4" in name
        self.length_is_stated = self.mp4 or name == "flac" or ("matroska" in name and len(self.container.streams) == 1)

    def blocks(self, first: int) -> Iterator[np.ndarray]:
        import av

        origin = self.stream.start_time or 0
        target = first / self.rate - PREROLL_SECONDS
        if target > 0:
            self.container.seek(origin + int(target / self.tick), stream=self.stream)
        position = None if target > 0 else 0
        is_float = self.stream.format is not None and self.stream.format.name == "fltp"
        converter = av.AudioResampler(format="fltp", rate=self.rate)
        queue = av.AudioFifo()

        def take(count: int) -> np.ndarray:
            frame = queue.read(count)
            if frame is None or frame.sample_rate != self.rate:
                raise BadAudio("unreadable (its sample rate is not the one in its header)")
            return _downmix(frame.to_ndarray())

        for frame in self._frames():
            if position is None:
                position = round(((frame.pts or 0) - origin) * self.tick * self.rate)
                if frame.pts is None or position > first:
                    raise BadAudio("unreadable (its format cannot be read from a start time; convert it to FLAC)")
            frame.pts = None  # the queue insists on gapless times
            for converted in (frame,) if is_float else converter.resample(frame):
                queue.write(converted)
            if queue.samples > FFMPEG_BLOCK + AAC_FRAME:
                block = take(FFMPEG_BLOCK)
                yield block[max(0, first - position) :]
                position += len(block)
        position = position or 0
        excess = position + queue.samples - round(self.seconds * self.rate)
        if self.length_is_stated and excess < -MISSING_SECONDS * self.rate:
            raise BadAudio(f"truncated ({-excess / self.rate:.1f} s of {self.seconds:.1f} s are missing)")
        count = queue.samples - (excess if self.mp4 and 0 < excess < AAC_FRAME else 0)  # AAC pads its last frame
        if count > 0:
            yield take(count)[max(0, first - position) :]

    def _frames(self) -> Iterator["av.AudioFrame"]:
        """Tags and padding at either end of an MP3 reach the decoder as bad packets. Elsewhere they are damage."""
        import av

        begun = broken = False
        for packet in self.container.demux(self.stream):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                broken = begun
                continue
            if frames and broken:
                raise BadAudio("truncated or damaged (part of it cannot be decoded)")
            begun = begun or bool(frames)
            yield from frames


def _downmix(channels: np.ndarray) -> np.ndarray:
    """(channels, samples) to (samples,). Adding rows is many times faster than a mean over interleaved channels."""
    return channels[0] if len(channels) == 1 else sum(channels[1:], channels[0]) / len(channels)


@contextmanager
def open_decoder(source: Path | bytes) -> Iterator[Decoder]:
    """Any fault in opening or decoding, inside the block too, is raised as BadAudio."""
    with ExitStack() as stack:
        try:
            file = stack.enter_context(source.open("rb")) if isinstance(source, Path) else io.BytesIO(source)
            head = file.read(1024)
            file.seek(0)
            if not head:
                raise BadAudio("empty")
            sound = _open_sndfile(source, file, head)
            if sound is not None:
                yield SndfileDecoder(stack.enter_context(sound), head)
                return
            import av

            try:
                yield FFmpegDecoder(file, stack)
            except av.FFmpegError as error:
                raise BadAudio(f"unreadable ({error.strerror})") from None
            except ValueError:
                raise BadAudio("unreadable (its sample rate or channel count changes midway)") from None
        except soundfile.LibsndfileError as error:
            raise BadAudio(f"truncated or damaged ({error.error_string.rstrip('.')})") from None
        except OSError as error:
            raise BadAudio(f"unreadable ({error.strerror})") from None
        except UnicodeEncodeError:
            raise BadAudio("unreadable (this locale cannot spell its name; use a UTF-8 locale)") from None


def _open_sndfile(source: Path | bytes, file: IO[bytes], head: bytes) -> soundfile.SoundFile | None:
    """Chosen by content, since extensions lie."""
    if not head.startswith(SNDFILE_SIGNATURES) and not _is_exact_mp3(file, head):
        return None
    try:
        sound = soundfile.SoundFile(os.fsencode(source) if isinstance(source, Path) else io.BytesIO(source))
    except soundfile.LibsndfileError as error:
        # FFmpeg would read the first as little-endian noise, and the second as a shorter file.
        if head.startswith(b"RIFX") or (head.startswith(b"caff") and "malformed" in error.error_string):
            raise
        return None
    if sound.frames >= {"FLAC": UNKNOWN_FRAMES, "MP3": MP3_CLIP_FRAMES}.get(sound.format, math.inf):
        sound.close()
        return None
    return sound


def _is_exact_mp3(file: IO[bytes], head: bytes) -> bool:
    """libsndfile decodes MP3 faster, but stops at the length in the Xing header, or without one at a guess."""
    start = 10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1])) if head.startswith(b"ID3") else 0
    file.seek(start)
    header = XING_HEADER.match(file.read(64))
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if not header:
        return False
    stated = int.from_bytes(header[1])
    if size - start < 0.99 * stated and abs(size - stated) > ID3V1_BYTES:  # some encoders count the tags
        raise BadAudio(ENDS_EARLY)
    return size - start - stated in (0, ID3V1_BYTES)
