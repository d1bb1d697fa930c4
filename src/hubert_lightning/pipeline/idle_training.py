"""Refusing, before anything runs, what a recipe asks of its training stages in vain."""

from dataclasses import dataclass
from typing import Any

from hubert_lightning.fit.idle import idle_settings, overruled, refuse_idle
from hubert_lightning.pipeline.evaluations import PROBE
from hubert_lightning.pipeline.named_models import Shape
from hubert_lightning.pipeline.recipe import Recipe
from hubert_lightning.tasks.base import Task


@dataclass(frozen=True)
class Training:
    place: str
    """Of its own settings in a recipe: rounds.NAME, finetune, autoencoder, probe or probe.NAME."""
    settings: dict[str, Any]
    task: Task
    encoder: Shape
    """As it will be built."""
    has_begun: bool


def require_training_effect(recipe: Recipe, stages: list[Training]) -> None:
    """A size serves many models, and an override may switch off what a recipe has set. So those two go unquestioned."""
    probes = [stage for stage in stages if stage.place.partition(".")[0] == PROBE]
    rounds = [stage for stage in stages if stage.place.startswith("rounds.")]
    shared = rounds or [stage for stage in stages if stage not in probes] or probes
    groups = [(f"{stage.place}.", [stage]) for stage in stages] + [(f"{PROBE}.", probes), ("", shared)]
    for prefix, group in groups:
        if group and not any(stage.has_begun for stage in group):
            idle = [idle_settings("fit", stage.settings, stage.task, stage.encoder) for stage in group]
            refuse_idle(recipe.overridden, _in_all(idle, prefix))
            contradicted = [overruled(stage.task, stage.encoder) for stage in group]
            refuse_idle(recipe.written, _in_all(contradicted, prefix))


def _in_all(reasons: list[dict[str, str]], prefix: str) -> dict[str, str]:
    return {prefix + name: reason for name, reason in reasons[0].items() if all(name in each for each in reasons)}
