"""A run's table of results."""

from typing import Any

from hubert_lightning.runs.stages import Run
from hubert_lightning.system.files import read_json
from hubert_lightning.training.tracking import read_metrics


def results(run: Run) -> list[dict[str, Any]]:
    """A row for each set of units scored so far, and one for the recogniser. Outdated stages have none."""
    outdated = run.outdated()
    current = [stage for stage in run.stages if stage.name not in outdated]
    paths = [run.folder / output for stage in current if stage.kind == "evaluate" for output in stage.outputs]
    rows = [read_json(path) for path in paths if path.exists()]
    scored = [row for row in read_metrics(run.folder / "finetune") if "valid/wer" in row]
    if scored and any(stage.name == "finetune" for stage in current):
        rows.append(
            {"units": "finetune" if rows else None, "wer": scored[-1]["valid/wer"], "cer": scored[-1]["valid/cer"]}
        )
    return rows
