"""Small videos for the corpus tests."""

from fractions import Fraction

import av
import numpy as np
from corpus_helpers import chirp

from hubert_lightning.media.video import stream_mouths

BITS = 10


def numbered(number):
    """A 96 by 96 picture whose stripes spell its number, under a band that keeps it from being blank."""
    picture = np.full((96, 96), 40, np.uint8)
    picture[:8] = 200
    picture[16:, : 8 * BITS] = np.repeat(40 + 160 * (number >> np.arange(BITS) & 1), 8)
    return picture


def numbers_in(frames):
    return (frames[:, 50, 4 : 8 * BITS : 8] > 120) @ (1 << np.arange(BITS))


def on_screen(times, num_frames, start=0.0):
    """The number of the picture that shows in the middle of each frame."""
    return (np.searchsorted(times, start + (np.arange(num_frames) + 0.5) / 25 + 1e-3, side="right") - 1).clip(0)


def write_video(
    path, pictures, rate=25, times=None, audio="chirp", audio_start=0.0, codecs=("libx264", "aac"), configure=None
):
    """`pictures` are grey or RGB, and show from `times`, or else evenly. `audio` is at 16 kHz, or None."""
    rate = Fraction(rate)
    audio = chirp(len(pictures) / rate) if isinstance(audio, str) else audio
    tick = 1 / rate if times is None else Fraction(1, 1000)
    with av.open(str(path), "w") as container:
        options = {"preset": "superfast", "crf": "18"} if codecs[0] == "libx264" else {"qmax": "3"}
        video = container.add_stream(codecs[0], rate=rate, options={"g": "12", "bf": "2", **options})
        video.height, video.width = pictures[0].shape[:2]
        video.codec_context.time_base, video.codec_context.thread_count = tick, 1
        if configure:
            configure(video)
        packets = []
        if audio is not None:
            sound = container.add_stream(codecs[1], rate=16000, layout="mono")
            frame = av.AudioFrame.from_ndarray(audio[None], format="fltp", layout="mono")
            frame.sample_rate, frame.pts, frame.time_base = 16000, round(audio_start * 16000), Fraction(1, 16000)
            packets += sound.encode(frame) + sound.encode(None)
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(
                np.ascontiguousarray(np.atleast_3d(picture).repeat(7 - 2 * picture.ndim, 2))
            )
            frame.pts, frame.time_base = number if times is None else round(times[number] / tick), tick
            packets += video.encode(frame)
        container.mux(sorted(packets + video.encode(None), key=lambda packet: packet.dts * packet.time_base))
    return path


def write_numbered(path, count=25, **options):
    return write_video(path, [numbered(number) for number in range(count)], **options)


def mouths_of(path):
    return np.concatenate(list(stream_mouths(path)))


def videos(corpus):
    return {utterance.metadata["id"]: utterance.video for utterance in corpus.read(range(len(corpus)), video=True)}


def distance(first, second):
    return np.abs(first.astype(int) - second).mean()
