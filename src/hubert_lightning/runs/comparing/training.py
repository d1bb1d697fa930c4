"""The arm of a training folder, be it a run's stage or the work of `hubert fit`."""

import math
from dataclasses import fields
from pathlib import Path
from typing import Any

from hubert_lightning.data.evaluation import DATA_FILE, Evaluation
from hubert_lightning.runs.artifacts import fingerprint_of
from hubert_lightning.runs.comparing.arm import UNKNOWN, Arm, Data, code_of, dotted, known
from hubert_lightning.runs.costs import SPEED_KEY, Cost, cost_of, training_seconds
from hubert_lightning.runs.scores import best_probe
from hubert_lightning.settings.deciding import deciding
from hubert_lightning.system.files import has_writer
from hubert_lightning.training.attempts import read_attempts
from hubert_lightning.training.logged import (
    CONFIG_FILE,
    METRICS_FILE,
    curves_of,
    read_config,
    read_metrics,
    read_record,
)
from hubert_lightning.training.wandb_run import STEP_KEY

PLACES = {"train": "corpus", "valid": "corpus", "train_labels": "labels", "valid_labels": "labels"}
NOISES = ("noise", "overlap")
SCORES = ("loss", "masked_accuracy", "wer", "cer", "per", "accuracy", "effective_rank")
PLOTTED = (*(f"valid/{name}" for name in SCORES), "train/loss", "train/gradient_norm", "train/learning_rate", SPEED_KEY)
AS_IN_TRAINING = "as in training"
OF_EVALUATION = [field.name for field in fields(Evaluation)]
OF_TRAINING_MASKS = ("mask_probability", "mask_span", "masking", "video_mask_probability", "video_mask_span")


def is_training_folder(folder: Path) -> bool:
    return (folder / METRICS_FILE).exists() or ((folder / CONFIG_FILE).exists() and (folder / DATA_FILE).exists())


def listed(places: Any) -> list[str]:
    return [places] if isinstance(places, str) else places or []


def fit_arm(name: str, folder: Path) -> Arm:
    config, metrics = read_config(folder), read_metrics(folder)
    sections = {section: deciding(section, config.get(section, {})) for section in ("model", "data", "trainer")}
    settings = sections | {"task": config.get("task", "pretrain") if config else UNKNOWN}
    record, data = read_record(folder), sections["data"]
    for key, kind in PLACES.items():
        places = listed(data.get(key))
        # An earlier release noted no fingerprints, and its paths start from wherever it was run.
        found = record.get(key) or [_local_fingerprint(f"{each}/{kind}.json") or each for each in places]
        data[key] = known([Data(each, place) for each, place in zip(found, places or [""] * len(found), strict=False)])
    cost = cost_of(read_attempts(folder), training_seconds(metrics, data.get("batch_seconds", 0)))
    state = "done" if (folder / "model.ckpt").exists() else "running" if has_writer(folder) else "stopped"
    return training_arm(name, "", folder, settings, metrics, state, cost)


