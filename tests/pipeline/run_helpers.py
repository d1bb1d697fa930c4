"""Sparing tests that plan and run many times the parsing and drawing that take most of a tiny run's time."""

import json
from contextlib import contextmanager
from functools import cache
from unittest import mock

from hubert_lightning.fit.parsing import parse_fit_settings
from hubert_lightning.pipeline import training_plan, video_use
from hubert_lightning.report import report

SVG = "<svg></svg>"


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
