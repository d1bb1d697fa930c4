"""Reading what training has logged in its folder. This needs no torch."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hubert_lightning.data.evaluation import DATA_FILE
from hubert_lightning.settings.reading import read_settings
from hubert_lightning.system.files import read_json
from hubert_lightning.training.wandb_run import STEP_KEY

METRICS_FILE, PROBES_FILE, CONFIG_FILE = "metrics.jsonl", "probes.json", "config.yaml"

Curves = dict[str, dict[int, float]]


def name_at(metric: str, rate: float) -> str:
    """Under which a probe logs one rate's metric."""
    return f"{metric}_at_{rate:g}"


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The folder's logged rows. A line cut short by a crash is passed over."""
    path, rows = folder / METRICS_FILE, []
    for line in path.read_text().splitlines() if path.exists() else ():
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows


def read_config(folder: Path) -> dict[str, Any]:
    """The settings that really ran. Training that was started from Python has none."""
    return read_settings(folder / CONFIG_FILE) if (folder / CONFIG_FILE).exists() else {}


def read_record(folder: Path) -> dict[str, Any]:
    """The DataModule's `record`. Release 0.3.0 kept none."""
    return read_json(folder / DATA_FILE) if (folder / DATA_FILE).exists() else {}


def curves_of(rows: Iterable[dict[str, Any]]) -> Curves:
    """Each metric's finite values by step. A step replayed after a crash keeps its last value."""
    curves: Curves = defaultdict(dict)
    for row in rows:
        for name, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value):
                curves[name][row[STEP_KEY]] = value
    return curves
