"""The quality of each layer of a run's models: from the run's own sweeps, or else swept once and kept."""

import logging
from pathlib import Path
from typing import Any

from hubert_lightning.evaluation import layers
from hubert_lightning.evaluation.layers import Rows
from hubert_lightning.report.validation import Validation
from hubert_lightning.runs.artifacts import fingerprint_of
from hubert_lightning.runs.stages import LAYERS_FILE, Run, Stage
from hubert_lightning.system.files import read_json, write_json

log = logging.getLogger(__name__)

SWEEP_FILE = "layer-sweep.json"
SWEEP_MINUTES = 10.0


def layer_scores(run: Run, validation: Validation) -> dict[str, Rows]:
    """By the model's name, a row for each layer."""
    chosen = _sweeps_that_chose_a_layer(run, validation.phones_fingerprint)
    scores = {}
    for stage in run.stages:
        if stage.trains_a_round and run.is_done(stage):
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
    options: dict[str, Any] = {"minutes": SWEEP_MINUTES, "standardize": bool(like and like[-1]["standardize"])}
    if validation.phones_fingerprint is None and validation.corpus and validation.corpus.header["transcribed"]:
        options["symbols"] = _symbols(run)
    settings = options | {
        "phones": validation.phones_fingerprint,
        "model": fingerprint_of(run.folder, stage.outputs[0]),
    }
    kept = model.with_name(SWEEP_FILE)
    if kept.exists() and (stored := read_json(kept))["settings"] == settings:
        return stored["layers"]
    phones_have_gone = validation.phones_fingerprint is not None and validation.phones is None
    if phones_have_gone or not validation.corpus:
        return []
    log.info("Scoring each layer of %s", model.parent.name)
    tier = run.phone_tier if validation.phones else None
    rows = layers.sweep(str(model), validation.corpus.location, validation.phones, phone_tier=tier, **options)
    write_json(kept, {"settings": settings, "layers": rows})
    return rows


def _symbols(run: Run) -> str | None:
    """What fine-tuning reads the validation transcripts as, if it reads them."""
    for stage in run.stages:
        if stage.kind == "train" and not stage.is_probe and stage.calls[0]["data"]["valid"] == run.corpora["valid"][0]:
            if "pieces" in stage.settings["data"]:  # a decoder's are made of characters
                return "characters"
            if "symbols" in stage.settings["data"]:
                return stage.settings["data"]["symbols"]
    return None
