"""Decoding one audio stream with FFmpeg, past any damage."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, groupby
from typing import IO, TYPE_CHECKING

import numpy as np

from hubert_lightning.media.decoder_base import BadAudio, Decoder

if TYPE_CHECKING:
    import av

BLOCK = 24_000  # the allocator reuses blocks this small, where larger ones cost page faults
PREROLL_SECONDS = 0.5  # lossy decoders need the packets before a seek's target
MISSING_SECONDS = 0.2  # codec delay and padding make a stated length inexact
MISSING_SHARE = 0.01  # less than this missing from the end is damage, and more is a file that was cut off
AAC_FRAME = 2048
JITTER_SECONDS = 0.1  # live recorders' timestamps wander by less
CLOCK_JUMP_SECONDS = 10  # in an MPEG stream, a longer step is a new clock and no gap
UNTIMED_FORMATS = ("mp3", "aac", "ac3", "eac3")  # FFmpeg counts their frames, and misses destroyed ones


def open_with_ffmpeg(file: IO[bytes]) -> "av.container.InputContainer":
    """With no protocol allowed, a playlist cannot make FFmpeg open other files or addresses."""
    import av

    return av.open(file, "r", container_options={"protocol_whitelist": "none"}, metadata_errors="ignore")


class FFmpegDecoder(Decoder):
    def __init__(self, file: IO[bytes], stack: ExitStack, length_is_stated: bool = False) -> None:
        import av

        self.container = stack.enter_context(open_with_ffmpeg(file))
        if not self.container.streams.audio or not self.container.streams.audio[0].codec_context:
            raise BadAudio("unreadable (it has no audio track)")
        self.stream = stream = self.container.streams.audio[0]
        stream.codec_context.thread_count, self._file = 1, file
        if stream.codec_context.name == "flac":
            stream.codec_context.options = {"err_detect": "crccheck+explode"}  # or damage is decoded as noise
        self.rate, self.tick, self.origin = stream.rate, float(stream.time_base or 0), stream.start_time or 0
        self.num_channels = stream.codec_context.channels
        self.seconds = stream.duration * self.tick if stream.duration else (self.container.duration or 0) / av.time_base
        # Other containers' lengths are guessed from the bit rate, or include a video track.
        self.format = name = self.container.format.name
        alone = "matroska" in name and len(self.container.streams) == 1
        self.length_is_stated = bool(self.seconds) and (length_is_stated or "mp4" in name or name == "flac" or alone)

    def blocks(self, first: int) -> Iterator[np.ndarray]:
        frames, position = self._seek(first)
        met_gap = False
        for kind, run in groupby(frames, _kind):
            if kind is None:
                met_gap, gap = True, round(sum(run) * self.rate)  # type: ignore[arg-type]
                for start in range(max(position, first), position + gap, BLOCK):
                    silence = np.zeros(min(BLOCK, position + gap - start), np.float32)
                    self.lost_seconds += len(silence) / self.rate
                    yield silence
                position += gap
                continue
            for block in self._converted(run, position):  # type: ignore[arg-type]
                yield block[max(0, first - position) :]
                position += len(block)
        missing = self.seconds - position / self.rate
        if self.length_is_stated and missing > MISSING_SECONDS:
            if missing > MISSING_SHARE * self.seconds and not met_gap:
                raise BadAudio(f"truncated ({missing:.1f} s of {self.seconds:.1f} s are missing)")
            self.lost_seconds += missing

    def _seek(self, first: int) -> tuple[Iterator["av.AudioFrame | float"], int]:
        """The frames from a little before sample `first` on, and the sample at which they start."""
        target = first / self.rate - PREROLL_SECONDS
        if target <= 0:
            return self._frames(), 0
        self.container.seek(self.origin + int(target / self.tick), stream=self.stream)
        frames = self._frames()
        frame = next(frames, None)
        if frame is None or isinstance(frame, float):
            return frames, 0
        position = round(((frame.pts or 0) - self.origin) * self.tick * self.rate)
        if frame.pts is None or position > first:
            raise BadAudio("unreadable (it cannot be read from that start time; convert it to FLAC)")
        return chain([frame], frames), position

    def _converted(self, frames: Iterator["av.AudioFrame"], position: int) -> Iterator[np.ndarray]:
        """Frames of one kind, which start at sample `position`, as mono blocks at the stream's rate."""
        import av

        converter, queue = av.AudioResampler(format="fltp", rate=self.rate), av.AudioFifo()
        for frame in chain(frames, [None]):
            if frame is not None:
                frame.pts = None  # the queue insists on gapless times
            for converted in converter.resample(frame):
                queue.write(converted)
            if queue.samples > BLOCK + AAC_FRAME and (block := queue.read(BLOCK)):
                position += BLOCK
                yield self.downmix(block.to_ndarray())
        excess = position + queue.samples - round(self.seconds * self.rate)
        padding = excess if "mp4" in self.format and 0 < excess < AAC_FRAME else 0  # AAC pads its last frame
        if queue.samples > padding and (block := queue.read(queue.samples - padding)):
            yield self.downmix(block.to_ndarray())

    def _frames(self) -> Iterator["av.AudioFrame | float"]:
        """The frames, with the seconds of any gap between two. Bad packets at either end are tags and padding."""
        untimed = self.format in UNTIMED_FORMATS
        longest = CLOCK_JUMP_SECONDS if self.format in ("mpeg", "mpegts") else self.seconds or CLOCK_JUMP_SECONDS
        due, broken = None, False  # when the next frame should start, and if a packet since the last was bad
        next_byte = good_bytes = 0
        good_seconds = 0.0
        for decoded in self._packets():
            if decoded is None:
                broken = True
                continue
            packet, frames = decoded
            # The MP3 decoder passes over zeros before a frame without an error.
            if not frames or (untimed and packet.size and not memoryview(packet)[0]):
                continue
            seconds = sum(frame.samples / frame.sample_rate for frame in frames)
            if untimed and packet.pos is not None:
                # The gap is judged by its bytes, in whole frames, which is exact at a constant bit rate.
                if good_bytes and (skipped := packet.pos - next_byte) > 0:
                    yield round(skipped * good_seconds / good_bytes / seconds) * seconds
                next_byte = packet.pos + packet.size
                good_bytes, good_seconds = good_bytes + packet.size, good_seconds + seconds
            elif frames[0].pts is not None:
                start = frames[0].pts * self.tick
                if due is not None and (self.tick if broken else JITTER_SECONDS) < start - due < longest:
                    yield start - due
                due, broken = start + seconds, False
            yield from frames
        if self.format == "aac" and broken and good_bytes:  # its demuxer drops damage, and does not say where
            self.lost_seconds += max(0, self._file.tell() - next_byte) * good_seconds / good_bytes

    def _packets(self) -> Iterator[tuple["av.Packet", list["av.AudioFrame"]] | None]:
        """Each packet with its frames, or None where there is damage."""
        import av

        while True:
            place = self._file.tell()
            try:
                for packet in self.container.demux(self.stream):
                    try:
                        yield packet, packet.decode()
                    except av.FFmpegError:
                        yield None
                return
            except av.InvalidDataError:  # a demuxer searches only so far for the end of damage, but can go on
                if self._file.tell() <= place:
                    raise
                yield None


def _kind(frame: "av.AudioFrame | float") -> tuple[str, int, int] | None:
    """Joined streams may differ in all of these. A gap has no kind."""
    return None if isinstance(frame, float) else (frame.format.name, frame.layout.nb_channels, frame.sample_rate)
