"""Refusing a recipe's settings that could have no effect on the audio that is given."""

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.mixture import Sampling
from hubert_lightning.errors import UserError
from hubert_lightning.pipeline.inputs import Input
from hubert_lightning.pipeline.recipe import Preparation, Recipe
from hubert_lightning.settings.classes import name_of
from hubert_lightning.units.features import is_model


def require_effect(recipe: Recipe, inputs: list[Input], train: list[Input], autoencoder_train: list[Input]) -> None:
    if not any(each.preparation for each in inputs):
        _require_prepared_so(recipe.prepare, [each.audio for each in inputs if isinstance(each.audio, Corpus)])
    if recipe.prepare.speech_only and not any(map(_keeps_only_speech, inputs)):
        raise UserError(
            "prepare.speech_only has no effect, as all the audio is transcribed or prepared already. "
            "Leave it out, or give the sources with --prepare.transcripts=false."
        )
    _require_choice(recipe.sampling, train, "sampling")
    if recipe.autoencoder:
        _require_choice(recipe.autoencoder.sampling, autoencoder_train, "autoencoder.sampling")
    targets = [each for own in recipe.rounds.values() for each in own.clusterings]
    for units in (*targets, *recipe.scored.values()):
        if not is_model(units.features) and units.precision == "bf16":
            raise UserError(
                f"Units of {name_of(units.features)} are always made in float32. Leave out their `precision`."
            )


def _keeps_only_speech(each: Input) -> bool:
    settings = each.audio.header["settings"] if isinstance(each.audio, Corpus) else each.preparation
    return bool(settings and settings.get("speech_only"))


def _require_prepared_so(wanted: Preparation, corpora: list[Corpus]) -> None:
    for name in ("language", "transcripts", "max_seconds"):
        value = getattr(wanted, name)
        if value != getattr(Preparation, name) and any(each.header["settings"][name] != value for each in corpora):
            raise UserError(
                f"prepare.{name} has no effect, as every corpus is prepared already. Leave it out, or give the sources."
            )


def _require_choice(sampling: Sampling, train: list[Input], place: str) -> None:
    if sampling.by == "language":
        if unknown := [each.name for each in train if "" in each.languages]:
            raise UserError(
                f"{place}.by is language, and some of the {unknown[0]} audio has none. "
                "Give its source, with a language column in the manifest or with --prepare.language."
            )
        if sampling.temperature == 1:
            raise UserError(f"{place}.by balances nothing at a temperature of 1. Add --{place}.temperature=2.")
        if len({language for each in train for language in each.languages}) == 1:
            raise UserError(f"{place} has no effect, as all the audio is in one language. Leave it out.")
    elif sampling != Sampling() and len(train) == 1:
        remedy = "Leave it out"
        if not sampling.weights:
            remedy += f", or balance its languages with --{place}.by=language"
        raise UserError(f"{place} balances several corpora, and there is one. {remedy}.")
