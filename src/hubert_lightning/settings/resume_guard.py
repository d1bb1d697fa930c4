"""Refusing to continue work under other settings than it began with."""

from collections.abc import Iterator, Mapping
from typing import Any

from hubert_lightning.errors import UserError

_NO_NOISE = {
    "probability": 0,
    "corpus": None,
    "sounds": 1,
    "snr_db": 0,
    "snr_spread_db": 0,
    "partial": False,
    "in_evaluation": False,
}
# Work that was stored before one of these settings existed was done with this value. A setting that is in neither
# the stored work nor this table counts as changed.
LATER_SETTINGS = {
    # Corpora and codebooks
    "video": False,
    "speech_only": False,
    "lattice": None,
    "radius": None,
    "context": 0,
    "quantizer": None,
    # The encoder and the objective
    "joined_frames": 2,
    "mixing": "attention",
    "frequency_warp": 0,
    "resnet_width": 64,
    "resnet_blocks": 2,
    "video_shrink": 1,
    "subtract_still": False,
    "position_layers": 1,
    "layers": None,
    # Tasks
    "optimizer": "adam",
    "scheduler": None,
    "weight_decay": 0,
    "frontend_grad_scale": None,
    "streams": None,
    "encoder.streams": "both",
    # Data
    "noise": _NO_NOISE,
    "overlap": _NO_NOISE,
    "both_probability": 0.5,
    "audio_probability": 0.5,
    "masking": "features",
    "video_mask_probability": 0.3,
    "video_mask_span": 5,
    "fold_case": False,
    "drop_punctuation": False,
}
_UNRECORDED = "unrecorded"


def require_same_settings(place: object, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse to continue work that was begun with other settings, and name them."""
    if changes := list(_changes(stored, wanted, "")):
        raise UserError(f"{place} was made with {', '.join(changes[:4])}. Restore that, or choose another output path.")


def _changes(old: Any, new: Any, name: str) -> Iterator[str]:
    if _has_options(old) or _has_options(new):  # a class with none is given by its bare name
        old, new = ({"init_args": {}} | (each if _has_options(each) else {"class_path": each}) for each in (old, new))
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        old = _upgraded(old, new, section=name.rpartition(".")[2])
        for key in old:
            yield from _changes(old[key], new.get(key), f"{name}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for old_item, new_item in zip(old, new, strict=True):
            yield from _changes(old_item, new_item, name)
    elif old != new:
        yield f"{name[1:]}={str(old)[:60]} (now {str(new)[:60]})"


def _has_options(value: Any) -> bool:
    return isinstance(value, dict) and "class_path" in value


def _upgraded(old: Mapping[str, Any], new: Mapping[str, Any], section: str) -> dict[str, Any]:
    """Stored settings with an entry for each of today's."""
    if "freeze_share" in new and "freeze_share" not in old:  # presets gave a count then, and give a share now
        steps = old.get("freeze_steps") if new["freeze_steps"] is not None else None
        old = {**old, "freeze_steps": steps, "freeze_share": new["freeze_share"]}
    if section == "data" and "evaluation" in new:  # work that is older than this setting goes on without it
        old = {"evaluation": new["evaluation"], **old}
    if section == "init_args":  # options are a user's own, whatever their names
        return dict.fromkeys(new) | dict(old)
    return {key: value_before(section, key, _UNRECORDED) for key in new} | dict(old)


def value_before(section: str, key: str, otherwise: Any) -> Any:
    """What work was done with before a setting existed."""
    return LATER_SETTINGS.get(f"{section}.{key}", LATER_SETTINGS.get(key, otherwise))
