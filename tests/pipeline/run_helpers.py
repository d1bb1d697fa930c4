"""For tests that plan and run many times: the least audio and recipe, and none of the slow parsing and drawing."""

import json
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile
from support import TINY, files_under, tone_audio

from hubert_lightning.fit.parsing import parse_fit_settings
from hubert_lightning.pipeline import training_plan, video_use
from hubert_lightning.report import report

SVG = "<svg></svg>"
ONE_ROUND = {
    "model": {"encoder": TINY},
    "data": {"batch_seconds": 2, "pack_seconds": 2, "min_seconds": 0, "mask_span": 3},
    "trainer": {"max_steps": 2, "precision": "32-true"},
    "prepare": {"workers": 1},
    "rounds": {"round1": {"targets": {"features": "mfcc", "clusters": 3}}},
}


def write_tones(home, *folders):
    """The folders' files have the same names and sizes."""
    rng = np.random.default_rng(0)
    for name in folders:
        (home / name).mkdir()
        for number in range(4):
            soundfile.write(home / name / f"{number}.wav", tone_audio(np.repeat(rng.permutation(4), 10), rng), 16000)


def ran(result):
    """The stages that a command has run, apart from the report."""
    return [line.split()[1] for line in result.err.splitlines() if line.startswith("[") and "report" not in line]


def snapshot(folder, times=True):
    paths = {name: Path(folder, name) for name in files_under(folder)}
    return {name: (path.read_bytes(), times and path.stat().st_mtime_ns) for name, path in paths.items()}


@cache
def _parsed(settings, place):
    return parse_fit_settings(json.loads(settings), place)


@contextmanager
def quick_runs():
    with (
        mock.patch.object(training_plan, "parse_fit_settings", _parse_once),
        mock.patch.object(video_use, "parse_fit_settings", _parse_once),
        mock.patch.object(report.plots, "usage_plot", return_value=SVG),
        mock.patch.object(report, "training_plots", return_value={"Loss": SVG}),
        mock.patch.object(report, "spectrogram", return_value=SVG),
    ):
        yield


def _parse_once(fit, place):
    return _parsed(json.dumps(fit), place).clone()
