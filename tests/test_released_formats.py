"""released/format-1.zip is a run on tones, with its sources and some outputs, as release 0.1.0 wrote them."""

import json
import shutil
from pathlib import Path

import pytest
import soundfile
import torch
from support import assert_same_weights, hubert, refusal

import hubert_lightning


@pytest.fixture
def expected(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "released/format-1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def test_models_codebooks_and_shards_give_the_same_results(expected):
    audio = torch.from_numpy(soundfile.read("valid0.flac", dtype="float32")[0])
    torch.testing.assert_close(hubert_lightning.load("run").features([audio])[0], torch.tensor(expected["features"]))
    assert hubert("transcribe", "run", "valid0.flac", "--precision=fp32").out == expected["text"]
    codebook = "run/final/units/codebook.safetensors"
    assert hubert("units", codebook, "valid0.flac", "--precision=fp32").out == expected["units"]
    for shards in ("run/corpus/train", "run/round1/units/labels/train"):
        assert hubert("info", shards, "--verify", "--json").json["utterances"] == 4


@pytest.mark.parametrize("stage", ["round1", "finetune"])
def test_an_interrupted_run_continues_to_the_same_weights(expected, stage):
    Path(f"run/{stage}/model.ckpt").rename("released.ckpt")
    Path(f"run/{stage}/checkpoints/step-0000004.ckpt").unlink()
    result = hubert("run", "recipe.yaml", "--train", "train.tsv", "--valid", "valid.tsv", "--out", "run")
    assert "Continuing from step 2" in result.err
    assert_same_weights("released.ckpt", f"run/{stage}/model.ckpt", tolerance=1e-4)


@pytest.mark.parametrize("change", ["model.optimizer=muon", "data.noise.probability=0.5"])
def test_a_setting_that_is_newer_than_the_run_cannot_change(expected, change):
    planned, name = Path("run/run.json").read_text(), change.partition("=")[0]
    sources = ["--train", "train.tsv", "--valid", "valid.tsv", "--out", "run"]
    assert name in refusal("run", "recipe.yaml", *sources, f"--{change}")
    assert Path("run/run.json").read_text() == planned
    data = {"train": "run/corpus/train", "train_labels": "run/round1/units/labels/train"}
    arguments = ["fit", "--ckpt_path=run/round1/checkpoints/step-0000002.ckpt", "--trainer.max_steps=4"]
    Path("run/round1/model.ckpt").unlink()
    assert name in refusal(
        *arguments, f"--data={json.dumps(data)}", "--trainer.default_root_dir=run/round1", f"--{change}"
    )


@pytest.fixture
def half_finished(tmp_path, monkeypatch):
    """The command that release 0.3.0 was running when SIGTERM came, in the middle of its second round."""
    shutil.unpack_archive(Path(__file__).parent / "released/half-finished-0.3.0.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return ["run", "recipe.yaml", "--train", "train.tsv", "--valid", "valid.tsv", "--out", "run", "--json"]


def test_a_half_finished_run_opens_and_finishes(half_finished):
    states = {row["stage"]: row["state"] for row in hubert("status", "run", "--json").json}
    assert (states["round2.label"], states["round2.train"], states["finetune"]) == ("done", "stopped", "waiting")
    result = hubert(*half_finished)
    assert "Continuing from step 3" in result.err and "] round1." not in result.err
    assert [row["units"] for row in result.json] == ["round1", "round2", "final", "finetune"]
    assert_same_weights("round2.ckpt", "run/round2/model.ckpt", tolerance=1e-4)  # as 0.3.0 ends when left alone
    assert {row["state"] for row in hubert("status", "run", "--json").json} == {"done"}


def test_a_released_run_knows_its_audio_and_its_inputs(half_finished):
    original = Path("train3.flac").read_bytes()
    Path("train3.flac").write_bytes(original[:-200] + bytes(200))
    assert "train3.flac has the same name and size, but other contents" in refusal(*half_finished)
    Path("train3.flac").write_bytes(original)
    shutil.rmtree("run/round1")
    result = hubert(*half_finished, "--rounds.round1.trainer.max_steps=5", "--finetune.trainer.max_steps=1")
    assert "round2.cluster was made from another round1/model.ckpt" in result.err and "Continuing" not in result.err
    assert Path("run/set-aside/1/round2/checkpoints/step-0000003.ckpt").exists()
