"""Planning a training stage: its call of `hubert fit`, and the settings that decide its result."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hubert_lightning.checkpoint.format import MODEL_FILE
from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.storage import is_url
from hubert_lightning.data.noise import Noise
from hubert_lightning.data.packed import packs_per_update
from hubert_lightning.errors import UserError, require_seed
from hubert_lightning.fit.parsing import parse_fit_settings, task_of
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.pipeline.idle_training import Training
from hubert_lightning.pipeline.inputs import Input
from hubert_lightning.pipeline.recipe import FIT_SECTIONS
from hubert_lightning.runs.stages import AUTOENCODER, Stage
from hubert_lightning.settings.deciding import deciding
from hubert_lightning.settings.reading import merged

if TYPE_CHECKING:
    from hubert_lightning.pipeline.plan import Plan

MANAGED = {"data": ("train", "valid", "train_labels", "valid_labels", "sampling"), "trainer": ("default_root_dir",)}


def plan_training(
    plan: "Plan",
    folder: str,
    name: str,
    fit: dict[str, Any],
    train: list[Input],
    valid: Input,
    data: dict[str, Any],
    place: str | None = None,
) -> Stage:
    """`place` is that of its settings in the recipe, if it is not the folder's name."""
    for section, keys in MANAGED.items():
        if given := set(keys) & set(fit.get(section, {})):
            raise UserError(f"A run sets {section}.{given.pop()} itself. See `hubert run --help` for its options.")
    namespace = parse_fit_settings(fit, name)
    parsed = namespace.as_dict()
    packs_per_update(parsed["data"]["batch_seconds"], parsed["data"]["pack_seconds"])
    require_seed(parsed["data"]["seed"])
    settings: dict[str, Any] = {section: deciding(section, parsed[section]) for section in FIT_SECTIONS}
    settings["data"] = {key: value for key, value in settings["data"].items() if key not in MANAGED["data"]}
    settings["train"] = [each.fingerprint for each in train]
    if folder == AUTOENCODER:  # its validation audio steers it
        settings |= {"valid": valid.fingerprint, "sampling": data["sampling"]}
    task, start = task_of(namespace), None
    if named := parsed["model"].get("init_from"):
        location, start, settings["model"]["init_from"] = plan.models.find_encoder(named)
        fit = merged(fit, {"model": {"init_from": location}})
    encoder = task.encoder_shape(start)
    plan.models.planned[name], plan.models.planned_codebooks[name] = encoder, task.codebook_layers(encoder)
    is_round, has_begun = folder in plan.recipe.rounds, any(stage.name == name for stage in plan.begun)
    if not has_begun:
        try:
            task.check(encoder, parsed["data"], len(data.get("valid_labels", ())), parsed["trainer"]["max_steps"])
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
    # A size serves many rounds, and this one's shape may differ from it.
    if is_round and "encoder" in parsed["model"] and (start or task.overruled(encoder)):
        fit["model"] = fit["model"] | {"encoder": asdict(encoder)}
    plan.trainings[name] = Training(place or folder, parsed, task, encoder, has_begun)
    for key in ("noise", "overlap"):
        if sounds := Noise(**parsed["data"][key]).corpus:
            data[key] = {"corpus": sounds if is_url(sounds) else str(Path(sounds).resolve())}
            settings["data"][key]["corpus"] = Corpus(sounds).fingerprint
    data |= {"train": [each.location for each in train], "valid": valid.location}
    fit = merged(fit, {"data": data, "trainer": {"default_root_dir": folder}})
    facts: dict[str, Any] = {
        "held_out": [sum(each.held_out[0] for each in train), sum(each.held_out[1] for each in train)],
        "leaks": sum(each.leaks for each in train),
    }
    if isinstance(encoder, EncoderConfig):
        facts["frame_rate"] = encoder.input_spec.frame_rate
    plan.training[name] = train, valid
    outputs, traces = [f"{folder}/{MODEL_FILE}"], [f"{folder}/checkpoints/*.ckpt"]
    plan.stages.append(Stage(name, "train", [fit], outputs, settings, traces, facts))
    return plan.stages[-1]
