"""Refusing the model's and the data's settings where they could not take effect."""

from collections.abc import Iterable, Mapping
from typing import Any

from hubert_lightning.errors import UserError
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.settings.classes import name_of
from hubert_lightning.tasks.base import Task

Settings = Mapping[str, Any]

TRAINING_MASKS = ("crop_seconds", "mask_probability", "mask_span", "video_mask_probability", "video_mask_span")
FRONTEND_SETTINGS = (
    *("frontend_grad_scale", "conv_norm", "conv_bias", "standardize_audio", "standardize_eps"),
    *("resnet_width", "resnet_blocks", "video_shrink", "subtract_still", "streams"),
)


def idle_settings(command: str, settings: Settings, task: Task, encoder: object) -> dict[str, str]:
    """The dotted names that do nothing, given a command's settings and its real encoder, each with the reason."""
    model, data, trainer, idle = settings["model"], settings["data"], settings["trainer"], {}

    def add(reason: str, section: str, *names: str) -> None:
        idle.update({f"{section}.{name}": reason for name in names})

    if command != "fit":
        names = [name for name in model if name not in task.evaluation_settings]
        for_training = f"it is for training, not for `hubert {command}`"
        add(for_training, "model", *names)
        add(for_training, "data", "sampling", "min_seconds", "seed", "both_probability", "audio_probability")
        own = ", which has data.evaluation" if "evaluation" in data else ""
        add(for_training + own, "data", *TRAINING_MASKS)
    if command == "predict" or (command == "fit" and not data["valid"]):
        add("nothing is scored", "data", "evaluation")
    for name in ("noise", "overlap"):
        if command != "fit" and not data[name]["in_evaluation"]:
            add(f"data.{name}.in_evaluation is false", f"data.{name}", *set(data[name]) - {"in_evaluation"})
        elif not (data[name]["probability"] or data[name]["in_evaluation"]):
            others = set(data[name]) - {"probability", "in_evaluation"}
            add(f"data.{name}.probability is 0", f"data.{name}", *others)
        elif command != "fit":
            add("every utterance gets the noise at snr_db", f"data.{name}", "probability", "snr_spread_db")
        elif not data[name]["probability"]:
            add(f"data.{name}.probability is 0", f"data.{name}", "snr_spread_db")
    if command == "fit" and data.get("masking") != "inputs":
        add("data.masking is not inputs", "data", "video_mask_probability", "video_mask_span")
    if command == "fit" and data.get("mask_probability") == 0:
        add("data.mask_probability is 0", "data", "mask_span")
    for name, reason in task.idle_settings().items():
        add(reason, "model", name)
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

    unread = [name for name in FRONTEND_SETTINGS if name not in encoder.frontend_class.settings]
    add(f"the front end is {name_of(encoder.frontend)}", "model.encoder", *unread)
    if "frontend_grad_scale" in unread:
        add("the front end has no weights", "model", "frontend_grad_scale", "encoder.frontend_grad_scale")
    if "standardize_audio" not in unread and not encoder.standardize_audio:
        add("model.encoder.standardize_audio is false", "model.encoder", "standardize_eps")
    if not encoder.layer_class.has_attention:
        names = ["encoder.heads", "encoder.attention_dropout", "regularisation.attention_dropout"]
        add("the layers have no attention", "model", *names)
    return idle | overruled(task, encoder)


def overruled(task: Task, encoder: object) -> dict[str, str]:
    return {f"model.{name}": reason for name, reason in task.overruled(encoder).items()}


def refuse_idle(given: Iterable[str], idle: Mapping[str, str]) -> None:
    for name in given:
        for each, reason in idle.items():
            if name == each or name.startswith(f"{each}."):
                raise UserError(f"{name} would do nothing, since {reason}. Leave it out.")
