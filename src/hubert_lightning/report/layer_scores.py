"""The quality of each layer of a run's models: from the run's own sweeps, or else swept once and kept."""

import logging
from pathlib import Path
from typing import Any

from hubert_lightning.evaluation import layers
from hubert_lightning.report.validation import Validation
from hubert_lightning.runs.artifacts import fingerprint_of
from hubert_lightning.runs.stages import LAYERS_FILE, Run, Stage
from hubert_lightning.system.files import read_json, write_json

log = logging.getLogger(__name__)

SWEEP_FILE = "layer-sweep.json"
SWEEP_MINUTES = 10.0

Rows = list[dict[str, Any]]


def layer_scores(run: Run, validation: Validation) -> dict[str, Rows]:
    """By the model's name, a row for each layer."""
    chosen = _sweeps_that_chose_a_layer(run, validation.phones_fingerprint)
    scores = {}
    for stage in run.stages:
        if stage.task == "pretrain" and run.is_done(stage):
            name = Path(stage.outputs[0]).parent.name
            with validation.optional(f"The layers of {name} are not scored."):
                scores[name] = chosen.pop(name, []) or _sweep(run, stage, validation)
    return {name: rows for name, rows in (chosen | scores).items() if rows}


def _sweeps_that_chose_a_layer(run: Run, phones: str | None) -> dict[str, Rows]:
    targets = [target for stage in run.stages if stage.kind == "cluster" for target in stage.settings["targets"]]
    outdated = run.outdated()
    current = {output for stage in run.stages if stage.name not in outdated for output in stage.outputs}
    return {
        call["features"]: read_json(path)
        for call, target in zip(run.calls("evaluate"), targets, strict=True)
        if (path := run.folder / call["folder"] / LAYERS_FILE).exists() and target.get("phones") == phones
        if f"{call['folder']}/codebook.safetensors" in current
    }


def _sweep(run: Run, stage: Stage, validation: Validation) -> Rows:
    model = run.folder / stage.outputs[0]
    of_layers = [call for call in run.calls("cluster") if call["layer"] is not None]
    like = [call for call in of_layers if call["features"] == stage.outputs[0]] or of_layers
    options = {"minutes": SWEEP_MINUTES, "standardize": bool(like and like[-1]["standardize"])}
    settings = options | {
        "phones": validation.phones_fingerprint,
        "model": fingerprint_of(run.folder, stage.outputs[0]),
    }
    kept = model.with_name(SWEEP_FILE)
    if kept.exists() and (stored := read_json(kept))["settings"] == settings:
        return stored["layers"]
    if not (validation.phones and validation.corpus):
        return []
    log.info("Scoring each layer of %s", model.parent.name)
    corpus, tier = validation.corpus.location, run.phone_tier
    rows = layers.sweep(str(model), corpus, validation.phones, phone_tier=tier, **options)  # type: ignore[arg-type]
    write_json(kept, {"settings": settings, "layers": rows})
    return rows
