"""A run's table of results."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hubert_lightning.runs.stages import FINETUNE, Run, Stage
from hubert_lightning.system.files import read_json
from hubert_lightning.training.logged import PROBES_FILE, read_metrics

PROBE_FIGURES = ("per", "wer", "cer", "accuracy", "learning_rate")


def results(run: Run) -> list[dict[str, Any]]:
    """A row for each set of units scored so far, the recogniser, each measurement and each probe's best rate.

    Outdated stages have none.
    """
    outdated = run.outdated()
    current = [stage for stage in run.stages if stage.name not in outdated]
    paths = [run.folder / output for stage in current if stage.kind == "evaluate" for output in stage.outputs]
    rows = [read_json(path) for path in paths if path.exists()]
    later = [stored["row"] for _, stored in measured(run)]
    for stage in (stage for stage in current if stage.is_probe):
        if best := best_probe(run.folder / stage.part):
            figures = {name: best[name] for name in PROBE_FIGURES if name in best}
            later.append({"units": stage.part, "features": stage.facts["probed"], **figures})
    scored = [row for row in read_metrics(run.folder / FINETUNE) if "valid/wer" in row]
    if scored and any(stage.name == FINETUNE for stage in current):
        name = FINETUNE if rows or later else None
        rows.append({"units": name, "wer": scored[-1]["valid/wer"], "cer": scored[-1]["valid/cer"]})
    return rows + later


def measured(run: Run) -> Iterator[tuple[Stage, dict[str, Any]]]:
    """The finished stages of `score`, `align`, `sweep` and `abx`, each with its `row` and its whole `result`."""
    for stage in run.stages:
        if stage.kind == "measure" and run.is_done(stage):
            yield stage, read_json(run.folder / stage.outputs[0])


def probe_rows(run: Run, stage: Stage) -> list[dict[str, Any]]:
    """A row for each learning rate, from its best validation so far."""
    return _probe_rows(run.folder / stage.part)


def best_probe(folder: Path) -> dict[str, Any]:
    """The row of the best learning rate. It is empty before the first validation."""
    return next((row for row in _probe_rows(folder) if row["best"]), {})


def _probe_rows(folder: Path) -> list[dict[str, Any]]:
    return read_json(folder / PROBES_FILE) if (folder / PROBES_FILE).exists() else []
