"""A few seconds of speech, drawn above any mouths, and its phones and units."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hubert_lightning.evaluation.alignments import Alignments
from hubert_lightning.frames import SAMPLE_RATE, SHORT_RATE, VIDEO_RATE, WINDOW
from hubert_lightning.report.plots import WIDE_INCHES, new_figure, shortened, to_svg

SECONDS, LEAD_SECONDS = 3.0, 0.15
STEP, RANGE_DB = 80, 70
SPECTROGRAM_INCHES, TIER_INCHES = 2.2, 0.36
MOUTHS, MOUTH_INCHES = 15, 0.68
LETTER_SHARE = 0.009  # of the plot's width


@dataclass(frozen=True)
class Tier:
    name: str
    spans: list[tuple[float, float, str]]
    """Start and end in seconds, and the text."""
    shades: tuple[str, str]

    @classmethod
    def of_units(cls, name: str, units: np.ndarray, rate: int) -> Self:
        starts = np.flatnonzero(np.diff(units, prepend=-1)).tolist()
        runs = zip(starts, [*starts[1:], len(units)], strict=True)
        spans = [(start / rate, end / rate, str(units[start])) for start, end in runs]
        return cls(name, spans, ("#dcebf7", "#b5d4ec"))

    @classmethod
    def of_phones(cls, alignments: Alignments, utterance: str) -> Self:
        rows = alignments.spans[utterance].tolist()
        spans = [(start / SHORT_RATE, end / SHORT_RATE, alignments.phones[phone]) for start, end, phone in rows]
        return cls("phones", spans, ("#fdebd9", "#f8cfa8"))


def spectrogram(audio: np.ndarray, tiers: list[Tier], video: np.ndarray | None = None) -> str:
    """Shows SECONDS of the audio, from just before it first grows loud."""
    length, onset = int(SECONDS * SAMPLE_RATE), int((np.abs(audio) >= 0.1 * np.abs(audio).max()).argmax())
    first = max(0, min(onset - int(LEAD_SECONDS * SAMPLE_RATE), len(audio) - length))
    clip = audio[first : first + length]
    start, end = first / SAMPLE_RATE, (first + len(clip)) / SAMPLE_RATE
    emphasised = np.pad(clip[1:] - 0.97 * clip[:-1], WINDOW // 2)
    frames = np.lib.stride_tricks.sliding_window_view(emphasised, WINDOW)[::STEP] * np.hanning(WINDOW)
    decibels = 20 * np.log10(np.abs(np.fft.rfft(frames)).T + 1e-6)
    loudest = max(decibels.max(), -20)  # silence stays dark

    heights = [SPECTROGRAM_INCHES, *[MOUTH_INCHES] * (video is not None), *[TIER_INCHES] * len(tiers)]
    with new_figure(WIDE_INCHES, sum(heights) + 0.55) as figure:
        figure.get_layout_engine().set(h_pad=0.02, hspace=0)
        rows = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        colours = {"cmap": "magma", "vmin": loudest - RANGE_DB, "vmax": loudest}
        rows[0].imshow(decibels, origin="lower", aspect="auto", extent=(start, end, 0, SAMPLE_RATE / 2000), **colours)
        rows[0].set_ylabel("kHz")
        if video is not None:
            _draw_mouths(rows[1], video, start, end)
        for axes, tier in zip(rows[len(rows) - len(tiers) :], tiers, strict=True):
            _draw_tier(axes, tier, start, end)
        for axes in rows[:-1]:
            axes.tick_params(bottom=False)
        rows[-1].set(xlim=(start, end), xlabel="seconds")
        return to_svg(figure)


def _draw_mouths(axes: Any, video: np.ndarray, start: float, end: float) -> None:
    """Each is the picture at the middle of the time that it covers."""
    middles = start + (np.arange(MOUTHS) + 0.5) / MOUTHS * (end - start)
    strip = np.hstack(list(video[(middles * VIDEO_RATE).astype(int).clip(max=len(video) - 1)]))
    axes.imshow(strip, cmap="gray", vmin=0, vmax=255, aspect="auto", extent=(start, end, 0, 1))
    _name_row(axes, "lips")


def _draw_tier(axes: Any, tier: Tier, start: float, end: float) -> None:
    spans = [(max(a, start), min(b, end), shortened(text)) for a, b, text in tier.spans if b > start and a < end]
    axes.broken_barh([(a, b - a) for a, b, _ in spans], (0, 1), facecolors=tier.shades)
    for a, b, text in spans:
        letters = (b - a) / (end - start) / LETTER_SHARE
        look = {"fontsize": 8} if letters >= len(text) else {"fontsize": 7 if letters > 1 else 5, "rotation": 90}
        axes.text((a + b) / 2, 0.5, text, ha="center", va="center", clip_on=True, in_layout=False, **look)
    _name_row(axes, tier.name)


def _name_row(axes: Any, name: str) -> None:
    axes.set_yticks([0.5], [shortened(name)])
    axes.set_ylim(0, 1)
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)