def training_arm(
    run: str, part: str, folder: Path, nested: dict[str, Any], metrics: list[dict[str, Any]], state: str, cost: Cost
) -> Arm:
    """`nested` has the task and the three sections, with the corpora and labels as `Data`."""
    settings, record = dotted(nested), read_record(folder)
    validations = [row for row in metrics if any(name.startswith("valid/") for name in row)]
    latest, kind = validations[-1] if validations else {}, _kind(settings, metrics)
    settings["trainer.precision"] = read_config(folder).get("trainer", {}).get("precision", UNKNOWN)
    settings["code"] = code_of(cost)
    for noise in NOISES:
        if noise in record:
            settings[f"data.{noise}.corpus"] = Data(record[noise])
    is_fixed = record.get("has_fixed_evaluation", not metrics)
    settings |= dotted({"data.evaluation": record.get("evaluation", {})})
    if "data.masking" in settings:
        settings["data.evaluation"] = AS_IN_TRAINING if not is_fixed else "its own" if record else UNKNOWN
        for name in (f"data.evaluation.{name}" for name in OF_EVALUATION):
            settings[name] = settings.get(name, UNKNOWN) if is_fixed else UNKNOWN

    curves = curves_of(metrics)
    if (head := _deepest_head(settings)) > 1:
        latest = latest | {"valid/masked_accuracy": latest.get(f"valid/masked_accuracy_{head}")}
        curves["valid/masked_accuracy"] = curves[f"valid/masked_accuracy_{head}"]
    scores = {"step": latest.get(STEP_KEY)} | {name: latest.get(f"valid/{name}") for name in SCORES}
    if kind == "probe":
        scores = {name: value for name, value in best_probe(folder).items() if name in (*scores, "learning_rate")}
    scores = {name: value for name, value in scores.items() if value is not None and math.isfinite(value)}
    scores["steps_made"] = next((row[STEP_KEY] for row in reversed(metrics) if SPEED_KEY in row), 0)
    if speeds := sorted(curves[SPEED_KEY].values()):
        scores["speed"] = speeds[len(speeds) // 2]  # the median, since the first updates compile
    basis = _basis(settings, kind, is_fixed, record) | {"number of utterances": latest.get("valid/utterances", UNKNOWN)}
    plotted = {name: curves[name] for name in PLOTTED if curves[name]}
    if kind == "pre-training":  # with no labels, a model makes its own
        basis["targets"] = settings.get("data.valid_labels") or str(folder)
    return Arm(run, part, kind, state, settings, cost, scores, basis, settings.get("data.valid_labels"), plotted)


def spelling(settings: dict[str, Any]) -> list[Any]:
    """What error rates count. A decoder writes characters, and release 0.3.0 changed no transcript."""
    changes = [bool(settings.get(f"data.{name}")) for name in ("fold_case", "drop_punctuation")]
    return [settings.get("data.symbols", "characters"), *changes]


def _kind(settings: dict[str, Any], metrics: list[dict[str, Any]]) -> str:
    if "model.learning_rates" in settings:
        return "probe"
    if settings.keys() & {"data.symbols", "data.pieces"} or any("valid/wer" in row for row in metrics):
        return "fine-tuning"
    return "autoencoder" if "data.pool_seconds" in settings else "pre-training"


def _basis(settings: dict[str, Any], kind: str, is_fixed: bool, record: dict[str, Any]) -> dict[str, Any]:
    def values(section: str, *names: str) -> list[Any]:
        return [settings.get(f"{section}.{name}") for name in names]

    noises = [
        values(f"data.{noise}", "corpus", "sounds", "snr_db", "partial")
        for noise in NOISES
        if settings.get(f"data.{noise}.in_evaluation")
    ]
    draws = [] if is_fixed else values("data", "seed", "pack_seconds")
    basis = {"validation audio": settings["data.valid"], "validation noise": noises and noises + draws}
    if kind == "autoencoder":
        return basis | {"input frames": settings.get("model.encoder.input_context")}
    if kind != "pre-training":
        lexicon = {"probe's task": [settings["task"], settings.get("data.lexicon")]} if kind == "probe" else {}
        return basis | {"spelling of the transcripts": spelling(settings)} | lexicon
    masks = values("data.evaluation", *OF_EVALUATION)
    weights = []
    if not is_fixed:
        masks = values("data", "crop_seconds", *OF_TRAINING_MASKS) + draws
        weights = values("model.objective", "masked_weight", "unmasked_weight", "penalty_weight", "layers")
    return basis | {
        "task": settings["task"],
        "validation masks": masks,
        "weights of the loss": weights,
        "frame rate": record.get("frame_rate", UNKNOWN),
    }


def _deepest_head(settings: dict[str, Any]) -> int:
    """Of those that predict one label set, counted from 1."""
    layers = settings.get("model.objective.layers")
    return layers.index(max(layers)) + 1 if layers and not isinstance(settings["data.valid_labels"], list) else 1


def _local_fingerprint(header: str) -> str | None:
    return fingerprint_of(Path(), header) if Path(header).exists() else None
