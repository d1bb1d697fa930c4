"""The models that a recipe names: those that its own stages train, the teacher, and any others."""

from functools import cache
from pathlib import Path

from hubert_lightning.checkpoint.format import MODEL_FILE
from hubert_lightning.errors import UserError
from hubert_lightning.interop.loading import load_network, open_model
from hubert_lightning.models.autoencoder import AutoencoderConfig
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.pipeline.recipe import TEACHER, Recipe
from hubert_lightning.runs.stages import AUTOENCODER, FINETUNE
from hubert_lightning.units.features.of_model import weights_fingerprint

Shape = EncoderConfig | AutoencoderConfig


class NamedModels:
    def __init__(self, recipe: Recipe, teacher: str | None) -> None:
        self.teacher, self.uses_teacher = teacher, False
        self.own = [AUTOENCODER, *recipe.rounds] if recipe.autoencoder else list(recipe.rounds)
        if recipe.finetune:
            self.own.append(FINETUNE)
        self.last = [TEACHER, *recipe.rounds][-1]
        """The model that fine-tuning and probes start from, unless they name another."""
        self.planned: dict[str, Shape] = {}  # by training stage, for later stages and for estimates
        self.planned_codebooks: dict[str, list[int]] = {}  # likewise, the layers for which its task learns one
        self._inspect = cache(_inspect)

    def find(self, name: str) -> tuple[str, Shape, str]:
        """Where a model will be, its shape, and what identifies it."""
        stage = name if name == FINETUNE else f"{name}.train"
        if stage in self.planned:
            return f"{name}/{MODEL_FILE}", self.planned[stage], name
        if name in self.own:
            raise UserError(f"The model of {name} is needed before that round has been trained. Reorder the rounds.")
        if name == AUTOENCODER and not Path(name).exists():
            raise UserError("This recipe trains no autoencoder. Add a section `autoencoder: {}`, or name a model.")
        if name == TEACHER:
            if not self.teacher:
                raise UserError("This recipe starts from a trained model. Give it as --teacher.")
            name, self.uses_teacher = self.teacher, True
        location = str(Path(name).resolve()) if Path(name).exists() else name
        return location, *self._inspect(name)

    def codebook_layers(self, name: str) -> list[int]:
        if f"{name}.train" in self.planned_codebooks:
            return self.planned_codebooks[f"{name}.train"]
        return list(open_model(self.find(name)[0]).codebooks)

    def find_encoder(self, name: str) -> tuple[str, EncoderConfig, str]:
        location, shape, identity = self.find(name)
        if not isinstance(shape, EncoderConfig):
            raise UserError(f"Training cannot start from {name}, an autoencoder. Use it as the targets' `features`.")
        return location, shape, identity


def _inspect(model: str) -> tuple[Shape, str]:
    network = load_network(model)
    return network.config, weights_fingerprint(network)
