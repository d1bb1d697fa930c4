"""A probe's settings, and what it needs of its audio."""

import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hubert_lightning.corpus.mixture import Sampling
from hubert_lightning.data.lexicon import Lexicon
from hubert_lightning.data.packed import listed
from hubert_lightning.data.speakers import count_strangers, distinct_speakers
from hubert_lightning.errors import UserError
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.pipeline.evaluations import Probe
from hubert_lightning.pipeline.inputs import Input, open_input, open_inputs, renamed
from hubert_lightning.pipeline.recipe import FIT_SECTIONS
from hubert_lightning.pipeline.training_plan import plan_training
from hubert_lightning.runs.usage import Lengths
from hubert_lightning.settings.classes import import_named
from hubert_lightning.settings.reading import find_settings, merged, read_settings

if TYPE_CHECKING:
    from hubert_lightning.pipeline.plan import Plan

# What a user's own preset need not repeat.
USUAL: dict[str, dict[str, Any]] = {
    "phones": {"task": "ctc-probe", "data": {"symbols": "phones"}},
    "asr": {"task": "ctc-probe", "data": {"fold_case": True, "drop_punctuation": True}},
    "speaker": {"task": "speaker-probe", "data": {}},
}
# Speech has about 12 phones a second, and each is written with a letter or two.
FEWEST_PHONES_A_SECOND, MOST_LETTERS_A_PHONE = 5, 2


def plan_probe(plan: "Plan", name: str, probe: Probe, held_out: list[Input]) -> None:
    """Its own validation audio is left out of its training, and not of the rounds', which learn no labels."""
    preparation = replace(plan.preparation, video=probe_sees(plan, probe))
    valid = open_input(f"{name}-valid", probe.valid, preparation) if probe.valid else plan.valid
    if probe.train:
        train = open_inputs(f"{name}-train", listed(probe.train), preparation, Sampling())
        train = plan.apart(train, [valid], preparation, name)
    elif probe.valid or any(each.leaks for each in plan.train):
        own_copies = [renamed(each, f"{name}-{each.name}") for each in plan.whole_train]
        train = plan.apart(own_copies, [valid, *held_out], plan.preparation, name)
    else:
        train = plan.train
    *train, valid = plan.prepare_new(f"{name}.prepare", [*train, valid])
    require_labels(probe, train, valid)
    start = probe.model.get("init_from", plan.models.last)
    fit = fit_settings(probe, plan.free_settings() | {"model": {}}, start)
    data = {} if probe.train else {"sampling": asdict(plan.recipe.sampling)}
    stage = plan_training(plan, name, f"{name}.train", fit, train, valid, data, probe.place)
    stage.settings["valid"] = valid.fingerprint  # it chooses the weights that are kept
    stage.facts.update(probe=probe.task, probed=start or "untrained")
    if lexicon := fit["data"].get("lexicon"):
        stage.settings["data"]["lexicon"] = Lexicon(Path(lexicon)).fingerprint


def probe_sees(plan: "Plan", probe: Probe) -> bool:
    if start := probe.model.get("init_from", plan.models.last):
        shape = plan.models.find_encoder(start)[1]
    else:
        shape = EncoderConfig(frontend=probe.model.get("encoder", {}).get("frontend", "waveform"))
    return shape.input_spec.sees and probe.model.get("streams") != "audio"


def fit_settings(probe: Probe, whole_run: dict[str, Any], start: str | None) -> dict[str, Any]:
    """The preset's, then those for the whole run, and then its own."""
    path = find_settings(probe.preset, ["probes"])
    preset = read_settings(path).get(probe.task)
    if not isinstance(preset, dict):
        raise UserError(f"{path} has no settings under `{probe.task}`. Add them, or choose another preset.")
    own = {section: getattr(probe, section) for section in FIT_SECTIONS}
    fit = merged(USUAL[probe.task], preset, whole_run, own, {"model": {"init_from": start}})
    if lexicon := probe.lexicon or fit["data"].get("lexicon"):
        if probe.task != "phones":
            raise UserError(f"A lexicon is for the task phones, and {probe.place} is for {probe.task}. Leave it out.")
        fit["data"]["lexicon"] = str(Path(lexicon).absolute())
    import_named(fit, path.parent)
    return fit


def require_labels(probe: Probe, train: list[Input], valid: Input) -> None:
    if probe.task == "speaker":
        known = distinct_speakers(speaker for each in train for speaker in each.speakers())
        count_strangers(valid.speakers(), set(known), "the validation audio")
    elif lacking := [each.name for each in (*train, valid) if not each.has_transcripts]:
        raise UserError(f"A probe for {probe.task} needs transcripts, and the {lacking[0]} audio has none. Add them.")


def require_phones_not_words(corpus: Lengths, name: str) -> None:
    """Or each word would pass for a phone, and the error rate would mean nothing."""
    symbols = letters = seconds = 0.0
    for text, num_samples in zip(corpus.texts(), corpus.num_samples.tolist(), strict=True):
        if text:
            symbols += len(text.split())
            letters += sum(map(str.isalpha, re.sub(r"_[BEIS]\b", "", text)))
            seconds += num_samples / SAMPLE_RATE
    if symbols < FEWEST_PHONES_A_SECOND * seconds and letters > MOST_LETTERS_A_PHONE * symbols:
        raise UserError(
            f"The transcripts of the {name} audio are words, and this probe learns phones. Give a lexicon, as "
            "--lexicon or a recipe's `lexicon`, or transcripts of phones with spaces between them."
        )
