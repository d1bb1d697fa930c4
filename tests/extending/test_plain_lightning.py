"""The tasks from Python: under a stock Trainer, with torch's optimisers, and inside someone else's model."""

import subprocess
import sys
from enum import Enum
from functools import partial

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from support import (
    NO_DROPOUT,
    TINY,
    assert_same_weights,
    fit_arguments,
    hubert,
    hubert_process,
    refusal,
    spy,
    weights,
    write_corpus,
)
from torch.optim import lr_scheduler

from hubert_lightning import (
    Encoder,
    EncoderConfig,
    MaskedPrediction,
    Recognition,
    Trainer,
    TranscriptData,
    UnitData,
    UserError,
)
from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.training.logged import read_metrics
from hubert_lightning.training.tracking import WandbConfig

BATCHES = {"batch_seconds": 16, "pack_seconds": 4, "crop_seconds": 1.6, "min_seconds": 0, "mask_span": 4}
SHAPE = EncoderConfig(**TINY)


def stock(folder, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    return lightning.Trainer(**{"default_root_dir": folder, "max_steps": 4, "accelerator": "cpu"} | quiet | settings)


def fitted(trainer, tones, kind=MaskedPrediction, ckpt_path=None, **settings):
    task = kind(**{"encoder": SHAPE, "learning_rate": 3e-3} | settings)
    trainer.fit(task, datamodule=UnitData(**tones, **BATCHES), ckpt_path=ckpt_path)
    return task


@pytest.fixture(scope="module")
def reference(tones, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    hubert(*fit_arguments(tones, folder))
    return folder


def test_the_names_are_imported_on_first_use():
    code = "import sys, hubert_lightning as h; assert 'torch' not in sys.modules; assert 'Trainer' in dir(h)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_stock_trainer_gives_the_commands_weights_and_metrics_and_resumes(tones, reference, tmp_path):
    best = ModelCheckpoint(tmp_path, "{step}", monitor="train/loss", every_n_train_steps=1, save_top_k=-1)
    trainer = stock(tmp_path, callbacks=[best], log_every_n_steps=50, max_epochs=1)
    task = fitted(trainer, tones)
    torch.testing.assert_close(task.state_dict(), weights(reference / "model.ckpt"), rtol=0, atol=0)
    rows = read_metrics(reference)
    losses = [row["train/loss"] for row in rows if "train/loss" in row]
    assert [float(score) for score in best.best_k_models.values()] == pytest.approx(losses)
    assert float(trainer.callback_metrics["valid/loss"]) == pytest.approx(rows[-1]["valid/loss"])
    assert 1 < rows[-1]["valid/effective_rank"] <= TINY["width"]

    resumed = fitted(stock(tmp_path, enable_checkpointing=False), tones, ckpt_path=tmp_path / "step=2.ckpt")
    torch.testing.assert_close(resumed.state_dict(), task.state_dict(), rtol=0, atol=0)
    for path in (tmp_path / "step=4.ckpt", reference):
        loaded = MaskedPrediction.load_from_checkpoint(path)
        torch.testing.assert_close(loaded.state_dict(), task.state_dict(), rtol=0, atol=0)
    (scores,) = stock(tmp_path).validate(loaded, datamodule=UnitData(**tones, **BATCHES), verbose=False)
    assert scores["valid/loss"] == pytest.approx(rows[-1]["valid/loss"])
    with pytest.raises(UserError, match="trained by MaskedPrediction"):
        Recognition.load_from_checkpoint(reference)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"max_steps": -1, "max_epochs": 1}, "max_steps"),
        ({"accumulate_grad_batches": 2}, "batch_seconds"),
        ({"limit_train_batches": 2}, "no epochs"),
        ({"val_check_interval": 0.5}, "number of updates"),
        ({"precision": "bf16-true"}, "not safe"),
        ({"gradient_clip_val": 1, "gradient_clip_algorithm": "value"}, "norm"),
    ],
)
def test_a_stock_trainer_that_would_go_wrong_is_refused(tones, tmp_path, settings, reason):
    with pytest.raises(UserError, match=reason):
        fitted(stock(tmp_path, **settings), tones)


def test_recognition_runs_from_python_and_a_frozen_encoder_stays_so_under_any_optimiser(tones, reference, tmp_path):
    audio = [each.audio for each in Corpus(tones["valid"]).read(range(4))]
    data = TranscriptData(
        train=write_corpus(tmp_path / "spoken", [audio], ["ab c"] * 4), batch_seconds=4, pack_seconds=4
    )
    task = Recognition(
        init_from=reference, freeze_steps=2, optimizer=partial(torch.optim.SGD, lr=0.1, weight_decay=0.5)
    )
    Trainer(default_root_dir=tmp_path, max_steps=2, wandb=WandbConfig(mode="disabled")).fit(task, data)
    loaded, before = Recognition.load_from_checkpoint(tmp_path), weights(reference / "model.ckpt")
    assert loaded.network.vocabulary == task.network.vocabulary and loaded.network.head.bias.any()
    for name, tensor in loaded.network.encoder.state_dict(prefix="network.encoder.").items():
        assert torch.equal(tensor, before[name])


