import pytest
import torch
from support import assert_same_weights, fit_arguments, hubert, refusal, tone_corpus, weights, write_labels

import hubert_lightning
from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.tasks.masked_prediction import MaskedPrediction
from hubert_lightning.training.logged import read_metrics


@pytest.fixture(scope="module")
def trained(tones, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    hubert(*fit_arguments(tones, folder, {"trainer": {"checkpoints": {"every_steps": 2}}}))
    return folder


@pytest.mark.parametrize("shuffled", [False, True])
def test_masked_accuracy_beats_the_baseline_only_with_true_labels(tmp_path, shuffled):
    train, valid = (tone_corpus(tmp_path / str(seed), [40], seed, shuffled) for seed in (0, 1))
    data = dict(zip(("train", "train_labels", "valid", "valid_labels"), train + valid, strict=True))
    settings = {"model": {"encoder": {"frontend": "filterbank"}}, "data": {"batch_seconds": 4, "mask_probability": 0.3}}
    settings["data"]["evaluation"] = {"mask_probability": 0.3, "mask_span": 4}
    hubert(*fit_arguments(data, tmp_path / "fit", settings), "--trainer.max_steps=120")
    scores = read_metrics(tmp_path / "fit")[-1]
    margin = scores["valid/masked_accuracy"] - scores["valid/commonest_unit_accuracy"]
    assert margin < 0.03 if shuffled else margin > 0.3


@pytest.mark.parametrize("batch_seconds", [4, 16])
def test_validation_counts_updates_whatever_the_accumulation(tones, tmp_path, batch_seconds):
    settings = {"data": {"batch_seconds": batch_seconds}, "trainer": {"max_steps": 6, "val_check_interval": 2}}
    hubert(*fit_arguments(tones, tmp_path, settings))
    assert [row["trainer/global_step"] for row in read_metrics(tmp_path) if "valid/loss" in row] == [2, 4, 6]


def test_the_rate_rises_and_falls_and_the_gradient_is_clipped(tones, tmp_path):
    settings = {"model": {"learning_rate": 1e-3, "warmup_share": 0.2, "clip_norm": 0.01}, "data": {"batch_seconds": 4}}
    record = {"trainer": {"max_steps": 10, "callbacks": [{"class_path": "spies.Record"}]}}
    hubert(*fit_arguments(tones, tmp_path, settings, record))
    rows = [row for row in read_metrics(tmp_path) if "train/loss" in row]
    assert [1e3 * row["train/learning_rate"] for row in rows] == pytest.approx(
        [0.5, 1, *(n / 8 for n in range(8, 0, -1))]
    )
    assert rows[0]["train/gradient_norm"] > 1
    assert torch.nn.utils.get_total_norm(torch.load(tmp_path / "gradient.pt").values()).item() == pytest.approx(0.01)


def test_a_checkpoint_opens_from_python(trained):
    encoder, task = hubert_lightning.load(trained), MaskedPrediction.load_from_checkpoint(trained / "model.ckpt")
    torch.testing.assert_close(encoder.state_dict(), task.network.encoder.state_dict())
    assert [x.shape for x in encoder.features([torch.randn(16_000), torch.randn(400)], layer=1)] == [(49, 32), (1, 32)]


def test_the_saved_config_repeats_the_run(trained, tmp_path):
    hubert("fit", "--config", trained / "config.yaml", f"--trainer.default_root_dir={tmp_path}")
    assert_same_weights(tmp_path / "model.ckpt", trained / "model.ckpt")


def test_the_command_line_overrides_a_checkpoints_settings(trained, tones, tmp_path):
    data = [f"--data.{name}={value}" for name, value in tones.items()]
    start = trained / "checkpoints" / "step-0000002.ckpt"
    hubert(
        "fit",
        *data,
        "--ckpt_path",
        start,
        "--model.learning_rate=0",
        "--trainer.max_steps=3",
        f"--trainer.default_root_dir={tmp_path}",
    )
    assert_same_weights(tmp_path / "model.ckpt", start)


@pytest.mark.parametrize("num_units", [4, 8])
def test_starting_from_a_model_keeps_only_its_encoder(trained, tones, tmp_path, num_units):
    sequences = [each.units for each in LabelSet(tones["train_labels"]).read(range(24))]
    data = {
        "train": tones["train"],
        "train_labels": write_labels(tmp_path / "labels", tones["train"], sequences, num_units, "new"),
    }
    assert "another codebook" in refusal(
        *fit_arguments(data, tmp_path / "a"), "--ckpt_path", trained / "checkpoints" / "step-0000002.ckpt"
    )
    settings = {"model": {"init_from": str(trained), "learning_rate": 0}, "trainer": {"max_steps": 1}}
    assert "heads, optimiser and step are new" in hubert(*fit_arguments(data, tmp_path / "b", settings)).err
    before, after = weights(trained / "model.ckpt"), weights(tmp_path / "b" / "model.ckpt")
    assert all(torch.equal(before[name], after[name]) == ("encoder" in name) for name in before)
    assert len(after["network.heads.0.embeddings"]) == num_units


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("--model.speed=1", "model.speed"),
        ("--model.encoder.heads=5", "multiple of heads"),
        ("--data.batch_seconds=17", "batch_seconds=16"),
        ("--trainer.accumulate_grad_batches=2", "data.batch_seconds"),
        ("--trainer.devices=3", "2 or 4 devices"),
        ("--trainer.strategy=dpp", "dpp"),
        ("--trainer.max_time=00:01:00:00", "unfinished model"),
        ("--data.seed=-1", "seed"),
        ("--data.train=nowhere", "hubert prepare"),
        ("--ckpt_path=nowhere", "not a checkpoint"),
    ],
)
def test_mistakes_get_one_line(tones, tmp_path, mistake, words):
    assert words in refusal(*fit_arguments(tones, tmp_path), mistake)
