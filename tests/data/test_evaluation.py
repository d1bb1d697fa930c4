"""No setting of training's changes what validation sees, or how its loss is weighed."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same_weights, fit_arguments, hubert, refusal, write_labels

from hubert_lightning.corpus.mixture import Sampling
from hubert_lightning.data.evaluation import Evaluation
from hubert_lightning.data.noise import Noise
from hubert_lightning.data.shuffled import FrameData
from hubert_lightning.data.transcripts import TranscriptData
from hubert_lightning.data.units import UnitData
from hubert_lightning.frames import count_frames
from hubert_lightning.models.clip import InputSpec
from hubert_lightning.prepare.prepare import prepare
from hubert_lightning.tasks.stored import default_settings
from hubert_lightning.training.logged import read_metrics

BOTH = InputSpec(25, hears=True, sees=True)
SHORT = Evaluation(crop_seconds=0.8, mask_probability=0.4, mask_span=3)
BABBLE = {"in_evaluation": True, "sounds": 2, "partial": True}
OF_TRAINING = {
    "batch_seconds": 8,
    "pack_seconds": 0.5,
    "crop_seconds": 0.4,
    "min_seconds": 0.5,
    "mask_probability": 0.2,
    "mask_span": 2,
    "video_mask_probability": 0.9,
    "video_mask_span": 2,
    "both_probability": 0,
    "audio_probability": 1,
    "seed": 7,
    "sampling": Sampling(by="language"),
    "noise": Noise(probability=1, snr_spread_db=9, **BABBLE),
    "overlap": Noise(probability=1),
    "workers": 2,
    "packs_at_once": 3,
}
OF_EVALUATION = {"evaluation", "symbols", "fold_case", "drop_punctuation"}


@pytest.fixture(scope="module")
def labelled(talking, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    corpus = prepare(talking / "valid.tsv", folder / "corpus", workers=1)
    units = list(map(np.arange, count_frames(corpus.num_samples)))
    labels = write_labels(folder / "labels", corpus.location, units, 48)
    return {"train": corpus.location, "train_labels": labels, "valid": corpus.location, "valid_labels": labels}


def seen(data):
    """All of validation as one batch."""
    data.serve(BOTH)
    packs = data.evaluation_packs("valid")
    batch = data.evaluation_batch("valid", packs, *range(len(packs)))
    pack = batch.pack
    return {"audio": pack.audio, "masked": pack.masked.index, "targets": batch.targets, "lips": pack.mouths.pixels}


@pytest.mark.parametrize("kind", ["features", "inputs", "transcripts"])
def test_no_training_setting_changes_what_validation_sees(labelled, kind):
    made, settings = UnitData, labelled | {"evaluation": SHORT, "masking": kind}
    if kind == "transcripts":
        made, settings = TranscriptData, {name: labelled[name] for name in ("train", "valid")}
    settings |= {"batch_seconds": 4, "pack_seconds": 4, "noise": Noise(**BABBLE)}
    names = {name for name in default_settings(made) if not name.startswith(("train", "valid", "test", "masking"))}
    expected = seen(made(**settings))
    for name in names - OF_EVALUATION:  # a new setting must join one of the two lists
        found = seen(made(**settings | {name: OF_TRAINING[name]}))
        torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=name)


def test_masks_on_the_inputs_hide_the_same_frames_in_both_streams(labelled):
    features, inputs = (seen(UnitData(**labelled, evaluation=SHORT, masking=each)) for each in ("features", "inputs"))
    assert all(features[name].equal(inputs[name]) for name in ("audio", "masked", "targets"))
    data = UnitData(**labelled, evaluation=Evaluation(mask_probability=0.4, mask_span=3), masking="inputs")
    found = seen(data)
    stored = np.concatenate([each.video for each in data.corpora["valid"][0].read(range(4), video=True)])
    swapped = (found["lips"].numpy() != stored[:, 4:-4, 4:-4]).any((1, 2))
    assert np.flatnonzero(swapped).tolist() == found["masked"].tolist()


def test_evaluation_follows_its_own_settings_and_memory_is_tried_for_them(labelled):
    short, whole = seen(UnitData(**labelled, evaluation=SHORT)), seen(UnitData(**labelled))
    assert (short["targets"].numel(), whole["targets"].numel()) == (4 * 20, 4 * 24)
    assert len(short["masked"]) / 80 < 0.45 < len(whole["masked"]) / 96
    data = UnitData(**labelled, batch_seconds=0.4, pack_seconds=0.4)
    data.serve(BOTH)
    assert data.sizes.largest_room("valid", 2) == (48, 2, 24)
    assert pickle.loads(pickle.dumps(data)).has_fixed_evaluation


def test_the_noise_that_steers_an_autoencoder_is_still_the_packs(labelled):
    data = FrameData(valid=labelled["valid"], noise=Noise(**BABBLE))
    clips, numbers = data.clips(data.corpora["valid"][0], range(4))[0], np.arange(4)
    expected = Noise(**BABBLE).add(clips, numbers, data.corpora["valid"][0], False, np.random.default_rng(1))
    found = data.augment(clips, "valid", 0, numbers, np.random.default_rng(1))
    assert all(each.audio.equal(other.audio) for each, other in zip(found, expected, strict=True))


def validations(folder):
    return [row for row in read_metrics(folder) if "valid/loss" in row]


def test_the_validation_loss_is_the_deepest_heads_masked_cross_entropy(tones, tmp_path):
    objective = {"layers": [1, 2], "masked_weight": 0.5, "unmasked_weight": 2, "penalty_weight": 50}
    hubert(*fit_arguments(tones, tmp_path, {"model": {"objective": objective}, "trainer": {"max_steps": 1}}))
    (row,) = validations(tmp_path)
    assert row["valid/loss"] == pytest.approx(row["valid/masked_loss_2"]) != row["valid/masked_loss"]
    again = ["validate", f"--ckpt_path={tmp_path}", *(f"--data.{name}={tones[name]}" for name in tones)]
    scores = hubert(*again, "--data.pack_seconds=1", "--data.packs_at_once=2", "--trainer.precision=32-true", "--json")
    assert scores.json["valid/loss"] == pytest.approx(row["valid/loss"], rel=1e-5)
    assert "training loss alone" in refusal(*again, "--model.objective.penalty_weight=0")
    assert "which has data.evaluation" in refusal(*again, "--data.mask_span=2")
    assert "mask_probability above 0" in refusal(*again, "--data.evaluation.mask_probability=0")


def test_a_model_is_not_judged_to_have_failed_by_masks_that_it_has_never_met(tones, tmp_path):
    everything = {"evaluation": {"mask_probability": 40, "mask_span": 200}}  # no frame is left to go by
    settings = {"data": everything | {"batch_seconds": 4}, "trainer": {"max_steps": 100, "log_every_n_steps": 20}}
    hubert(*fit_arguments(tones, tmp_path, settings))
    (row,) = validations(tmp_path)
    assert row["valid/predicted_entropy_bits"] < 0.5
    assert row["valid/masked_accuracy"] < row["valid/commonest_unit_accuracy"] + 0.01


def test_training_that_an_earlier_release_began_validates_as_it_did_however_often_it_stops(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/format-1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    released = validations(Path("run/round1"))[-1]
    Path("run/round1/model.ckpt").rename("released.ckpt")
    Path("run/round1/checkpoints/step-0000004.ckpt").unlink()
    command = ["run", "recipe.yaml", "--train", "train.tsv", "--valid", "valid.tsv", "--out", "run", "--dry-run"]
    hubert(*command, "--data.evaluation.mask_span=2")
    for changes in ({"checkpoints": {"every_steps": 1, "keep": 9}}, {}):
        call = json.loads(Path("run/run.json").read_text())["stages"][4]["calls"][0]
        call["trainer"] |= changes
        with monkeypatch.context() as patch:
            patch.chdir("run")
            assert "goes on validating as that release did" in hubert("fit", f"--config={json.dumps(call)}").err
        found = validations(Path("run/round1"))[-1]
        assert {name: found[name] for name in released} == pytest.approx(released, rel=1e-3)
        assert_same_weights("released.ckpt", "run/round1/model.ckpt", tolerance=1e-4)
        assert not json.loads(Path("run/round1/data.json").read_text())["has_fixed_evaluation"]
        for name in ("model.ckpt", "checkpoints/step-0000004.ckpt"):  # the next attempt starts from this release's
            Path("run/round1", name).unlink()


def test_training_that_this_release_began_keeps_its_own_masks_when_it_continues(tones, tmp_path):
    command = fit_arguments(tones, tmp_path, {"trainer": {"max_steps": 2, "checkpoints": {"every_steps": 1}}})
    hubert(*command)
    for name in ("model.ckpt", "checkpoints/step-0000002.ckpt"):
        (tmp_path / name).unlink()
    assert "evaluation.mask_span=10" in refusal(*command, "--data.evaluation.mask_span=3")
    hubert(*command)
    first, second = validations(tmp_path)
    assert first == second
