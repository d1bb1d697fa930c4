"""A file's moving pictures, upright and with square pixels, sampled 25 times a second by their timestamps."""

import math
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hubert_lightning.frames import VIDEO_RATE
from hubert_lightning.media.decoder_base import open_bytes
from hubert_lightning.media.decoders import BadAudio
from hubert_lightning.media.ffmpeg import open_with_ffmpeg

if TYPE_CHECKING:
    import av

LARGEST_CROP = 128  # the smallest whole faces in public corpora have 160 pixels a side
LONGEST_CROP_ASPECT = 4 / 3
SLACK_SECONDS = 0.5  # how far the ends of the pictures and of the audio may lie apart
LONGEST_STILL_SECONDS = 60
SEEK_MARGINS_SECONDS = (0, 2, 16)
TIE_SECONDS = 0.001  # Matroska rounds times to this, which must not decide between two pictures


class BadVideo(BadAudio):
    """A fault of the pictures alone."""


class Shown(NamedTuple):
    frame: "av.VideoFrame"
    seconds: float
    """From the audio's first sample."""
    damaged: bool


@contextmanager
def open_container(source: Path | bytes) -> Iterator["av.container.InputContainer"]:
    import av

    with ExitStack() as stack:
        try:
            container = stack.enter_context(open_with_ffmpeg(stack.enter_context(open_bytes(source))))
        except (av.FFmpegError, OSError, ValueError) as error:
            raise BadVideo(f"unreadable video ({getattr(error, 'strerror', error)})") from None
        yield container


def moving_stream(container: "av.container.InputContainer") -> "av.VideoStream | None":
    """Cover art and photographs are video streams to FFmpeg."""
    from av.stream import Disposition

    if container.format.name.endswith(("_pipe", "image2")):
        return None
    for stream in container.streams.video:
        still = stream.disposition & Disposition.attached_pic or stream.frames == 1
        if not still and stream.codec_context and stream.width and stream.height:
            return stream
    return None


def display_size(stream: "av.VideoStream") -> tuple[int, int]:
    """Width and height with square pixels, before any rotation."""
    return max(1, round(stream.width * (stream.sample_aspect_ratio or 1))), stream.height


def is_ready_crop(stream: "av.VideoStream") -> bool:
    short, long = sorted(display_size(stream))
    return long <= min(LARGEST_CROP, LONGEST_CROP_ASPECT * short)


@contextmanager
def open_pictures(source: Path | bytes, start: float = 0.0) -> Iterator["Pictures"]:
    """Ready to sample from `start` seconds on. Faults are raised as BadVideo."""
    # Some formats seek to a later picture than the one asked for, or to one that needs those before it.
    for target in (*(start - margin for margin in SEEK_MARGINS_SECONDS if start > margin), None):
        with open_container(source) as container, closing(Pictures(container)) as pictures:
            if pictures.begin(target, start):
                yield pictures
                return
    raise BadVideo("damaged picture (none of the video can be decoded)")


class Pictures:
    """Reads forwards only, and holds two pictures at a time."""

    def __init__(self, container: "av.container.InputContainer") -> None:
        from av.video.reformatter import VideoReformatter

        stream = moving_stream(container)
        if stream is None:
            raise BadVideo("no video (it has no moving pictures)")
        stream.codec_context.thread_count = 1
        self._container, self._stream, self._reformatter = container, stream, VideoReformatter()
        self.size, self.is_ready_crop = display_size(stream), is_ready_crop(stream)
        self._tick, self._period = float(stream.time_base or 0), 1 / float(stream.guessed_rate or VIDEO_RATE)
        clock = container.streams.audio[0] if container.streams.audio else stream
        self._origin = float((clock.start_time or 0) * (clock.time_base or 0))
        self._rest = self._decode()

    def close(self) -> None:
        """The generator refers back to this object, which would keep the decoder's memory until a collection."""
        self._rest.close()

    def begin(self, target: float | None, start: float) -> bool:
        """Seek to `target`, unless it is None. Returns whether that leads to the picture on screen at `start`."""
        import av

        try:
            if target is not None:
                self._container.seek(int((self._origin + target) / self._tick), stream=self._stream)
            first = next(self._rest, None)
        except (av.FFmpegError, BadVideo):
            return False
        if first is None:
            return False
        if target is not None and (first.seconds > start or first.frame.pts is None or not first.frame.key_frame):
            return False
        self._current, self._next = first, next(self._rest, None)
        # The matrix takes (x, y) to (a x + c y, b x + d y).
        matrix = first.frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        self._transposed = abs(b) > abs(a)
        self._steps = [-1 if sign < 0 else 1 for sign in ((b, c) if self._transposed else (d, a))]
        return True

    def sample(self, start: float) -> Iterator[Shown]:
        """The picture on screen in the middle of each 40 ms from `start` on, for as long as there is one."""
        if (late := self._current.seconds - start) > SLACK_SECONDS:
            raise BadVideo(f"out of step (the pictures begin {late:.1f} s after the audio)")
        for number in count():
            moment = start + (number + 0.5) / VIDEO_RATE + TIE_SECONDS
            while self._next and self._next.seconds <= moment:
                self._current, self._next = self._next, next(self._rest, None)
            age = moment - self._current.seconds
            if not self._next and age >= max(self._current.frame.duration * self._tick, self._period):
                return
            if age > LONGEST_STILL_SECONDS:
                raise BadVideo(f"damaged picture (there is none for over {LONGEST_STILL_SECONDS} s)")
            yield self._current

    def pixels(self, shown: Shown, size: tuple[int, int], format: str) -> np.ndarray:
        """(height, width) or (height, width, channels) uint8, scaled to `size` and then turned upright."""
        import av

        try:
            frame = self._reformatter.reformat(shown.frame, *size, format, interpolation="AREA", threads=1)
        except av.FFmpegError as error:
            raise BadVideo(f"unreadable video (its colours cannot be converted: {error.strerror})") from None
        pixels = frame.to_ndarray()
        return (pixels.swapaxes(0, 1) if self._transposed else pixels)[:: self._steps[0], :: self._steps[1]]

    def _decode(self) -> Generator[Shown, None, None]:
        """A fault spoils the pictures that are predicted from it, so it lasts until the next key frame."""
        import av

        # AVI stores no times for showing: pictures take their packets' times in turn.
        in_turn = self._container.format.name == "avi"
        turns: deque[int] = deque()
        seconds, last, damaged = -math.inf, None, False
        try:
            for packet in self._container.demux(self._stream):
                try:
                    frames = packet.decode()
                except av.InvalidDataError:
                    damaged = True
                    if last and packet.pts is not None and packet.pts * self._tick - self._origin > seconds:
                        seconds = packet.pts * self._tick - self._origin
                        yield Shown(last, seconds, damaged)
                    continue
                if in_turn and packet.dts is not None:
                    turns.append(packet.dts)
                for last in frames:
                    ticks = turns.popleft() if turns else last.pts
                    untimed = max(0.0, seconds + self._period)
                    seconds = untimed if ticks is None else ticks * self._tick - self._origin
                    damaged = last.is_corrupt or (damaged and not last.key_frame)
                    yield Shown(last, seconds, damaged)
        except (av.FFmpegError, OSError) as error:
            raise BadVideo(f"damaged picture ({error.strerror})") from None
