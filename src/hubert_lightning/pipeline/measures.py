"""Planning the stages that run `score`, `align`, `sweep` or `abx`, with every check that needs no computing."""

import hashlib
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.errors import UserError
from hubert_lightning.evaluation import abx, errors_file, layers, score
from hubert_lightning.evaluation.abx_items import is_item_file, read_items
from hubert_lightning.evaluation.alignments import read_alignments
from hubert_lightning.evaluation.pieces import require_phones
from hubert_lightning.evaluation.quality import unmatched_error
from hubert_lightning.inference.align import NEEDS_CTC
from hubert_lightning.inference.decoding import Decoding
from hubert_lightning.inference.language_model import read_words
from hubert_lightning.inference.listener import require_streams
from hubert_lightning.inference.options import require_positive
from hubert_lightning.interop.loading import load_recognizer
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder_decoder import EncoderDecoder
from hubert_lightning.pipeline.evaluations import Measure
from hubert_lightning.pipeline.inputs import Input, open_input
from hubert_lightning.pipeline.named_models import Shape
from hubert_lightning.pipeline.recipe import TEACHER, Preparation
from hubert_lightning.prepare.overlap import overlap
from hubert_lightning.runs.stages import ERRORS_FILE, FINETUNE, RESULT_FILE, Stage
from hubert_lightning.tasks.sequence_to_sequence import SequenceToSequence
from hubert_lightning.units.codebook import is_safetensors, read_header
from hubert_lightning.units.features import BUILT_IN

if TYPE_CHECKING:
    from hubert_lightning.pipeline.plan import Plan

WITH_DECODERS = (EncoderDecoder, SequenceToSequence)


def measure_stage(name: str, measure: Measure, plan: "Plan") -> Stage:
    """`plan` has the stages that come before it."""
    planner = _Planner(name, measure, plan)
    try:
        {"score": planner.score, "align": planner.align, "sweep": planner.sweep, "abx": planner.abx}[measure.command]()
    except UserError as error:
        raise UserError(f"{measure.place}: {error}") from None
    call = {"command": measure.command, "folder": name, "subject": planner.subject, "arguments": planner.arguments}
    settings = planner.arguments | planner.identities
    return Stage(
        name, "measure", [call | {"reads": planner.reads}], [f"{name}/{RESULT_FILE}"], settings, [], planner.facts
    )


