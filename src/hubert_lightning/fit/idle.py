"""Refusing the model's and the data's settings where they could not take effect."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from hubert_lightning.errors import UserError
from hubert_lightning.models.config import TRAINING_SETTINGS, EncoderConfig
from hubert_lightning.settings.reading import leaves

Settings = Mapping[str, Any]

# A checkpoint's network and optimiser are restored as they were saved.
STORED = {"encoder", "regularisation", "init_from", "frontend_grad_scale", "optimizer", "weight_decay", "momentum"}
STORED |= {"head_rate_scale", "objective.head", "objective.embedding_width", "objective.layers"}
USED_IN_EVALUATION = ("model.streams", "model.objective")


def idle_settings(command: str, settings: Settings, encoder: object) -> dict[str, str]:
    """The dotted names that do nothing, given a command's settings and its real encoder, each with the reason."""
    model, data, trainer, idle = settings["model"], settings["data"], settings["trainer"], {}

    def add(reason: str, section: str, *names: str) -> None:
        idle.update({f"{section}.{name}": reason for name in names})

    if command != "fit":
        names = [name for name in model if f"model.{name}" not in USED_IN_EVALUATION]
        add(f"it is for training, not for `hubert {command}`", "model", *names)
        add(f"it is for training, not for `hubert {command}`", "data", "sampling", "min_seconds")
    for name in ("noise", "overlap"):
        if command != "fit" and not data[name]["in_evaluation"]:
            add(f"data.{name}.in_evaluation is false", f"data.{name}", *set(data[name]) - {"in_evaluation"})
        elif not (data[name]["probability"] or data[name]["in_evaluation"]):
            others = set(data[name]) - {"probability", "in_evaluation"}
            add(f"data.{name}.probability is 0", f"data.{name}", *others)
    if data.get("masking") != "inputs":
        add("data.masking is not inputs", "data", "video_mask_probability", "video_mask_span")
    if data.get("mask_probability") == 0:
        add("data.mask_probability is 0", "data", "mask_span")
    if model.get("objective", {}).get("head") == "linear":
        add("the head is linear", "model.objective", "embedding_width", "temperature")
    if model.get("channel_mask_probability") == 0:
        add("model.channel_mask_probability is 0", "model", "channel_mask_span")
    if model.get("freeze_steps") is not None:
        add("model.freeze_steps takes its place", "model", "freeze_share")
    if model.get("pretraining", {}).get("epochs") == 0:
        add("model.pretraining.epochs is 0", "model.pretraining", "gaussian_rate", "bernoulli_rate", "weight_decay")
    if data["sampling"]["by"] == "source" and isinstance(data["train"], str):
        add("there is one corpus", "data.sampling", "temperature", "weights")
    if trainer["gradient_clip_val"] is not None:
        add("trainer.gradient_clip_val takes its place", "model", "clip_norm")
    if not trainer["enable_checkpointing"]:
        add("trainer.enable_checkpointing is false", "trainer", "checkpoints")
    if trainer["logger"] is False:
        add("nothing is logged", "trainer", "wandb")

    input_spec = encoder.input_spec  # type: ignore[attr-defined]
    if not (input_spec.hears and input_spec.sees):
        add("the model does not take both audio and lips", "data", "both_probability", "audio_probability")
    if not input_spec.hears and command == "fit":  # in a test, the lips are the control for the audio
        add("the model does not hear", "data", "noise", "overlap")
    if not isinstance(encoder, EncoderConfig):
        add("the autoencoder is validated after each data.epoch_steps", "trainer", "val_check_interval")
        return idle

    front_end = f"the front end is {encoder.frontend}"
    if not encoder.has_resnet:
        add(front_end, "model.encoder", "resnet_width", "resnet_blocks", "video_shrink", "subtract_still")
    if encoder.frontend != "audio-visual":
        add(front_end, "model.encoder", "streams")
    if encoder.frontend != "waveform":
        add(front_end, "model.encoder", "conv_norm", "conv_bias", "standardize_audio", "standardize_eps")
    elif not encoder.standardize_audio:
        add("model.encoder.standardize_audio is false", "model.encoder", "standardize_eps")
    if encoder.frontend == "filterbank":
        add("a filterbank has no weights", "model", "frontend_grad_scale", "encoder.frontend_grad_scale")
    if encoder.mixing != "attention":
        names = ["encoder.heads", "encoder.attention_dropout", "regularisation.attention_dropout"]
        add("the layers have no attention", "model", *names)
    return idle | overruled(model, encoder)


def refuse_idle(given: Iterable[str], idle: Mapping[str, str]) -> None:
    for name in given:
        for each, reason in idle.items():
            if name == each or name.startswith(f"{each}."):
                raise UserError(f"{name} would do nothing, since {reason}. Leave it out.")


def require_built_as_asked(model: Settings, encoder: object) -> None:
    """Whatever is not at its default was asked for, be it in a file."""
    if isinstance(encoder, EncoderConfig):
        defaults = asdict(EncoderConfig())
        asked = [f"model.encoder.{name}" for name, value in model["encoder"].items() if value != defaults[name]]
        refuse_idle(asked, overruled(model, encoder))


def require_as_stored(model: Settings, defaults: Settings, checkpoint: Settings) -> None:
    """`model` may repeat what a checkpoint's section holds, or leave it at the default."""
    stored, real = leaves(checkpoint["settings"]["model"]), leaves(checkpoint["encoder"], "encoder.")
    usual = leaves(defaults)
    for name, value in leaves(model).items():
        fixed = name in STORED or name.partition(".")[0] in STORED
        if fixed and value not in (usual.get(name), stored.get(name), real.get(name)):
            raise UserError(
                f"model.{name} would do nothing, since the checkpoint has its own. Leave it out, "
                "or to train with it, give the checkpoint as model.init_from."
            )


def overruled(model: Settings, encoder: object) -> dict[str, str]:
    """The settings under `encoder` that the real one does not have, each with the reason."""
    reasons = {}
    for name, value in model["encoder"].items():
        if value == (real := getattr(encoder, name)):
            continue
        if "regularisation" in model and name in (*TRAINING_SETTINGS, "streams"):
            own = f"regularisation.{name}" if name in model["regularisation"] else name
            reasons[f"model.encoder.{name}"] = f"fine-tuning uses model.{own}"
        else:
            reasons[f"model.encoder.{name}"] = f"the model that training starts from has {name}={real}"
    return reasons
