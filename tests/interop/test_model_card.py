"""The card of a run's model, and the choice of its codebook."""

import json
import os
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import yaml
from card_helpers import all_bytes, run_card
from huggingface_hub import ModelCard
from inference_helpers import write_manifest
from loopback_hub import NAME, serving
from markdown_it import MarkdownIt
from probe_helpers import write_speech
from support import TINY_RECIPE, assert_same_weights, hubert, refusal

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.publish.markdown import quoted, table
from hubert_lightning.runs.scores import results
from hubert_lightning.runs.stages import Run
from hubert_lightning.settings.reading import merged

MARKUP = "<img src=x> | [a](b) `c` *d* www.example.com"
FINETUNE = {"preset": "small-ctc", "trainer": {"max_steps": 1}, "data": {"batch_seconds": 2, "pack_seconds": 2}}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A run of two rounds and a recogniser. All that is private has `secret` in it."""
    home = tmp_path_factory.mktemp("secret-project")
    for seed, (split, count) in enumerate((("train", 9), ("valid", 3))):
        lines = write_speech(home, f"secret-take-{split}", count, seed).read_text().splitlines()[1:]
        rows = [
            (*line.split("\t")[:2], "secret-speaker", ("no", "en-GB", MARKUP)[n % 3]) for n, line in enumerate(lines)
        ]
        write_manifest(home / f"{split}.tsv", rows, "path text speaker language")
    recipe = {
        "data": {"batch_seconds": 2, "pack_seconds": 2, "crop_seconds": 1, "min_seconds": 0},
        "trainer": {"max_steps": 2, "wandb": {"entity": "secret-entity"}},
        "scored": {"final": {"features": "round2", "layer": 2, "clusters": 5}},
        "finetune": FINETUNE,
        "score": {"source": str(home / "valid.tsv")},
        "abx": {"context": "any", "units": "final"},
        "probe": {"asr": FINETUNE | {"preset": "quick", "valid": str(write_speech(home, "secret-probed", 1, 2))}},
    }
    (home / "[my] <b>recipe.yaml").write_text(yaml.safe_dump(merged(TINY_RECIPE, recipe), sort_keys=False))
    sources = ["--train", home / "train.tsv", "--valid", home / "valid.tsv", "--phones", home / "secret-take-valid.ctm"]
    with (
        mock.patch("hubert_lightning.report.report.report"),  # it would take longer than the training
        mock.patch("socket.gethostname", return_value="secret-host"),
        mock.patch.dict(os.environ, USER="secret-user", LOGNAME="secret-user"),
    ):
        hubert("run", home / "[my] <b>recipe.yaml", *sources, "--out", home / "run")
        yield home


def card_of(model, folder, *options):
    hubert("export", model, folder, *options)
    return ModelCard.load(folder / "README.md")


def rows_of(card, first_cell):
    return [line for line in card.text.splitlines() if line.startswith(f"| {first_cell} |")]


def test_a_runs_card_gives_its_recipe_hours_languages_and_scores(home, tmp_path):
    card = card_of(home / "run", tmp_path / "out", "--codebook=auto")
    assert card.data.to_dict() == {
        "library_name": "transformers",
        "pipeline_tag": "automatic-speech-recognition",
        "language": ["en", "no"],
        "tags": ["speech", "hubert-lightning"],
    }
    seconds, scores = Corpus(home / "run/corpus/train").header["seconds"], results(Run.open(home / "run"))
    scores = {row["units"]: row for row in scores}
    trained, validated, units, abx, probe = rows_of(card, "`round2`")
    assert f"| 6 units of layer 1 of `round1` | {seconds:.1f} s | " in trained and "| 2 of 2 s |" in trained
    assert f"`en-GB` ({seconds / 3:.1f} s)" in trained and "Masked accuracy" in validated
    assert f"| 5 units of layer 2 | PNMI {scores['final']['pnmi']:.3f}," in units
    assert f"`abx` of 5 units of layer 2 | ABX within {scores['abx']['abx_within']:.2f}" in abx
    assert f"`probe-asr`, on other audio, at its best learning rate | WER {scores['probe-asr']['wer']:.1%}" in probe
    last, scored = rows_of(card, "This model")
    assert f"on 3 utterances, with no language model | WER {scores['finetune']['wer']:.1%}," in last
    assert "`score`, on other audio" in scored and f"CER {scores['score']['cer']:.1%}" in scored
    assert isinstance(run_card(tmp_path / "out")["text"], str)
    # A probe's head is not exported, so its scores are not given as the model's.
    assert card_of(home / "run/probe-asr", tmp_path / "a").text == card_of(home / "run/round2", tmp_path / "b").text


def test_users_text_stays_text(home, tmp_path):
    page = MarkdownIt("commonmark").enable("table").render(card_of(home / "run/round1", tmp_path / "out").text)
    assert "[my] &lt;b&gt;recipe" in page and "&lt;img src=x&gt; | [a](b) `c` *d* www.example.com" in page
    assert not re.search("<(img|a|b|em)[ >]", page)
    for text in ("a\\|b", "one\n\n# two", "__init__", "_a_ b", "&amp;"):
        cell = MarkdownIt("commonmark").enable("table").parse(table([{"Name": quoted(text)}]))[-5]
        assert "".join(each.content for each in cell.children) == " ".join(text.split())


@pytest.mark.parametrize("form", ["native", "transformers"])
@pytest.mark.parametrize("model", ["run", "run/round2", "run/finetune/checkpoints/step-0000001.ckpt"])
def test_nothing_private_is_published(home, tmp_path, model, form):
    codebook = home / "run/final/units/codebook.safetensors"
    hubert("export", home / model, tmp_path / "out", "--format", form, "--codebook", codebook)
    published = all_bytes(tmp_path / "out")
    transcripts = [entry["text"] for entry in Corpus(home / "run/corpus/valid").metadata()]
    for private in ("secret", *transcripts, str(home.parent), "model.ckpt", "corpus/", Run.open(home / "run").group):
        assert private.encode() not in published, private


def test_the_codebook_is_the_one_fitted_to_the_model_or_to_a_recognisers_start(home, tmp_path):
    run = home / "run"
    for model, units, is_shared in (
        ("round1", "round2", True),
        ("round2", "final", True),
        ("finetune", "final", False),
    ):
        card = card_of(run / model, tmp_path / model, "--codebook=auto")
        books = (tmp_path / model, run / units / "units/codebook.safetensors")
        assert len({hubert("units", each, run / "corpus/valid").out for each in books}) == 1
        stored = safetensors.torch.load_file(tmp_path / model / "codebook.safetensors")
        assert (list(stored) == ["centroids"]) == is_shared == ("do not fit the features of this" not in card.text)
    assert "finetune" not in (tmp_path / "round2/README.md").read_text()
    assert run_card(tmp_path / "round2")["features"].shape == (49, 32)


def test_a_checkpoint_tells_only_what_can_be_proved(home, tmp_path):
    lone = shutil.copy(home / "run/round2/model.ckpt", tmp_path / "lone.ckpt")
    shutil.copytree(home / "run/corpus/valid", tmp_path / "corpus/train")  # another corpus, where its own was
    card = card_of(lone, tmp_path / "out")
    assert "| Masked prediction | Random weights | 6 units | 2 of 2 s | `adam` |" in card.text
    assert card.data.language is None and card.data.license is None and card.data.base_model is None
    assert "recipe" not in card.text and "No scores were known" in card.text
    assert "finds no codebook" in refusal("export", lone, tmp_path / "other", "--codebook=auto")

    outdated = shutil.copytree(home / "run", tmp_path / "outdated")
    shutil.copy(outdated / "round2/model.ckpt", outdated / "round1/model.ckpt")
    assert "round2.train is outdated" in hubert("export", outdated / "round2", tmp_path / "stale").err
    assert "round1" not in (tmp_path / "stale/README.md").read_text()


def test_fine_tuning_from_a_run_or_the_hub_is_the_same_and_the_card_says_which(home, tmp_path):
    hubert("export", home / "run/round2", tmp_path / "start", "--format=native", "--name", NAME)
    audio = ["--train", home / "run/corpus/train", "--valid", home / "run/corpus/valid"]
    options = [*audio, "--preset=small-ctc", "--trainer.max_steps=1", "--data.batch_seconds=2", "--data.pack_seconds=2"]
    taught = ["--rounds.round1.targets.layer=1", "--rounds.round1.targets.clusters=4", "--data.min_seconds=0"]
    with serving(tmp_path / "start", tmp_path / "cache"):
        features = run_card(tmp_path / "start", home=tmp_path)["features"]
        hubert("finetune", home / "run/round2", *options, "--out", tmp_path / "of-run")
        hubert("finetune", NAME, *options, "--out", tmp_path / "of-hub")
        hubert("run", "continue", "--teacher", NAME, *audio, "--out", tmp_path / "next", "--dry-run", *taught)
    assert features.shape == (49, 32)
    assert_same_weights(tmp_path / "of-run/finetune/model.ckpt", tmp_path / "of-hub/finetune/model.ckpt")

    card = card_of(tmp_path / "of-hub", tmp_path / "a")
    assert card.data.base_model == [NAME] and not rows_of(card, "`round2`")
    card = card_of(tmp_path / "of-run", tmp_path / "b", "--codebook=auto")
    assert card.data.base_model is None and rows_of(card, "`round1`") and "5 units of layer 2" in card.text
    assert b"secret" not in all_bytes(tmp_path / "b")


@pytest.mark.parametrize(("targets", "units", "teacher"), [("round2", 6, "round1"), ("final", 5, "round2")])
def test_an_arms_card_follows_its_targets_into_the_run_that_lent_them(home, tmp_path, targets, units, teacher):
    """A round lends its labels, and scored units their codebook."""
    lender, arm = shutil.copytree(home / "run", tmp_path / "secret-lender"), tmp_path / "arm"
    recipe = {"data": {"batch_seconds": 2, "pack_seconds": 2, "min_seconds": 0}, "trainer": {"max_steps": 1}}
    recipe = merged(TINY_RECIPE, recipe) | {"rounds": {"round1": {"targets": str(lender / targets)}}}
    if targets == "round2":
        recipe["scored"] = {"final": {"features": "round1", "layer": 1, "clusters": 3}}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(recipe))
    hubert("run", tmp_path / "mine.yaml", "--out", arm)
    if targets == "round2":
        assert hubert("export", arm, tmp_path / "units", "--codebook=auto", "--json").json["units"] == 3
    else:
        assert "targets would not fit" in refusal("export", arm, tmp_path / "units", "--codebook=auto")
    card = card_of(arm, tmp_path / "out")
    (row,) = rows_of(card, "`round1` (run 2)")
    assert re.search(rf"Random weights \| {units} units of layer \d of `{teacher}` \(run 1\) \| [\d.]+ s", row)
    assert "8 units of `mfcc` features" in rows_of(card, "`round1` (run 1)")[0]
    assert b"secret" not in all_bytes(tmp_path / "out")

    shutil.copy(lender / "finetune/model.ckpt", lender / "round1/model.ckpt")  # as if it had been trained again
    assert "run 1" not in card_of(arm, tmp_path / "stale").text
    shutil.rmtree(lender)
    assert f"| `round1` | Masked prediction | Random weights | {units} units" in card_of(arm, tmp_path / "alone").text


def test_a_decoders_card_gives_the_beam_of_its_score_and_the_units_of_its_start(home, tmp_path):
    audio = ["--train", home / "run/corpus/train", "--valid", home / "run/corpus/valid", "--out", tmp_path / "run"]
    shape = "--model.decoder={layers: 1, width: 16, heads: 2, ffn_width: 16}"
    sizes = ["--trainer.max_steps=1", "--data.batch_seconds=2", "--data.pack_seconds=2"]
    hubert("finetune", home / "run/round2", *audio, "--preset=auto-decoder", shape, *sizes)
    card = card_of(tmp_path / "run", tmp_path / "out", "--codebook=auto")
    assert card.data.pipeline_tag == "automatic-speech-recognition" and "A 1-layer attention decoder" in card.text
    assert "| Attention decoder | `round2` |" in rows_of(card, "`finetune`")[0]
    assert "with a beam of 1, with no language model | WER" in rows_of(card, "This model")[0]
    assert "5 units of layer 2 of this model" in card.text  # the preset keeps the encoder frozen


def test_a_run_of_the_first_release_is_exported(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/format-1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    expected, card = (
        json.loads(Path("expected.json").read_text()),
        card_of("run", Path("out"), "--format=native", "--codebook=auto"),
    )
    assert hubert("transcribe", "out", "valid0.flac", "--precision=fp32").out == expected["text"]
    assert hubert("units", "out", "valid0.flac", "--precision=fp32").out == expected["units"]
    assert f"| {Corpus('run/corpus/train').header['seconds']:.1f} s |" in rows_of(card, "`round1`")[0]
    assert "WER" in rows_of(card, "This model")[0]
