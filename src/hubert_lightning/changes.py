"""Refusing to continue work under other settings than it began with."""

from collections.abc import Iterator, Mapping
from typing import Any

from hubert_lightning.errors import UserError

# Work that was stored before one of these settings existed was done with this value.
LATER_SETTINGS = {
    "lattice": None,
    "context": 0,
    "optimizer": "adam",
    "weight_decay": 0,
    "frontend_grad_scale": None,
    "joined_frames": 2,
    "mixing": "attention",
    "frequency_warp": 0,
    "layers": None,
    "noise": {"probability": 0},
    "overlap": {"probability": 0},
}


def require_same_settings(place: object, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse to continue work that was begun with other settings, and name them."""
    if changes := list(_changes(stored, wanted, "")):
        raise UserError(f"{place} was made with {', '.join(changes[:4])}. Restore that, or choose another output path.")


def _changes(old: Any, new: Any, name: str) -> Iterator[str]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key, value in ({key: LATER_SETTINGS[key] for key in new if key in LATER_SETTINGS} | dict(old)).items():
            yield from _changes(value, new.get(key), f"{name}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for old_item, new_item in zip(old, new, strict=True):
            yield from _changes(old_item, new_item, name)
    elif old != new:
        yield f"{name[1:]}={str(old)[:60]} (now {str(new)[:60]})"
