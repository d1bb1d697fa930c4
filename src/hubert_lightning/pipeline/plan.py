"""Turning a recipe into stages. Whatever can be checked without computing is checked here."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hubert_lightning.checkpoint.format import MODEL_FILE
from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.mixture import Sampling
from hubert_lightning.corpus.storage import is_url
from hubert_lightning.corpus.writer import RECEIPTS_FOLDER, SETTINGS_FILE
from hubert_lightning.data.lexicon import Lexicon
from hubert_lightning.data.noise import Noise
from hubert_lightning.data.packed import listed, packs_per_update
from hubert_lightning.errors import UserError, require_seed
from hubert_lightning.evaluation.alignments import read_alignments
from hubert_lightning.evaluation.pieces import require_phones
from hubert_lightning.fit.parsing import parse_fit_settings, task_of
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.pipeline import probes
from hubert_lightning.pipeline.evaluations import Probe
from hubert_lightning.pipeline.idle_settings import require_effect
from hubert_lightning.pipeline.idle_training import Training, require_training_effect
from hubert_lightning.pipeline.inputs import Input, apart_from, open_input, open_inputs, renamed
from hubert_lightning.pipeline.measures import measure_stage
from hubert_lightning.pipeline.named_models import NamedModels, Shape
from hubert_lightning.pipeline.recipe import (
    FIT_SECTIONS,
    AutoencoderTraining,
    Finetuning,
    Preparation,
    Recipe,
    Units,
)
from hubert_lightning.runs.stages import AUTOENCODER, REPORT_FILE, Stage
from hubert_lightning.settings.classes import import_named, name_of
from hubert_lightning.settings.deciding import decides, deciding
from hubert_lightning.settings.reading import find_settings, merged, read_settings
from hubert_lightning.units.features import is_model, open_features, require_learned_codebook
from hubert_lightning.units.features.base import context_reach

PRESET_HOURS = {"10min": 1 / 6, "1h": 1, "10h": 10, "100h": 100, "960h": 960}
LIP_PRESET_HOURS = {"lips-30h": 30, "lips-433h": 433}
MANAGED = {"data": ("train", "valid", "train_labels", "valid_labels", "sampling"), "trainer": ("default_root_dir",)}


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
    ) -> None:
        """`begun` are the stages of the run's folder that have begun and are to be kept."""
        self.begun = begun
        self.recipe, self.models = recipe, NamedModels(recipe, teacher)
        self.phones = str(Path(phones).absolute()) if phones else None
        self.phone_tier = phone_tier
        self.stages: list[Stage] = []
        self.inputs: list[Input] = []
        self.training: dict[str, tuple[list[Input], Input]] = {}  # each training stage's own, and its validation's
        self.trainings: dict[str, Training] = {}  # by stage
        self.unit_folders: dict[str, list[str]] = {}  # by round, or by the name of scored units
        reads_video = self._reads_video()
        if reads_video and recipe.prepare.video is False:
            raise UserError("prepare.video is false, and this recipe reads lips. Leave that setting out.")
        self.preparation = replace(recipe.prepare, video=recipe.prepare.video or reads_video)
        self._whole_train = open_inputs("train", train, self.preparation, recipe.sampling)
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
        self.train = self._apart(self._whole_train, held_out, self.preparation, *users)

        self._prepare("prepare", [*self.train, self.valid])
        if recipe.autoencoder:
            self._autoencoder(recipe.autoencoder, autoencoder_valid)
        for name, each in recipe.rounds.items():
            self._round(name, each.targets, each.fit)
        for name, units in recipe.scored.items():
            self.unit_folders[name] = self._units(name, [units], [self.valid])
        if recipe.finetune:
            self._finetune(recipe.finetune, finetune_valid)
        for name, measure in recipe.measures.items():
            self.stages.append(measure_stage(name, measure, self))
        for name, probe in recipe.probes.items():
            self._probe(name, probe, held_out)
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

    def _apart(self, train: list[Input], valid: list[Input], preparation: Preparation, *users: str) -> list[Input]:
        """`users` are the rounds and other parts of the run that read this training audio."""
        begun = [stage for stage in self.begun if stage.part in users]
        distinct = {each.name: each for each in valid}.values()
        return [apart_from(each, distinct, preparation, begun) for each in train]

    def _reads_video(self) -> bool:
        recipe = self.recipe
        for probe in (probe for probe in recipe.probes.values() if not (probe.train and probe.valid)):
            if probe.model.get("init_from", self.models.last) not in self.models.own and self._sees(probe):
                return True
        units = [*recipe.scored.values()]
        units += [each for own in recipe.rounds.values() if not isinstance(own.targets, str) for each in own.targets]
        models = [parse_fit_settings(each.fit, f"{name}.train").model for name, each in recipe.rounds.items()]
        starts = [model.get("init_from") for model in models]
        shapes = [model.encoder.as_dict() for model in models if not model.get("init_from")]
        if recipe.finetune:
            if not recipe.rounds and recipe.finetune.model.get("streams") == "audio":
                return False
            starts.append(recipe.finetune.model.get("init_from", self.models.last))
            if not starts[-1]:
                shapes.append(recipe.finetune.model.get("encoder", {}))
        specs = [EncoderConfig(frontend=shape.get("frontend", "waveform")).input_spec for shape in shapes]
        specs += [open_features(each.features, None, False).input_spec for each in units if not is_model(each.features)]
        named = [*filter(None, starts), *(name_of(each.features) for each in units if is_model(each.features))]
        specs += [self.models.find(name)[1].input_spec for name in named if name not in self.models.own]
        return any(spec.sees for spec in specs)

    def _prepare(self, name: str, inputs: list[Input]) -> None:
        self.inputs += inputs
        calls = [each.preparation for each in inputs if each.preparation]
        names = ("language", "transcripts", "max_seconds", "speech_only")
        options = {key: getattr(self.recipe.prepare, key) for key in names}
        settings = {"prepare": options} | {each.name: each.fingerprint for each in inputs}
        if calls:
            outputs, traces = ([f"{call['corpus']}/{end}" for call in calls] for end in ("corpus.json", "*.tar"))
            traces += [f"{call['corpus']}/{RECEIPTS_FOLDER}/{SETTINGS_FILE}" for call in calls]
            self.stages.append(Stage(name, "prepare", calls, outputs, settings, traces))

    def _prepare_new(self, name: str, inputs: list[Input]) -> list[Input]:
        """A source is prepared once. Returns the inputs, with an earlier one in place of any that is the same."""
        new: list[Input] = []
        chosen = []
        for each in inputs:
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
            train = self._apart(train, [valid, self.valid], preparation, AUTOENCODER)
        sampling.require_corpora(len(train))
        *train, valid = self._prepare_new("autoencoder.prepare", [*train, valid])
        sections = {section: getattr(own, section) for section in FIT_SECTIONS}
        fit = merged(self._free_settings() | {"model": {}}, sections, {"task": AUTOENCODER})
        self._train(AUTOENCODER, f"{AUTOENCODER}.train", fit, train, valid, {"sampling": asdict(sampling)})

    def _round(self, name: str, targets: list[Units] | str, fit: dict[str, Any]) -> None:
        data: dict[str, Any] = {}
        if targets:
            labelled = [*self.train, self.valid]
            folders = self.unit_folders[targets] if isinstance(targets, str) else self._units(name, targets, labelled)
            self.unit_folders[name] = folders
            for split, inputs in (("train", self.train), ("valid", [self.valid])):
                data[f"{split}_labels"] = [f"{folder}/labels/{each.name}" for each in inputs for folder in folders]
        data["sampling"] = asdict(self.recipe.sampling)
        self._train(name, f"{name}.train", fit, self.train, self.valid, data, f"rounds.{name}")

    def _units(self, name: str, targets: list[Units], labelled: list[Input]) -> list[str]:
        """Cluster, label and score. Returns the folder of each set of units."""
        folders = [f"{name}/units{number if len(targets) > 1 else ''}" for number in range(1, len(targets) + 1)]
        clusterings: list[dict[str, Any]] = []
        identities = []
        for folder, units in zip(folders, targets, strict=True):
            call = units.arguments | {"sampling": asdict(self.recipe.sampling)}
            identity = dict(call)
            shape = None
            if is_model(units.features):
                call["features"], shape, identity["features"] = self.models.find(name_of(units.features))
            if units.choose_quantizer()[0].is_learned_by_model:
                layers = self.models.codebook_layers(name_of(units.features)) if shape else []
                require_learned_codebook(name_of(units.features), layers, units.layer)
            _require_suitable(units, shape)
            if units.layer == "best":
                call["sweep"], judged_by = self._sweep(name)
                identity |= judged_by
            corpora = [each.location for each in self.train]
            clusterings.append(call | {"corpus": corpora, "codebook": f"{folder}/codebook.safetensors"})
            identities.append(identity)
        settings = {"targets": identities, "train": [each.fingerprint for each in self.train]}
        self.stages.append(
            Stage(f"{name}.cluster", "cluster", clusterings, [c["codebook"] for c in clusterings], settings)
        )

        calls = [
            {"corpus": each.location, "labels": f"{folder}/labels/{each.name}"}
            | {key: clustering[key] for key in ("codebook", "precision")}
            for folder, clustering in zip(folders, clusterings, strict=True)
            for each in labelled
        ]
        outputs, traces = ([f"{call['labels']}/{end}" for call in calls] for end in ("labels.json", "*.tar"))
        self.stages.append(Stage(f"{name}.label", "label", calls, outputs, {"valid": self.valid.fingerprint}, traces))

        calls = [
            {
                "folder": folder,
                "features": name_of(units.features),
                "phones": self.phones,
                "phone_tier": self.phone_tier,
            }
            for folder, units in zip(folders, targets, strict=True)
        ]
        outputs = [f"{folder}/quality.json" for folder in folders]
        self.stages.append(Stage(f"{name}.evaluate", "evaluate", calls, outputs, {"phones": self.alignments}))
        return folders

    def _sweep(self, name: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments of the sweep that chooses a round's layer, and what decides its result."""
        begun = [each for stage in self.begun if stage.name == f"{name}.cluster" for each in stage.settings["targets"]]
        # Phone times that are given later score the units, and leave the layer as it was chosen.
        if self.phones and not any("transcripts" in each for each in begun):
            arguments = {"corpus": self.valid.location, "phones": self.phones, "phone_tier": self.phone_tier}
            return arguments, {"phones": self.alignments}
        inputs = (self.valid, *self.train)
        transcribed = next((each for each in inputs if each.has_transcripts and each.utterances > 1), None)
        if transcribed is None:
            raise UserError(
                f"`layer: best` in {name} compares layers by transcripts or phone times. "
                "Give a --valid with several transcribed utterances, or --phones, or the layer's number."
            )
        finetuning = self.recipe.finetune
        symbols = finetuning.data.get("symbols") if finetuning and not finetuning.valid else None
        symbols = next((each["symbols"] for each in begun if "symbols" in each), symbols)
        identity = {"transcripts": transcribed.fingerprint, "symbols": symbols}
        return {"corpus": transcribed.location, "symbols": symbols}, identity

    def _finetune(self, finetuning: Finetuning, valid: Input) -> None:
        train, preparation = self.train, self._finetune_preparation
        if not preparation.transcripts and not all(each.has_transcripts for each in (*train, valid)):
            raise UserError("Fine-tuning needs transcripts, and prepare.transcripts is false. Leave that setting out.")
        if finetuning.train:
            train = self._apart(
                [open_input("transcribed", finetuning.train, preparation)], [valid], preparation, "finetune"
            )
        elif any(each.leaks for each in train):  # what pre-training began with does not bind fine-tuning
            begun_with = [stage.settings["train"] for stage in self.begun if stage.name == "finetune"]
            if [each.fingerprint for each in train] not in begun_with:
                own_copies = [renamed(each, each.name.replace("train", "transcribed")) for each in self._whole_train]
                train = self._apart(own_copies, [valid], self.preparation, "finetune")
        self._prepare("finetune.prepare", [each for each in (*train, valid) if each not in (*self.train, self.valid)])
        for each in (*train, valid):
            if not each.has_transcripts:
                raise UserError(f"Fine-tuning needs transcripts, and the {each.name} source has none. Add them to it.")
        start = finetuning.model.get("init_from", self.models.last)
        preset = finetuning.preset
        if preset == "auto":
            hours = sum(each.seconds for each in train) / 3600
            preset = _nearest_preset(hours, self.models.find_encoder(start)[1] if start else EncoderConfig())
        own = {section: getattr(finetuning, section) for section in FIT_SECTIONS}
        path = find_settings(preset, ["finetune"])
        fit = merged({"task": "ctc"}, read_settings(path), self._free_settings(), own, {"model": {"init_from": start}})
        fit["task"] = finetuning.task or fit["task"]
        import_named(fit, path.parent)
        data = {"sampling": asdict(self.recipe.sampling)} if not finetuning.train else {}
        self._train("finetune", "finetune", fit, train, valid, data)

    def _probe(self, name: str, probe: Probe, held_out: list[Input]) -> None:
        """Its own validation audio is left out of its training, and not of the rounds', which learn no labels."""
        preparation = replace(self.preparation, video=self._sees(probe))
        valid = open_input(f"{name}-valid", probe.valid, preparation) if probe.valid else self.valid
        if probe.train:
            train = open_inputs(f"{name}-train", listed(probe.train), preparation, Sampling())
            train = self._apart(train, [valid], preparation, name)
        elif probe.valid or any(each.leaks for each in self.train):
            own_copies = [renamed(each, f"{name}-{each.name}") for each in self._whole_train]
            train = self._apart(own_copies, [valid, *held_out], self.preparation, name)
        else:
            train = self.train
        *train, valid = self._prepare_new(f"{name}.prepare", [*train, valid])
        probes.require_labels(probe, train, valid)
        start = probe.model.get("init_from", self.models.last)
        fit = probes.fit_settings(probe, self._free_settings() | {"model": {}}, start)
        data = {} if probe.train else {"sampling": asdict(self.recipe.sampling)}
        stage = self._train(name, f"{name}.train", fit, train, valid, data, probe.place)
        stage.settings["valid"] = valid.fingerprint  # it chooses the weights that are kept
        stage.facts.update(probe=probe.task, probed=start or "untrained")
        if lexicon := fit["data"].get("lexicon"):
            stage.settings["data"]["lexicon"] = Lexicon(Path(lexicon)).fingerprint

    def _sees(self, probe: Probe) -> bool:
        if start := probe.model.get("init_from", self.models.last):
            shape = self.models.find_encoder(start)[1]
        else:
            shape = EncoderConfig(frontend=probe.model.get("encoder", {}).get("frontend", "waveform"))
        return shape.input_spec.sees and probe.model.get("streams") != "audio"

    def _free_settings(self) -> dict[str, Any]:
        """Those of the whole run's settings that cannot change a result. They apply beyond the rounds too."""
        free = {}
        for section, settings in self.recipe.shared.items():
            free[section] = {name: value for name, value in settings.items() if not decides(section, name)}
        return free

    def _train(
        self,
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
            location, start, settings["model"]["init_from"] = self.models.find_encoder(named)
            fit = merged(fit, {"model": {"init_from": location}})
        encoder = task.encoder_shape(start)
        self.models.planned[name], self.models.planned_codebooks[name] = encoder, task.codebook_layers(encoder)
        is_round, has_begun = folder in self.recipe.rounds, any(stage.name == name for stage in self.begun)
        if not has_begun:
            try:
                task.check(encoder, parsed["data"], len(data.get("valid_labels", ())), parsed["trainer"]["max_steps"])
            except UserError as error:
                raise UserError(f"{name}: {error}") from None
        if is_round and (start or task.overruled(encoder)):  # a size serves many rounds, and this one's shape differs
            fit["model"] = fit["model"] | {"encoder": asdict(encoder)}
        self.trainings[name] = Training(place or folder, parsed, task, encoder, has_begun)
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
        self.training[name] = train, valid
        outputs, traces = [f"{folder}/{MODEL_FILE}"], [f"{folder}/checkpoints/*.ckpt"]
        self.stages.append(Stage(name, "train", [fit], outputs, settings, traces, facts))
        return self.stages[-1]


def _require_suitable(units: Units, model: Shape | None) -> None:
    """Check the layer and the context against the features."""
    if isinstance(model, EncoderConfig) == (units.layer is None):
        raise UserError(f"Units of {name_of(units.features)} need {'a' if units.layer is None else 'no'} `layer`.")
    if isinstance(model, EncoderConfig):
        context_reach(units.context, model.input_spec.frame_rate)
        if isinstance(units.layer, int):
            model.require_layer(units.layer)
    else:  # an autoencoder has the frames of its input
        open_features("gammatone" if model else units.features, None, units.standardize, units.context)


def _nearest_preset(hours: float, encoder: EncoderConfig) -> str:
    presets = LIP_PRESET_HOURS if encoder.has_resnet else PRESET_HOURS
    nearest = min(presets, key=lambda name: abs(math.log(presets[name] / hours)))
    return f"large-{nearest}" if encoder.width > EncoderConfig.width and not encoder.has_resnet else nearest
