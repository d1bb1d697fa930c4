"""Each setting of a recipe reaches the stage that it is for, or is refused."""

import inspect
from dataclasses import fields
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import soundfile
import yaml
from run_helpers import quick_runs
from support import TINY_RECIPE, hubert, refusal

from hubert_lightning.corpus.mixture import Sampling
from hubert_lightning.pipeline import plan
from hubert_lightning.pipeline.recipe import AutoencoderTraining, Finetuning, Preparation, Units, read_recipe
from hubert_lightning.prepare.prepare import prepare
from hubert_lightning.settings.reading import merged, parse_overrides
from hubert_lightning.units.cluster import cluster

RECIPE = merged(TINY_RECIPE, {"autoencoder": {}, "finetune": {"preset": "small-ctc"}})
RECIPE["scored"] = {"x": {"features": "round2", "layer": 1}}
PLACES = {
    Units: {"scored.x": "x.cluster", "rounds.round2.targets": "round2.cluster"},
    Preparation: {"prepare": "prepare"},
    Finetuning: {"finetune": "finetune"},
    AutoencoderTraining: {"autoencoder": "autoencoder.train"},
    Sampling: {"sampling": "round1.cluster", "autoencoder.sampling": "autoencoder.train"},
}
# A value for each field that is not its default, and any settings that it needs beside it.
VALUES = {
    "features": ("gammatone", "layer=null"),
    "layer": (2,),
    "clusters": (7,),
    "sample": (1,),
    "standardize": ("true",),
    "iterations": (3,),
    "seed": (1,),
    "precision": ("fp32",),
    "lattice": ("2x3",),
    "radius": (2, "lattice=2x3"),
    "context": (2,),
    "quantizer": ("learned",),
    "task": ("unheard-of",),
    "workers": (3,),
    "language": ("fr",),
    "transcripts": ("false",),
    "max_seconds": (9,),
    "video": ("true",),
    "max_reject_share": (0.5,),
    "speech_only": ("true",),
    "preset": ("quick",),
    "train": ("other.tsv",),
    "valid": ("other.tsv",),
    "model": ("{learning_rate: 0.123}",),
    "data": ("{seed: 5}",),
    "trainer": ("{max_steps: 77}",),
    "sampling": ("{temperature: 3}",),
    "by": ("language", "temperature=2"),
    "temperature": (2,),
    "weights": ("[1, 3]",),
}
REFUSED = {"video": "No video was found", "transcripts": "needs transcripts", "speech_only": "has no effect"}
REFUSED |= {"quantizer": "learn", "task": "unheard-of"}  # test_online.py and test_seams.py give values that work
FREE = ("workers", "max_reject_share")  # they cannot change a corpus


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("settings"), np.random.default_rng(0)
    for name in ("one", "two", "valid", "other"):
        soundfile.write(folder / f"{name}.wav", rng.normal(0, 0.1, 40_000), 16000)
        (folder / f"{name}.tsv").write_text(f"path\ttext\tlanguage\n{name}.wav\ta b\t{name}\n")
    (folder / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
    return folder


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)
    with quick_runs():
        yield


@cache
def stages(*options, recipe="recipe.yaml"):
    settings = read_recipe(recipe, parse_overrides(list(options)))
    return {each.name: each for each in plan.Plan(settings, ["one.tsv", "two.tsv"], "valid.tsv", None, None, []).stages}


def dry_run(recipe, out, *train):
    return ["run", recipe, "--train", *(train or ["one.tsv"]), "--valid", "valid.tsv", "--out", out, "--dry-run"]


@pytest.mark.parametrize(
    ("place", "stage", "name"),
    [(*each, field.name) for kind, places in PLACES.items() for each in places.items() for field in fields(kind)],
)
def test_every_field_reaches_its_stage_and_is_guarded_or_is_refused(place, stage, name, tmp_path):
    value, *beside = VALUES[name]
    needed, option = [f"--{place}.{each}" for each in beside], f"--{place}.{name}={value}"
    if name in REFUSED:
        assert REFUSED[name] in refusal(*dry_run("recipe.yaml", tmp_path), option)
        return
    plain, changed = stages(*needed * (name != "features"))[stage], stages(*needed, option)[stage]
    assert changed.calls != plain.calls
    assert changed.inputs != plain.inputs or (changed.settings == plain.settings) == (name in FREE)


def test_the_stages_functions_take_every_field():
    for kind, function in (Units, cluster), (Preparation, prepare):
        assert {field.name for field in fields(kind)} <= set(inspect.signature(function).parameters)


def test_a_round_can_be_removed():
    left = stages("--rounds.round2=null", "--scored.final=null", recipe="base")
    assert [name for name in left if "." in name] == [
        f"round1.{end}" for end in ("cluster", "label", "evaluate", "train")
    ]
    assert "Add --scored.final=null" in refusal(*dry_run("base", "none"), "--rounds.round2=null")


def test_with_no_round_the_runs_settings_are_fine_tunings():
    recipe = read_recipe("finetune", {"trainer": {"max_steps": 5}})
    assert recipe.finetune.trainer == {"max_steps": 5}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("size:\nrounds: {a: {}}", "`size` is empty"),
        ("rounds: {a: {size: [base]}}", "`size` is ['base']"),
        ("size: recipe.yaml\nrounds: {a: {}}", "unknown setting"),
        ("size: small\nscored: {a: {}}", "has none"),
        ("trainer: {max_steps: 5}\nscored: {a: {}}", "trainer.max_steps has no effect"),
        ("prepare: {workers: 1}", "nothing to do"),
        ("size: visual\nprepare: {video: false}\nrounds: {a: {}}", "reads lips"),
        ("scored: {a: {like: b}}", "not a round"),
    ],
)
def test_a_recipe_that_could_not_do_what_it_says_is_refused(text, words, tmp_path):
    Path("odd.yaml").write_text(text)
    assert words in refusal(*dry_run("odd.yaml", tmp_path))


def test_settings_for_preparing_are_refused_if_nothing_is_prepared(tmp_path):
    for name in ("one", "valid"):
        hubert("prepare", f"{name}.tsv", tmp_path / name, "--workers=1")
    sources = ["--train", tmp_path / "one", "--valid", tmp_path / "valid", "--out", tmp_path / "run"]
    assert "prepare.max_seconds has no effect" in refusal("run", "base", *sources, "--prepare.max_seconds=9")
