"""Turning a recipe into stages. Whatever can be checked without computing is checked here."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hubert_lightning.corpus.mixture import Sampling
from hubert_lightning.corpus.writer import RECEIPTS_FOLDER, SETTINGS_FILE
from hubert_lightning.data.packed import listed
from hubert_lightning.errors import UserError
from hubert_lightning.evaluation.alignments import read_alignments
from hubert_lightning.evaluation.pieces import require_phones
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.pipeline.idle_settings import require_effect
from hubert_lightning.pipeline.idle_training import Training, require_training_effect
from hubert_lightning.pipeline.inputs import Input, apart_from, open_input, open_inputs, renamed
from hubert_lightning.pipeline.measures import measure_stage
from hubert_lightning.pipeline.named_models import NamedModels
from hubert_lightning.pipeline.probes import plan_probe
from hubert_lightning.pipeline.recipe import FIT_SECTIONS, AutoencoderTraining, Finetuning, Preparation, Recipe, Round
from hubert_lightning.pipeline.sharing import Sharing
from hubert_lightning.pipeline.training_plan import plan_training
from hubert_lightning.pipeline.unit_plan import PlannedUnits, plan_units
from hubert_lightning.pipeline.video_use import reads_video
from hubert_lightning.runs.stages import AUTOENCODER, REPORT_FILE, Stage
from hubert_lightning.settings.classes import import_named
from hubert_lightning.settings.deciding import decides
from hubert_lightning.settings.reading import find_settings, merged, read_settings

PRESET_HOURS = {"10min": 1 / 6, "1h": 1, "10h": 10, "100h": 100, "960h": 960}
LIP_PRESET_HOURS = {"lips-30h": 30, "lips-433h": 433}


class Plan:
    """The stages of a run, each with the arguments of its calls and the settings that decide its result."""

    def __init__(
        self,
        recipe: Recipe,
        train: list[str],
        valid: str,
        phones: Path | None,
        teacher: str | None,
        begun: list[Stage],
        phone_tier: str | None = None,
        sharing: Sharing | None = None,
    ) -> None:
        """`begun` are the stages of the run's folder that have begun and are to be kept."""
        self.begun, self.sharing = begun, sharing or Sharing(recipe)
        self.recipe, self.models = recipe, NamedModels(recipe, teacher)
        self.phones = str(Path(phones).absolute()) if phones else None
        self.phone_tier = phone_tier
        self.stages: list[Stage] = []
        self.inputs: list[Input] = []
        self.training: dict[str, tuple[list[Input], Input]] = {}  # each training stage's own, and its validation's
        self.trainings: dict[str, Training] = {}  # by stage
        self.units: dict[str, list[PlannedUnits]] = {}  # by round, or by the name of scored units
        needs_video = reads_video(self)
        if needs_video and recipe.prepare.video is False:
            raise UserError("prepare.video is false, and this recipe reads lips. Leave that setting out.")
        self.preparation = replace(recipe.prepare, video=recipe.prepare.video or needs_video)
        self.whole_train = open_inputs("train", train, self.preparation, recipe.sampling)
        self.valid = open_input("valid", valid, self.preparation)
        alignments = read_alignments(phones, phone_tier) if phones else None
        if alignments:
            require_phones(self.valid.ids, alignments, phones, "the validation audio")
        self.alignments = alignments.fingerprint if alignments else None

        finetune_valid = autoencoder_valid = self.valid
        if recipe.finetune and recipe.finetune.valid:
            finetune_valid = open_input("transcribed-valid", recipe.finetune.valid, self._finetune_preparation)
        if recipe.autoencoder and recipe.autoencoder.valid:
            audio_only = replace(self.preparation, video=False)
            autoencoder_valid = open_input("autoencoder-valid", recipe.autoencoder.valid, audio_only)
        held_out = [self.valid, finetune_valid]
        if recipe.autoencoder and not recipe.autoencoder.train:
            held_out.append(autoencoder_valid)
        parts = {AUTOENCODER: recipe.autoencoder, "finetune": recipe.finetune}
        users = {stage.part for stage in begun} - {name for name, part in parts.items() if part and part.train}
        users -= {name for name, probe in recipe.probes.items() if probe.train}
        self.train = self.apart(self.whole_train, held_out, self.preparation, *users)
        # Corpora are borrowed last, so that the same audio is left out as in a run that was given the same sources.
        self.valid = self.sharing.lent(self.valid)

        self._prepare("prepare", [*self.train, self.valid])
        if recipe.autoencoder:
            self._autoencoder(recipe.autoencoder, autoencoder_valid if recipe.autoencoder.valid else self.valid)
        for name, each in recipe.rounds.items():
            self._round(name, each)
        for name, units in recipe.scored.items():
            self.units[name] = plan_units(self, name, [units], [self.valid])
        if recipe.finetune:
            self._finetune(recipe.finetune, self.sharing.lent(finetune_valid) if recipe.finetune.valid else self.valid)
        for name, measure in recipe.measures.items():
            self.stages.append(measure_stage(name, measure, self))
        for name, probe in recipe.probes.items():
            plan_probe(self, name, probe, held_out)
        if teacher and not self.models.uses_teacher:
            raise UserError("This recipe does not use --teacher. To start from a model, use the recipe `continue`.")
        self.stages.append(Stage("report", "report", [{"folder": "."}], [REPORT_FILE], {}))
        require_training_effect(recipe, list(self.trainings.values()))
        if not begun:  # a run that took such a setting goes on
            require_effect(recipe, self.inputs, self.train, self.training.get(f"{AUTOENCODER}.train", ([],))[0])

    @property
    def _finetune_preparation(self) -> Preparation:
        audio_only = self.recipe.finetune and self.recipe.finetune.model.get("streams") == "audio"
        return replace(self.preparation, video=False) if audio_only else self.preparation

    def apart(self, train: list[Input], valid: list[Input], preparation: Preparation, *users: str) -> list[Input]:
        """`users` are the rounds and other parts of the run that read this training audio."""
        begun = [stage for stage in self.begun if stage.part in users]
        distinct = {each.name: each for each in valid}.values()
        return [self.sharing.lent(apart_from(each, distinct, preparation, begun)) for each in train]

    def _prepare(self, name: str, inputs: list[Input]) -> None:
        self.inputs += inputs
        calls = [each.preparation for each in inputs if each.preparation and each.is_prepared_here]
        names = ("language", "transcripts", "max_seconds", "speech_only")
        options = {key: getattr(self.recipe.prepare, key) for key in names}
        settings = {"prepare": options} | {each.name: each.fingerprint for each in inputs}
        if calls:
            outputs, traces = ([f"{call['corpus']}/{end}" for call in calls] for end in ("corpus.json", "*.tar"))
            traces += [f"{call['corpus']}/{RECEIPTS_FOLDER}/{SETTINGS_FILE}" for call in calls]
            self.stages.append(Stage(name, "prepare", calls, outputs, settings, traces))

    def prepare_new(self, name: str, inputs: list[Input]) -> list[Input]:
        """A source is prepared once. Returns the inputs, with an earlier one in place of any that is the same."""
        new: list[Input] = []
        chosen = []
        for each in map(self.sharing.lent, inputs):
            same = next((other for other in (*self.inputs, *new) if other is each or other.is_same(each)), None)
            if same is None:
                new.append(each)
            chosen.append(same or each)
        self._prepare(name, new)
        return chosen

    def _autoencoder(self, own: AutoencoderTraining, valid: Input) -> None:
        preparation = replace(self.preparation, video=False)
        train, sampling = self.train, self.recipe.sampling
        if own.train or own.sampling != Sampling():
            sampling = own.sampling
        if own.train:
            train = open_inputs("autoencoder-train", listed(own.train), preparation, sampling)
            train = self.apart(train, [valid, self.valid], preparation, AUTOENCODER)
        sampling.require_corpora(len(train))
        *train, valid = self.prepare_new("autoencoder.prepare", [*train, valid])
        sections = {section: getattr(own, section) for section in FIT_SECTIONS}
        fit = merged(self.free_settings() | {"model": {}}, sections, {"task": AUTOENCODER})
        plan_training(self, AUTOENCODER, f"{AUTOENCODER}.train", fit, train, valid, {"sampling": asdict(sampling)})

    def _round(self, name: str, own: Round) -> None:
        data: dict[str, Any] = {}
        if isinstance(own.targets, str):
            self.units[name] = self.units[own.targets]
        elif own.targets:
            self.units[name] = plan_units(self, name, self.sharing.targets[name], [*self.train, self.valid])
        if units := self.units.get(name, []):
            data["train_labels"] = [each.labels[number] for number in range(len(self.train)) for each in units]
            data["valid_labels"] = [each.labels[-1] for each in units]
        data["sampling"] = asdict(self.recipe.sampling)
        stage = plan_training(self, name, f"{name}.train", own.fit, self.train, self.valid, data, f"rounds.{name}")
        if any(each.shared for each in units):
            stage.facts["shared"] = [each.shared for each in units]

    def _finetune(self, finetuning: Finetuning, valid: Input) -> None:
        train, preparation = self.train, self._finetune_preparation
        if not preparation.transcripts and not all(each.has_transcripts for each in (*train, valid)):
            raise UserError("Fine-tuning needs transcripts, and prepare.transcripts is false. Leave that setting out.")
        if finetuning.train:
            train = self.apart(
                [open_input("transcribed", finetuning.train, preparation)], [valid], preparation, "finetune"
            )
        elif any(each.leaks for each in train):  # what pre-training began with does not bind fine-tuning
            begun_with = [stage.settings["train"] for stage in self.begun if stage.name == "finetune"]
            if [each.fingerprint for each in train] not in begun_with:
                own_copies = [renamed(each, each.name.replace("train", "transcribed")) for each in self.whole_train]
                train = self.apart(own_copies, [valid], self.preparation, "finetune")
        self._prepare("finetune.prepare", [each for each in (*train, valid) if each not in (*self.train, self.valid)])
        for each in (*train, valid):
            if not each.has_transcripts:
                raise UserError(f"Fine-tuning needs transcripts, and the {each.name} source has none. Add them to it.")
        start = finetuning.model.get("init_from", self.models.last)
        preset = finetuning.preset
        if preset in ("auto", "auto-decoder"):
            hours = sum(each.seconds for each in train) / 3600
            encoder = self.models.find_encoder(start)[1] if start else EncoderConfig()
            preset = _nearest_preset(hours, encoder, decoder=preset != "auto" or finetuning.task == "decoder")
        own = {section: getattr(finetuning, section) for section in FIT_SECTIONS}
        path = find_settings(preset, ["finetune"])
        fit = merged({"task": "ctc"}, read_settings(path), self.free_settings(), own, {"model": {"init_from": start}})
        fit["task"] = finetuning.task or fit["task"]
        import_named(fit, path.parent)
        data = {"sampling": asdict(self.recipe.sampling)} if not finetuning.train else {}
        plan_training(self, "finetune", "finetune", fit, train, valid, data)

    def free_settings(self) -> dict[str, Any]:
        """Those of the whole run's settings that cannot change a result. They apply beyond the rounds too."""
        free = {}
        for section, settings in self.recipe.shared.items():
            free[section] = {name: value for name, value in settings.items() if not decides(section, name)}
        return free


def _nearest_preset(hours: float, encoder: EncoderConfig, decoder: bool) -> str:
    presets = LIP_PRESET_HOURS if encoder.has_resnet or decoder else PRESET_HOURS
    nearest = min(presets, key=lambda name: abs(math.log(presets[name] / hours)))
    is_large = encoder.width > EncoderConfig.width and (decoder or not encoder.has_resnet)
    return ("large-" if is_large else "") + nearest + ("-decoder" if decoder else "")