class _Planner:
    def __init__(self, name: str, measure: Measure, plan: "Plan") -> None:
        self.name, self.measure, self.plan = name, measure, plan
        self.subject = ""
        """What is measured, by its name in the recipe."""
        self.arguments = dict(measure.options)
        self.identities: dict[str, Any] = {}
        """For the arguments that name the user's files, what those hold."""
        self.reads: list[str] = []
        """What it reads of the run's own."""
        self.facts: dict[str, Any] = {}
        self.recognisers: dict[str, Any] = {}
        """By name, each that it runs, or the task that is to train it."""

    def score(self) -> None:
        options = self.arguments
        score.require_options(**{name: options[name] for name in score.SEARCH_OPTIONS})
        scored = self._recognise()
        if self.subject == FINETUNE and self.measure.source:
            trained_on = self.plan.training[FINETUNE][0]
            self.facts["trained_on"] = sum(
                len(overlap(each.audio, scored.audio) - each.left_out) for each in trained_on
            )
        for name in ("lm", "lexicon"):
            if options[name]:
                self._file(name, options[name])
        if options["lm"]:
            read_words(Path(options["lm"]))
        if options["tune"]:
            _require_transcripts(self._own_source("tune", options["tune"]))
        if against := options["against"]:
            if (earlier := f"score-{against}") in [stage.name for stage in self.plan.stages]:
                options["against"] = f"{earlier}/{ERRORS_FILE}"
                self.reads.append(f"{earlier}/{RESULT_FILE}")
            elif against.lower().endswith(errors_file.SUFFIX):
                self._file("against", against)
            else:
                self._recogniser("against", against)
        self._require_decodable(Decoding(**{each.name: options[each.name] for each in fields(Decoding)}))
        options["errors"] = f"{self.name}/{ERRORS_FILE}"

    def align(self) -> None:
        self._recognise()
        if isinstance(self.recognisers[self.subject], WITH_DECODERS):
            raise UserError(f"{self.subject} has a decoder, which gives no times. {NEEDS_CTC}")
        self.arguments["out"] = f"{self.name}/{'times.ctm' if self.measure.format == 'ctm' else 'textgrids'}"

    def sweep(self) -> None:
        options = self.arguments
        self.subject = self.measure.model or self.plan.models.last
        shape = self._model("model", self.subject)
        if not isinstance(shape, EncoderConfig):
            raise UserError(f"{self.subject} is an autoencoder, which has no layers to sweep. Name another `model`.")
        audio = self._audio("corpus", self.plan.valid, shape)
        self._phones(audio, takes_the_runs=options["transcripts"] and not options["symbols"])
        names = ("phones", "phone_tier", "clusters", "minutes", "seed", "symbols", "transcripts")
        layers.require_options(**{name: options[name] for name in names})
        if not (options["phones"] or (options["transcripts"] and audio.has_transcripts)):
            layers.require_no_clustering(options["clusters"], options["symbols"])

    def abx(self) -> None:
        options, shape = self.arguments, None
        self.subject = self.measure.units or self.measure.model or self.plan.models.last
        if self.measure.units or is_safetensors(Path(self.subject)):
            self._codebook()
        elif self.subject in BUILT_IN:
            options["model"] = self.subject
            if options["precision"] == "bf16":
                raise UserError(f"{self.subject} features are always fp32. Leave out `precision`.")
        else:
            shape = self._model("model", self.subject)
        for layer in options["layer"] or ():
            if not isinstance(shape, EncoderConfig):
                raise UserError(f"{self.subject} has no layers to choose from. Leave out `layer`.")
            shape.require_layer(layer)
        self._phones(self._audio("source", self.plan.valid, shape), takes_the_runs=True)
        if not options["phones"]:
            raise UserError(
                "ABX needs phone times or an item file. Give `phones`, or for the validation audio --phones."
            )
        names = ("phone_tier", "context", "span", "subsample", "seed")
        abx.require_options(Path(options["phones"]), **{name: options[name] for name in names})

    def _recognise(self) -> Input:
        """What `score` and `align` share. Returns the audio."""
        has_finetuning = FINETUNE in self.plan.training
        if not (self.measure.model or has_finetuning or self.plan.models.teacher):
            raise UserError("It needs a recogniser. Add a section `finetune`, or name a fine-tuned `model`.")
        self.subject = self.measure.model or (FINETUNE if has_finetuning else TEACHER)
        shape = self._recogniser("model", self.subject)
        require_positive(batch_seconds=self.arguments["batch_seconds"])
        audio = self._audio("source", self.plan.training[FINETUNE][1] if has_finetuning else self.plan.valid, shape)
        _require_transcripts(audio)
        self.arguments["source"] = [self.arguments["source"]]
        return audio

    def _recogniser(self, key: str, name: str) -> EncoderConfig:
        if name in self.plan.models.own and name != FINETUNE:
            raise UserError(f"{name} has no recognition head. Add a section `finetune`, and leave out `{key}`.")
        shape = self._model(key, name)
        is_planned = name == FINETUNE
        self.recognisers[name] = self.plan.trainings[name].task if is_planned else load_recognizer(self.arguments[key])
        assert isinstance(shape, EncoderConfig)
        return require_streams(name, shape, self.arguments["streams"])

    def _require_decodable(self, decoding: Decoding) -> None:
        decoding.require_effect([isinstance(each, WITH_DECODERS) for each in self.recognisers.values()])
        for name, each in self.recognisers.items():
            if isinstance(each, WITH_DECODERS):
                decoding.search_for(each.search, each.ctc_weight > 0, name)

    def _model(self, key: str, name: str) -> Shape:
        self.arguments[key], shape, self.identities[key] = self.plan.models.find(name)
        if name in self.plan.models.own:
            self.reads.append(self.arguments[key])
        return shape

    def _codebook(self) -> None:
        if self.measure.units and self.measure.model:
            raise UserError("A codebook has its own features. Give either `units` or `model`.")
        if self.arguments["standardize"]:
            raise UserError("A codebook has its own features. Leave out `standardize`.")
        if not self.measure.units:
            path = Path(self.subject).resolve()
            self.arguments["model"], self.identities["model"] = str(path), read_header(path)["fingerprint"]
        elif not (planned := self.plan.units.get(self.subject)):
            raise UserError(f"There are no units {self.subject}. The recipe has: {', '.join(self.plan.units)}.")
        elif planned[0].folder:
            self.arguments["model"] = f"{planned[0].folder}/codebook.safetensors"
            self.reads.append(self.arguments["model"])
        else:
            raise UserError(f"{self.subject} has labels from {planned[0].shared[0]}. Give their codebook as `model`.")

    def _audio(self, key: str, usual: Input, shape: Shape | None) -> Input:
        if self.measure.source:
            return self._own_source(key, self.measure.source)
        needs_video = shape and (not shape.input_spec.hears or self.arguments.get("streams") == "both")
        if needs_video and not usual.has_video:
            raise UserError(f"{self.subject} reads lips. Give a `source` with video, or add --prepare.video=true.")
        self.arguments[key] = usual.location
        self.reads.append(f"{usual.location.rstrip('/')}/corpus.json")
        return usual

    def _own_source(self, key: str, source: str) -> Input:
        """It is read where it is, and not prepared, so that long recordings keep their transcripts."""
        audio = open_input(key, source, Preparation())
        if isinstance(audio.audio, Corpus):
            self.arguments[key], self.identities[key] = audio.location, audio.audio.fingerprint
        else:
            stamps = hashlib.sha256(audio.catalog.stamps(video=True).tobytes()).hexdigest()
            self.arguments[key] = str(Path(source).absolute())
            self.identities[key] = [audio.fingerprint, audio.catalog.selection, stamps]
        return audio

    def _phones(self, audio: Input, takes_the_runs: bool) -> None:
        options, phones = self.arguments, self.measure.phones
        if not phones and not self.measure.source and takes_the_runs:
            phones, options["phone_tier"] = self.plan.phones, options["phone_tier"] or self.plan.phone_tier
        options["phones"] = phones and str(Path(phones).absolute())
        if phones and self.measure.command == "abx" and is_item_file(Path(phones)):
            files, ids = {item.utterance for item in read_items(Path(phones))}, audio.ids
            if not files & ids:
                raise unmatched_error(min(ids), min(files, default="none"))
            self._file("phones", phones)
        elif phones:
            alignments = read_alignments(Path(phones), options["phone_tier"])
            require_phones(audio.ids, alignments, phones, f"the {audio.name} audio")
            self.identities["phones"] = alignments.fingerprint

    def _file(self, key: str, name: str) -> None:
        """Known by its size and time, since a language model may take minutes to read."""
        path = Path(name).absolute()
        if not path.is_file():
            raise UserError(f"{name} is not a file. Correct `{key}`.")
        self.arguments[key], self.identities[key] = str(path), [path.stat().st_size, path.stat().st_mtime_ns]


def _require_transcripts(audio: Input) -> None:
    if not audio.has_transcripts:
        raise UserError(f"It needs transcripts, and the {audio.name} audio has none. Give a source that has them.")