def test_dividing_clipping_and_skipping_do_not_depend_on_a_fused_optimiser(tones, tmp_path):
    def spoil(trainer, task, optimizer):
        if trainer.global_step == 1:
            task.network.encoder.mask_vector.grad.fill_(torch.nan)

    results = []
    for fused in (True, False):
        optimizer = partial(torch.optim.AdamW, lr=3e-3, eps=1.0, fused=fused)  # with this eps, the scale matters
        trainer = stock(tmp_path, precision="64-true", callbacks=[LambdaCallback(on_before_optimizer_step=spoil)])
        results.append(fitted(trainer, tones, optimizer=optimizer, clip_norm=0.5).state_dict())
        assert trainer.callback_metrics["train/skipped_updates"] == 1
    torch.testing.assert_close(*results, rtol=0, atol=1e-8)


def test_an_overridden_configure_optimizers_keeps_its_own_rates(tones, tmp_path):
    def rates(schedule):
        class Own(MaskedPrediction):
            def configure_optimizers(self):
                return schedule(torch.optim.RMSprop(self.parameters(), lr=0.004))

        seen = []
        note = LambdaCallback(on_train_batch_end=lambda trainer, *_: seen.append(trainer.callback_metrics.copy()))
        fitted(stock(tmp_path, callbacks=[note], val_check_interval=1, enable_checkpointing=False), tones, Own)
        return list(
            dict.fromkeys(round(float(each["train/learning_rate"]), 6) for each in seen if "train/loss" in each)
        )

    def on_plateau(optimizer):
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "valid/loss"}}

    assert rates(lambda optimizer: optimizer) == [0.004]
    assert rates(lambda optimizer: ([optimizer], [lr_scheduler.StepLR(optimizer, 2, 0.5)])) == [0.004, 0.002]
    assert rates(on_plateau) == [0.004, 0.002]  # the last is not seen by this callback, which goes before ours


def test_lightnings_and_numpys_habits_leave_a_checkpoint_that_opens_and_a_lost_hook_is_refused(tones, tmp_path):
    Mode = Enum("Mode", ["first", "second"])

    class Habitual(MaskedPrediction):
        def __init__(self, mode: Mode = Mode.first, **kwargs):
            super().__init__(**kwargs)
            self.save_hyperparameters()

        def parameter_groups(self):
            encoder, heads = self.network.encoder.parameters(), self.network.heads.parameters()
            return [{"params": encoder, "rate_scale": 0}, {"params": heads}]

    rate = np.logspace(-3, -2, 2)[0]
    task = fitted(stock(tmp_path), tones, Habitual, mode=Mode.second, learning_rate=rate, optimizer="muon")
    (path,) = tmp_path.glob("checkpoints/*")
    stored = torch.load(path, weights_only=True)["hubert"]["settings"]["model"]
    assert (stored["mode"], stored["learning_rate"]) == ("second", 1e-3)
    torch.manual_seed(0)
    torch.testing.assert_close(task.network.encoder.state_dict(), Encoder(SHAPE).state_dict(), rtol=0, atol=0)
    with pytest.raises(UserError, match="optimizer must be muon"):
        fitted(stock(tmp_path, max_steps=5), tones, Habitual, ckpt_path=path)

    class Forgetful(MaskedPrediction):
        def on_validation_epoch_end(self):
            pass

    with pytest.raises(UserError, match=r"must call super\(\).on_validation_epoch_end"):
        Forgetful()


def test_an_optimiser_with_no_rate_of_its_own_gets_the_tasks_and_a_failed_fit_can_be_repeated(tones, tmp_path):
    def release(trainer, task):
        task.network.encoder.frontend.requires_grad_()

    trainer = stock(tmp_path, callbacks=[LambdaCallback(on_train_start=release)], enable_checkpointing=False)
    with pytest.raises(UserError, match="frozen from the start"):
        fitted(trainer, tones, encoder=EncoderConfig(**TINY, frontend_grad_scale=0))
    task = fitted(trainer, tones, optimizer=partial(torch.optim.SGD, momentum=0.9), learning_rate=0.3)
    assert task.scheduled.defaults["lr"] == 0.3


