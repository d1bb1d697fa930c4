"""What a run adds around clustering and scoring: choosing the best layer, and a row for the table of results."""

import logging
from pathlib import Path
from typing import Any

from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.corpus.mixture import Sampling
from hubert_lightning.errors import UserError
from hubert_lightning.evaluation import layers
from hubert_lightning.evaluation.quality import evaluate
from hubert_lightning.runs.stages import LAYERS_FILE
from hubert_lightning.system.files import read_json, remove_partials, write_json
from hubert_lightning.units.cluster import cluster
from hubert_lightning.units.codebook import Codebook, read_header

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
            rows = layers.sweep(settings["features"], **sweep, **shared)
            if "best" not in rows[0]:
                raise UserError(
                    f"`layer: best` finds no transcripts in {sweep['corpus']}, as long recordings lose theirs when "
                    "they are cut. Give --phones or the layer's number, or list shorter segments in a manifest."
                )
            write_json(folder / LAYERS_FILE, rows)
        settings["layer"] = layers.best_layer(read_json(folder / LAYERS_FILE))
        log.info("Layer %d is best by the %s", settings["layer"], "phone times" if "phones" in sweep else "transcripts")
    fit = cluster(codebook=Path(codebook), sampling=Sampling(**sampling), **settings)
    log.info("Fitted %d clusters to %d frames on the %s", fit["clusters"], fit["frames"], fit["device"])
    return fit


def copy_stage(copy_of: str, fingerprint: str, codebook: str) -> dict[str, Any]:
    """In place of clustering, for a codebook that is given."""
    remove_partials(Path(codebook).parent)
    if not Path(codebook).exists():
        given = Codebook.load(Path(copy_of))
        if given.header["fingerprint"] != fingerprint:
            raise UserError(
                f"{copy_of} has changed since this run was planned. To take it as it is, repeat `hubert run`."
            )
        given.save(Path(codebook))
    return read_header(Path(codebook)).get("fit", {})


def evaluate_stage(
    folder: str, features: str, phones: str | None, phone_tier: str | None = None, labels: str | None = None
) -> dict[str, Any]:
    """`labels` are the validation audio's, if they are another run's."""
    remove_partials(Path(folder))
    settings = read_header(Path(folder, "codebook.safetensors"))["settings"]
    scored = LabelSet(labels or f"{folder}/labels/valid")
    if settings.get("quantizer") == "learned":
        features += ", own codebook"
    elif settings["features"]["standardize"]:
        features += ", standardised"
    row = {
        "units": folder.removesuffix("/units"),
        "features": features,
        "layer": settings["features"].get("layer"),
        "context": settings.get("context") or None,
        "lattice": settings.get("lattice"),
        "clusters": len(scored.counts),
        **{name: scored.header[name] for name in ("used_units", "entropy_bits")},
    }
    if phones:
        scores = evaluate(scored.location, Path(phones), phone_tier=phone_tier)
        row |= {name: scores[name] for name in SCORES}
    write_json(Path(folder, "quality.json"), row)
    return row
