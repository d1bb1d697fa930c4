"""Which settings decide what training gives. Checkpoints and runs guard those, and let the others change."""

from collections.abc import Mapping
from typing import Any

SPEED_SETTINGS = {"model": ("compile", "recompute"), "data": ("workers", "packs_at_once")}
TRAINER_SETTINGS = ("max_steps", "gradient_clip_val")  # the rest say where to train, and what to save and log


def decides(section: str, name: str) -> bool:
    """Every setting of a task or a DataModule does, a user's own included, unless it is listed above."""
    return name in TRAINER_SETTINGS if section == "trainer" else name not in SPEED_SETTINGS[section]


def deciding(section: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if decides(section, name)}
