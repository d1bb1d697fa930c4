"""Damage, dead processes and failed training are noticed, and the remedy that each message names works."""

import multiprocessing
import os
import signal
from unittest import mock

import pytest
import torch
import yaml
from lightning import Callback
from support import TINY_RECIPE, assert_same_weights, fit_arguments, hubert, hubert_process, refusal, spy

from hubert_lightning.data import loaders
from hubert_lightning.tasks import self_supervised
from hubert_lightning.tasks.masked_prediction import MaskedPrediction
from hubert_lightning.training.checkpoints import saved_checkpoints
from hubert_lightning.training.logged import read_metrics

EVERY_STEP = {"trainer": {"checkpoints": {"every_steps": 1, "keep": 3}}}


class Kill(Callback):
    """Kills rank 1, or else a loader worker."""

    has_killed = False  # an update has several passes, and by the second the worker may be gone

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1 and trainer.global_rank == trainer.world_size - 1 and not self.has_killed:
            self.has_killed = True
            victim = multiprocessing.active_children()[0] if trainer.datamodule.workers else None
            os.kill(victim.pid if victim else os.getpid(), signal.SIGKILL)


KILL = {"trainer": {"callbacks": [{"class_path": "training.test_failures.Kill"}], "max_steps": 40}}


def zero_the_middle(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.fixture(scope="module")
def undisturbed(tones, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    hubert(*fit_arguments(tones, folder))
    return folder / "model.ckpt"


@pytest.mark.parametrize("harm", [zero_the_middle, cut_short])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tones, undisturbed, tmp_path, harm):
    stop = {"trainer": {"callbacks": [spy("Interrupt", step=2, name="SIGTERM")]}}
    hubert(*fit_arguments(tones, tmp_path, EVERY_STEP, stop), fails=True)
    harm(saved_checkpoints(tmp_path)[3])
    log = hubert(*fit_arguments(tones, tmp_path, EVERY_STEP)).err
    assert "step-0000003.ckpt is damaged" in log and "Continuing from step 2" in log
    assert_same_weights(tmp_path / "model.ckpt", undisturbed)
    assert (tmp_path / "checkpoints/step-0000003.damaged").exists()

    harm(tmp_path / "model.ckpt")
    assert "damaged" in refusal("cluster", tones["train"], tmp_path / "codebook", "--features", tmp_path, "--layer=1")
    (tmp_path / "model.ckpt").unlink()
    for path in saved_checkpoints(tmp_path).values():
        harm(path)
    assert "Every checkpoint" in refusal(*fit_arguments(tones, tmp_path))


@pytest.mark.parametrize("place", [0.5, 1], ids=["encoder", "last tensor"])
def test_a_damaged_codebook_is_refused(tones, undisturbed, tmp_path, place):
    codebook = tmp_path / "codebook"
    hubert("cluster", tones["train"], codebook, "--features", undisturbed, "--layer=1", "--clusters=4")
    with codebook.open("r+b") as file:
        file.seek(int(place * codebook.stat().st_size) - 64)
        file.write(bytes(64))
    assert "does not match its fingerprint" in refusal("label", tones["train"], codebook, tmp_path / "labels")


def test_a_validation_that_was_due_at_an_interruption_runs_on_resuming(tones, tmp_path):
    settings = {"trainer": {"val_check_interval": 2}}
    hubert(*fit_arguments(tones, tmp_path / "straight", settings))
    stop = {"trainer": {"callbacks": [spy("Interrupt", step=1, name="SIGTERM")]}}
    hubert(*fit_arguments(tones, tmp_path / "run", settings, stop), fails=True)
    hubert(*fit_arguments(tones, tmp_path / "run", settings))
    found, expected = ([row for row in read_metrics(tmp_path / n) if "valid/loss" in row] for n in ("run", "straight"))
    assert found == expected and len(found) == 2
    assert_same_weights(tmp_path / "run/model.ckpt", tmp_path / "straight/model.ckpt")


@pytest.mark.parametrize("validates", [True, False])
def test_a_collapsed_model_is_not_passed_off_as_finished(tones, tmp_path, validates):
    data = tones if validates else {name: value for name, value in tones.items() if "train" in name}
    settings = {"model": {"learning_rate": 1}, "data": {"batch_seconds": 4}, "trainer": {"max_steps": 100}}
    message = refusal(*fit_arguments(data, tmp_path, settings))
    assert "nearly always the same unit" in message and "in a new trainer.default_root_dir" in message
    assert not (tmp_path / "model.ckpt").exists()
    hubert(*fit_arguments(data, tmp_path / "smoke", settings), "--trainer.max_steps=5")


def test_a_model_that_has_diverged_is_stopped_though_it_predicts_many_units(tones, tmp_path, monkeypatch):
    scores = {
        "masked_accuracy": 0.002,
        "commonest_unit_accuracy": 0.007,
        "predicted_entropy_bits": 5.5,
    }  # of a real one
    metrics = MaskedPrediction.metrics
    monkeypatch.setattr(MaskedPrediction, "metrics", lambda *given: metrics(*given) | scores)
    monkeypatch.setattr(self_supervised, "SMOKE_STEPS", 4)
    assert "far worse than guessing" in refusal(*fit_arguments(tones, tmp_path))
    assert not (tmp_path / "model.ckpt").exists()


def test_a_collapsed_round_feeds_no_other_and_the_remedy_works(tones, tmp_path):
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(TINY_RECIPE))
    run = [
        "run",
        tmp_path / "tiny.yaml",
        "--train",
        tones["train"],
        "--valid",
        tones["valid"],
        "--out",
        tmp_path / "run",
    ]
    run += ["--data.min_seconds=0", "--data.batch_seconds=6", "--rounds.round1.trainer.max_steps=100"]
    run += ["--trainer.checkpoints.every_steps=50"]
    assert "and add --redo round1.train." in refusal(*run, "--model.learning_rate=1")
    assert not (tmp_path / "run/round2").exists()
    hubert(*run, "--model.learning_rate=3e-3", "--redo", "round1.train")
    assert (tmp_path / "run/round2/model.ckpt").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"trainer": {"devices": 2}}, "Another rank has gone"), ({"data": {"workers": 1}}, "A loader worker was killed")],
)
def test_a_killed_process_gives_one_line_with_the_likely_cause(tones, tmp_path, changes, cause):
    quiet = {"trainer": {"wandb": {"mode": "disabled"}}}
    assert f"error: {cause}" in hubert_process(*fit_arguments(tones, tmp_path, KILL, changes, quiet), fails=True).err


def test_workers_that_are_spawned_give_the_same_weights(tones, undisturbed, tmp_path, monkeypatch):
    monkeypatch.setattr(loaders, "START_METHOD", "spawn")  # as on macOS. Linux forks, whatever Python's default
    hubert(
        *fit_arguments({name: value for name, value in tones.items() if "train" in name}, tmp_path), "--data.workers=1"
    )
    assert_same_weights(tmp_path / "model.ckpt", undisturbed)


@pytest.mark.parametrize(
    ("capability", "cause"),
    [
        (RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update"), "too old"),
        ([(7, 0)], "as old as the V100"),
    ],
)
def test_a_gpu_that_this_torch_cannot_use_gives_one_line(tones, tmp_path, capability, cause):
    for command in (fit_arguments(tones, tmp_path), ["cluster", tones["train"], tmp_path / "codebook"], ["doctor"]):
        with mock.patch.multiple(
            torch.cuda,
            device_count=lambda: 1,
            get_device_capability=mock.Mock(side_effect=capability),
            get_device_name=lambda _: "V100",
            get_arch_list=lambda: ["sm_75", "sm_90", "compute_120"],
        ):
            message = refusal(*command)
        assert cause in message and "CUDA 12.6" in message
