"""What a run adds around clustering and scoring: choosing the best layer, and a row for the table of results."""

import logging
from pathlib import Path
from typing import Any

from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.corpus.mixture import Sampling
from hubert_lightning.evaluation import layers
from hubert_lightning.evaluation.quality import evaluate
from hubert_lightning.runs.stages import LAYERS_FILE
from hubert_lightning.system.files import read_json, remove_partials, write_json
from hubert_lightning.units.cluster import cluster
from hubert_lightning.units.codebook import read_header

log = logging.getLogger(__name__)

SCORES = ("pnmi", "frame_accuracy", "commonest_phone_accuracy", "phone_purity", "cluster_purity", "scored_share")


def cluster_stage(
    codebook: str, sampling: dict[str, Any], sweep: dict[str, Any] | None = None, **settings: Any
) -> dict[str, Any]:
    folder = Path(codebook).parent
    remove_partials(folder)
    if sweep:
        if not (folder / LAYERS_FILE).exists() or not Path(codebook).exists():
            shared = {name: settings[name] for name in ("standardize", "seed", "precision")}
            write_json(folder / LAYERS_FILE, layers.sweep(settings["features"], **sweep, **shared))
        settings["layer"] = max(read_json(folder / LAYERS_FILE), key=lambda row: row["pnmi"])["layer"]
        log.info("Layer %d has the highest PNMI", settings["layer"])
    fit = cluster(codebook=Path(codebook), sampling=Sampling(**sampling), **settings)
    log.info("Fitted %d clusters to %d frames on the %s", fit["clusters"], fit["frames"], fit["device"])
    return fit


def evaluate_stage(folder: str, features: str, phones: str | None, phone_tier: str | None = None) -> dict[str, Any]:
    remove_partials(Path(folder))
    settings, labels = read_header(Path(folder, "codebook.safetensors"))["settings"], LabelSet(f"{folder}/labels/valid")
    row = {
        "units": folder.removesuffix("/units"),
        "features": features + ", standardised" * settings["features"]["standardize"],
        "layer": settings["features"].get("layer"),
        "context": settings.get("context") or None,
        "lattice": settings.get("lattice"),
        "clusters": settings["clusters"],
        **{name: labels.header[name] for name in ("used_units", "entropy_bits")},
    }
    if phones:
        scores = evaluate(labels.location, Path(phones), phone_tier=phone_tier)
        row |= {name: scores[name] for name in SCORES}
    write_json(Path(folder, "quality.json"), row)
    return row
