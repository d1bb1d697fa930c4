import json
import multiprocessing
from itertools import groupby

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_weights, hubert, hubert_process, refusal, spy, weights

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.data.shuffled import FrameData
from hubert_lightning.models.autoencoder import input_frames
from hubert_lightning.models.splicing import splice
from hubert_lightning.report.curves import read_curves
from hubert_lightning.settings.reading import merged
from hubert_lightning.training.checkpoints import saved_checkpoints
from hubert_lightning.training.plateau import Plateau

EPOCH = 10


def arguments(tones, folder, *changes):
    """Three epochs of pre-training. The rate then decays after every epoch, and the rule ends it before step 400."""
    config = {
        "task": "autoencoder",
        "model": {
            "encoder": {"input_context": 2, "width": 32, "bottleneck": 12},
            "pretraining": {"gaussian_rate": 0.01, "bernoulli_rate": 0.2},
            "schedule": {"hold_epochs": 1, "decay": 0.5, "decay_below": 1, "stop_below": 0.02},
        },
        "data": {"train": tones["train"], "valid": tones["valid"], "epoch_steps": EPOCH}
        | {"batch_seconds": 0.4, "pack_seconds": 0.2, "pool_seconds": 2},
        "trainer": {"default_root_dir": str(folder), "max_steps": 400, "precision": "32-true", "log_every_n_steps": 5},
    }
    return ["fit", f"--config={json.dumps(merged(config, *changes))}"]


@pytest.fixture(scope="module")
def undisturbed(tones, tmp_path_factory):
    folder = tmp_path_factory.mktemp("autoencoder")
    hubert(*arguments(tones, folder, {"trainer": {"checkpoints": {"milestone_steps": EPOCH}}}))
    return folder


def test_each_machine_is_trained_alone_and_then_the_error_steers(undisturbed):
    saved = {step: weights(path) for step, path in saved_checkpoints(undisturbed).items()}
    for step, expected in {20: [1], 30: [2], 40: [0, 1, 2]}.items():
        names = [f"network.encoder.layers.{number}.weight" for number in range(3)]
        assert [n for n, name in enumerate(names) if not saved[step][name].equal(saved[step - 10][name])] == expected
    curves = read_curves(undisturbed)
    rates = [rate for rate, _ in groupby(curves["train/learning_rate"].values())]
    assert rates[:5] == pytest.approx([0.01, 0.2, 0.09, 0.045, 0.0225])
    errors = np.array([error for step, error in curves["valid/loss"].items() if step >= 30])
    falls = 1 - errors[1:] / errors[:-1]
    assert falls[-1] < 0.02 <= falls[1:-1].min() and max(saved) == max(curves["valid/loss"]) < 400


def test_pretraining_lowers_the_error_that_back_propagation_starts_from(tones, undisturbed, tmp_path):
    cold = {"model": {"pretraining": {"epochs": 0}, "learning_rate": 1e-9}, "trainer": {"max_steps": 1}}
    hubert(*arguments(tones, tmp_path, cold))
    assert read_curves(undisturbed)["valid/loss"][30] < 0.8 * read_curves(tmp_path)["valid/loss"][1]


def test_interruptions_in_every_phase_change_nothing(tones, undisturbed, tmp_path):
    last, others = max(saved_checkpoints(undisturbed)), set(multiprocessing.active_children())
    for step in (13, 30, 50, last):  # in a machine, as the decoder is made, as the rate decays, and as the rule ends it
        stop = {"trainer": {"callbacks": [spy("Interrupt", step=step - 1, name="SIGTERM")]}}
        hubert(*arguments(tones, tmp_path, stop, {"data": {"workers": int(step == 30)}}), fails=True)
        assert set(multiprocessing.active_children()) <= others
        assert max(saved_checkpoints(tmp_path)) == step and not (tmp_path / "model.ckpt").exists()
    hubert(*arguments(tones, tmp_path))
    assert_same_weights(tmp_path / "model.ckpt", undisturbed / "model.ckpt")
    assert read_curves(tmp_path)["valid/loss"] == read_curves(undisturbed)["valid/loss"]
    assert "data.valid=" in refusal(*arguments(tones, tmp_path, {"data": {"valid": tones["train"]}}))