def test_the_command_takes_any_optimiser_and_scheduler_and_resumes_with_them(tones, tmp_path):
    own = ["--optimizer=SGD", "--optimizer.momentum=0.9", "--optimizer.lr", "0.5"]
    own += ["--lr_scheduler", "torch.optim.lr_scheduler.ExponentialLR", "--lr_scheduler.gamma=0.5"]
    saving = {"trainer": {"checkpoints": {"every_steps": 2}}}
    hubert(*fit_arguments(tones, tmp_path, saving), *own)
    rates = [row["train/learning_rate"] for row in read_metrics(tmp_path) if "train/loss" in row]
    assert rates == [0.5, 0.25, 0.125, 0.0625]
    (tmp_path / "model.ckpt").rename(tmp_path / "first.ckpt")
    (tmp_path / "checkpoints/step-0000004.ckpt").unlink()
    assert "Continuing from step 2" in hubert("fit", "--config", tmp_path / "config.yaml").err
    assert_same_weights(tmp_path / "first.ckpt", tmp_path / "model.ckpt")

    fit = fit_arguments(tones, tmp_path / "other")
    assert "lr takes its place" in refusal(*fit, *own, "--model.learning_rate=1")
    assert "model.scheduler takes its place" in refusal(*fit, *own, "--model.warmup_share=0.5")
    assert "momentun" in refusal(*fit, "--optimizer=SGD", "--optimizer.momentun=0.9")
    assert "LBFGS" in refusal(*fit, "--optimizer=LBFGS")


def test_a_part_may_be_frozen_and_released_mid_run_on_two_ranks(tones, tmp_path):
    freeze = [
        spy("Freeze", part="network.encoder.layers.0", first=1, last=2),
        spy("Freeze", part="network.heads", first=1),
    ]
    settings = {"model": {"optimizer": "muon"}, "trainer": {"callbacks": freeze, "precision": "64-true"}}
    settings["trainer"]["checkpoints"] = {"every_steps": 1, "keep": 4}
    hubert(*fit_arguments(tones, tmp_path / "one", settings))
    hubert_process(*fit_arguments(tones, tmp_path / "two", settings), "--trainer.devices=2")
    assert_same_weights(tmp_path / "one/model.ckpt", tmp_path / "two/model.ckpt", 1e-4)  # Muon works in bf16
    first, third, last = (weights(tmp_path / f"two/checkpoints/step-000000{step}.ckpt") for step in (1, 3, 4))
    layer, head = "network.encoder.layers.0.qkv.weight", "network.heads.0.embeddings"
    assert torch.equal(first[layer], third[layer]) and not torch.equal(third[layer], last[layer])
    assert torch.equal(first[head], last[head])


@pytest.mark.parametrize("shape", [{}, {"standardize_audio": True, "norm_first": True}, {"frontend": "filterbank"}])
def test_an_encoder_takes_padded_waveforms_inside_another_model(shape):
    torch.manual_seed(0)
    encoder = Encoder(EncoderConfig(**TINY | NO_DROPOUT | shape | {"frontend_grad_scale": 1})).double()
    padded, lengths = torch.randn(3, 5000, dtype=torch.float64).requires_grad_(), torch.tensor([1200, 5000, 400])
    states = encoder.hidden_states(padded, lengths)
    assert states.lengths.tolist() == [3, 15, 1] and len(states.layers) == 3
    alone = encoder.eval().features([row[:length].detach() for row, length in zip(padded, lengths, strict=True)])
    for found, expected in zip(states.layers[2], alone, strict=True):
        torch.testing.assert_close(found[: len(expected)], expected)
        assert not found[len(expected) :].any()

    direction, readout = torch.randn_like(padded), torch.randn_like(states.last)
    (states.last * readout).sum().backward()
    assert encoder.projection.weight.grad.any() and not padded.grad[0, 1200:].any()
    up, down = (encoder.hidden_states(padded + step * direction, lengths).last for step in (1e-7, -1e-7))
    assert ((up - down) * readout).sum().item() / 2e-7 == pytest.approx(float((padded.grad * direction).sum()), 1e-4)
    with pytest.raises(UserError, match="in samples from 400 to 5000"):
        encoder.hidden_states(padded, torch.tensor([0.3, 1.0, 0.1]))


def test_the_command_lets_a_subclass_fix_its_parents_settings(tones, tmp_path):
    data = [f"--data.{name}={value}" for name, value in tones.items()]
    fit = ["fit", "--task=extending_helpers.Fixed", *data, f"--trainer.default_root_dir={tmp_path}"]
    hubert(*fit, "--model.rate=0.01", "--trainer.max_steps=1")
    assert "valid/loss" in hubert("validate", f"--ckpt_path={tmp_path}", *data, "--json").json
    assert MaskedPrediction.load_from_checkpoint(tmp_path).learning_rate == 0.01