def test_two_ranks_train_the_same_model(tones, undisturbed, tmp_path):
    hubert_process(*arguments(tones, tmp_path, {"trainer": {"devices": 2}}))
    assert_same_weights(tmp_path / "model.ckpt", undisturbed / "model.ckpt", tolerance=1e-4)


def test_the_finished_model_is_validated_and_described_and_is_no_hubert(tones, undisturbed, tmp_path):
    hubert(
        "validate",
        "--ckpt_path",
        undisturbed,
        "--data.valid",
        tones["valid"],
        f"--trainer.default_root_dir={tmp_path}",
        "--trainer.precision=32-true",
    )
    (error,) = read_curves(tmp_path)["valid/loss"].values()
    assert error == pytest.approx(list(read_curves(undisturbed)["valid/loss"].values())[-1])
    assert hubert("info", undisturbed, "--json").json["kind"] == "autoencoder"
    assert "is a bottleneck autoencoder" in refusal(
        "export", undisturbed, tmp_path / "exported", "--format=transformers"
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"data": {"valid": None}}, "Give data.valid"),
        ({"trainer": {"max_steps": 30}}, "Pre-training alone takes 30 updates"),
        ({"model": {"encoder": {"output_context": 3}}}, "output_context must be"),
    ],
)
def test_settings_that_cannot_work_are_refused(tones, tmp_path, change, words):
    assert words in refusal(*arguments(tones, tmp_path, change))


def test_packs_are_spliced_frames_of_every_corpus_in_any_order_of_reading(tones):
    data = FrameData(train=[tones["train"], tones["valid"]], batch_seconds=0.2, pack_seconds=0.2, pool_seconds=3)
    read, numbers = data.training_packs(), [0, 1, 2, 3, 12, 181]
    packs = [read(number).spliced(2) for number in numbers]
    assert all(data.training_packs()(n).spliced(2).equal(pack) for n, pack in zip(numbers, packs, strict=True))
    examples, found = torch.cat(packs), []
    for corpus in map(Corpus, (tones["train"], tones["valid"])):
        values, frames = input_frames([torch.from_numpy(each.audio) for each in corpus.read(range(len(corpus)))])
        found.append(torch.cdist(examples, splice(values, frames.neighbours(2))).amin(1) < 0.05)
    assert found[0].any() and found[1].any() and (found[0] | found[1]).all()
    assert len(torch.cat([packs[0], packs[4]]).unique(dim=0)) == 40  # one pool gives both, and repeats no frame
    assert data.epoch_steps == pytest.approx(sum(each.header["seconds"] for each in data.corpora["train"]) / 0.2, 0.03)


def test_the_papers_rule():
    rule, errors = Plateau(hold_epochs=2), [1, 1.1, 0.9, 0.895, 0.8, 0.795, 0.7949]
    assert [rule.rate_share(errors[:n]) for n in range(1, 7)] == pytest.approx([1, 1, 1, 0.8, 0.8, 0.64])
    assert [rule.has_ended(errors[:n]) for n in range(1, 8)] == [False] * 6 + [True]
    assert rule.has_ended([*errors[:3], 0.91])


@given(st.lists(st.floats(0, 10), min_size=1, max_size=12), st.integers(0, 5))
def test_the_rate_never_rises_and_an_end_is_final(errors, hold):
    rule = Plateau(hold_epochs=hold)
    assert 0 < rule.rate_share(errors) <= rule.rate_share(errors[:-1]) <= 1
    assert rule.has_ended(errors) >= rule.has_ended(errors[:-1]) and not rule.has_ended(errors[: hold + 1])
