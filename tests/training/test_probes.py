"""SUPERB's probes. benchmarks/probe_peer.py compares them with s3prl's own modules."""

import copy
import json
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from inference_helpers import save_recognizer, write_manifest
from lightning import Callback
from probe_helpers import LEXICON, write_speech
from stand_in_gpu import stand_in_gpu
from support import TINY, hubert, refusal
from torch.nn import functional

import hubert_lightning
from hubert_lightning.data.lexicon import Lexicon
from hubert_lightning.data.probe_transcripts import ProbeTranscripts
from hubert_lightning.data.speakers import SpeakerData
from hubert_lightning.errors import UserError
from hubert_lightning.kernels import switch
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.probes import ProbedEncoder, ProbeShape
from hubert_lightning.models.spec_augment import SpecAugment, warp
from hubert_lightning.prepare.prepare import prepare
from hubert_lightning.tasks.ctc_probe import CtcProbe
from hubert_lightning.tasks.speaker_probe import SpeakerProbe
from hubert_lightning.training.checkpoints import CheckpointConfig
from hubert_lightning.training.logged import read_metrics
from hubert_lightning.training.separate_adams import SeparateAdams

AUGMENT = SpecAugment(warp_frames=2, time_masks=1, time_mask_frames=4, channel_masks=1, channel_mask_width=4)
RECURRENT = {"projection_width": 8, "lstm_layers": 2, "lstm_width": 4, "augment": AUGMENT}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("probes")
    for seed, (name, count) in enumerate((("train", 8), ("valid", 4))):
        prepare(write_speech(home, name, count, seed), home / name, workers=1)
    (home / "lexicon.txt").write_text(LEXICON)
    save_recognizer(home / "model.ckpt", TINY | {"frontend": "filterbank", "frontend_width": 40})
    return home


def fit(home, folder, task, steps, *callbacks, **options):
    kind = SpeakerData if isinstance(task, SpeakerProbe) else ProbeTranscripts
    data = kind(train=home / "train", valid=home / "valid", batch_seconds=4, pack_seconds=2)
    options = {"val_check_interval": 4, "precision": "32-true", "enable_progress_bar": False} | options
    hubert_lightning.Trainer(default_root_dir=folder, max_steps=steps, callbacks=[*callbacks], **options).fit(
        task, data
    )
    return task


class Spoil(Callback):
    """Makes the first probe's gradient infinite from the third update on."""

    def on_after_backward(self, trainer, task):
        if trainer.global_step >= 2:
            task.network.probes[0].output.bias.grad.fill_(torch.inf)


class Stop(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 9:
            raise InterruptedError


def test_a_probe_learns_as_it_would_alone_and_resumes_to_the_same_weights(home, tmp_path):
    def task(*rates):
        return CtcProbe(init_from=str(home / "model.ckpt"), learning_rates=list(rates), clip_norm=0.1, **RECURRENT)

    alone = fit(home, tmp_path / "alone", task(0.01), 14)
    saving = CheckpointConfig(every_steps=8)
    with pytest.raises(InterruptedError):
        fit(home, tmp_path / "beside", task(0.1, 1e30, 0.01), 14, Spoil(), Stop(), checkpoints=saving)
    beside = fit(home, tmp_path / "beside", task(0.1, 1e30, 0.01), 14, Spoil(), checkpoints=saving)
    for name in ("probes", "best"):
        found, expected = getattr(beside.network, name)[2], getattr(alone.network, name)[0]
        torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=2e-6)
    spoiled, diverged, healthy = beside.results
    assert (spoiled["skipped_updates"], healthy["skipped_updates"]) == (12, 0)
    assert diverged["skipped_updates"] > 10 and not diverged["best"]
    assert spoiled["step"] == 4  # it has not moved since, so the first validation stands, also after resuming
    frozen = hubert_lightning.load(home / "model.ckpt").state_dict()
    torch.testing.assert_close(hubert_lightning.load(tmp_path / "beside").state_dict(), frozen, rtol=0, atol=0)


def test_each_group_is_torchs_adam_with_its_own_clipping_and_skipping():
    torch.manual_seed(0)
    ours = [torch.nn.Linear(3, 2) for _ in range(2)]
    theirs, rates = copy.deepcopy(ours), (0.1, 0.003)
    together = SeparateAdams(
        [{"params": each.parameters(), "lr": rate} for each, rate in zip(ours, rates, strict=True)]
    )
    apart = [torch.optim.Adam(each.parameters(), rate) for each, rate in zip(theirs, rates, strict=True)]
    for scales in [(torch.nan, 1), (100, 0.01), (0.01, 100), (1, torch.inf), (0.1, 0.1)]:
        for our, their, optimizer, scale in zip(ours, theirs, apart, scales, strict=True):
            for first, second in zip(our.parameters(), their.parameters(), strict=True):
                second.grad = scale * torch.randn_like(second)
                first.grad = 7 * second.grad
            if torch.nn.utils.clip_grad_norm_(their.parameters(), 1).isfinite():
                optimizer.step()
        together.clip_or_skip(torch.zeros(2), torch.tensor(7.0), limit=1)
        together.step()
    torch.testing.assert_close([each.state_dict() for each in ours], [each.state_dict() for each in theirs])


@pytest.mark.parametrize(("by_utterance", "lstm_layers"), [(False, 0), (False, 2), (True, 0)])
def test_the_heads_equal_a_plain_sum_on_each_utterance_alone_on_either_path(by_utterance, lstm_layers):
    torch.manual_seed(0)
    encoder = hubert_lightning.Encoder(hubert_lightning.EncoderConfig(**TINY, norm_first=True))
    shape = ProbeShape(8, True, by_utterance, lstm_layers, lstm_width=4)
    network, waveforms = (
        ProbedEncoder(encoder, shape, outputs=5, rates=2).train(),
        [torch.randn(n) for n in (3000, 7000)],
    )
    probe, expected = network.probes[1], []
    probe.layer_logits.data.normal_()
    for waveform in waveforms:
        states = encoder.hidden_states(waveform[None])
        stacked = functional.layer_norm(torch.cat([*states.layers[:-1], states.last]), [32])
        x = probe.projection((probe.layer_logits.softmax(0)[:, None, None] * stacked).sum(0))
        for lstm in probe.lstms:
            x = lstm(x)[0]
        expected.append(probe.output(x.mean(0, keepdim=True) if by_utterance else x).log_softmax(1))
    pack = Pack.of(waveforms)
    states = network.states(pack)
    for is_gpu in (False, True):
        with mock.patch.object(switch, "is_gpu", return_value=is_gpu):
            torch.testing.assert_close(network.read(states, pack)[1], torch.cat(expected))


@given(st.lists(st.tuples(*[st.integers(1, 9)] * 3), min_size=1, max_size=3))
def test_the_warp_is_torchs_bicubic_interpolation_of_each_side(sizes):
    lengths = np.array([middle + rest for middle, rest, _ in sizes])
    middles, moved = np.array([each[0] for each in sizes]), np.minimum([each[2] for each in sizes], lengths - 1)
    x, expected = torch.randn(lengths.sum(), 3, generator=torch.Generator().manual_seed(0)), []
    for own, middle, target in zip(x.split(lengths.tolist()), middles, moved, strict=True):
        for side, size in ((own[:middle], target), (own[middle:], len(own) - target)):
            expected.append(functional.interpolate(side[None, None], (size, 3), mode="bicubic")[0, 0])
    torch.testing.assert_close(warp(x, lengths, middles, moved), torch.cat(expected), atol=1e-4, rtol=0)


def test_masks_stay_within_their_limits_and_utterances():
    torch.manual_seed(0)
    pack = Pack.of([torch.zeros(length) for length in (400, 1000, 9000) * 20])
    augmented = AUGMENT(torch.ones(2, len(pack.frames.index), 16), pack)
    hidden = [
        (own.abs().sum(1).eq(0).sum(), own.abs().sum(0).eq(0).sum()) for own in augmented[0].split(pack.frames.lengths)
    ]
    assert torch.equal(*augmented) and np.array(hidden[2::3]).max(0).tolist() == [3, 3]
    torch.testing.assert_close(augmented[augmented != 0], torch.ones(int(augmented.count_nonzero())))


@pytest.mark.parametrize("task", [CtcProbe, SpeakerProbe])
def test_a_probe_trains_on_the_gpus_path(home, tmp_path, task):
    with stand_in_gpu():
        settings = RECURRENT if task is CtcProbe else {}
        trained = task(init_from=str(home / "model.ckpt"), learning_rates=[0.01], **settings)
        with mock.patch.object(task.data_class, "workers_for_gpu", 0):
            fit(home, tmp_path, trained, 2, precision="bf16-mixed")
    assert trained.data.pass_sizes["train"] == 2 and trained.results[0]["best"]


def command(home, out, task, *more):
    sources = ["--train", home / "train", "--valid", home / "valid", "--out", out, "--preset=quick"]
    return ["probe", home / "model.ckpt", "--task", task, *sources, "--json", *more]


def test_the_command_learns_phones_and_keeps_each_rates_best_for_a_test(home, tmp_path):
    short = ["--trainer.max_steps=40", "--trainer.val_check_interval=10", "--trainer.precision=32-true"]
    short += ["--data.batch_seconds=2", "--data.pack_seconds=2", "--model.learning_rates=[1e-6,1e-2,3]"]
    phones = command(home, tmp_path, "phones", "--lexicon", home / "lexicon.txt", *short)
    rows = hubert(*phones).json
    assert [row["best"] for row in rows] == [False, True, False] and rows[1]["per"] < 0.4 < rows[0]["per"]
    validations = [each for each in read_metrics(tmp_path / "probe") if "valid/per" in each]
    assert rows[2]["per"] == min(each["valid/per_at_3"] for each in validations)
    checkpoint = torch.load(tmp_path / "probe/model.ckpt")
    for name in (name for name in checkpoint["state_dict"] if name.startswith("network.probes.")):
        checkpoint["state_dict"][name].zero_()  # the last weights, which a test must not use
    torch.save(checkpoint, tmp_path / "probe/model.ckpt")
    tested = hubert("test", f"--ckpt_path={tmp_path}", f"--data.test={home / 'valid'}", short[2], "--json").json
    assert tested["test/loss_at_3"] == pytest.approx(rows[2]["loss"], rel=1e-4)
    assert tested["test/per"] == pytest.approx(rows[1]["per"])
    weights = json.loads((tmp_path / "probe/probes.json").read_text())[1]["layer_weights"]
    assert len(weights) == 3 and sum(weights) == pytest.approx(1) and max(weights) > 0.34
    assert "Weight of each layer" in (tmp_path / "report.html").read_text()
    (tmp_path / "other.txt").write_text(LEXICON.replace("B A D", "B D"))
    assert "data.lexicon=" in refusal(*phones, "--lexicon", tmp_path / "other.txt")


def test_speakers_are_told_apart_from_crops(home, tmp_path):
    task = fit(home, tmp_path, SpeakerProbe(init_from=str(home / "model.ckpt"), learning_rates=[0.01]), 16)
    assert task.results[0]["accuracy"] == 1
    assert hubert_lightning.Task.load_from_checkpoint(tmp_path).results == task.results
    data = SpeakerData(train=home / "train", valid=home / "valid", crop_seconds=0.2)
    for split, frames in (("train", 10), ("valid", 50)):
        assert len(data.read(split, 0, np.arange(3), np.random.default_rng(0)).mask) == 3 * frames


def test_audio_that_a_probe_could_not_use_is_refused_before_anything_runs(home, tmp_path):
    def refused(task, *more):
        return refusal(*command(home, tmp_path / "out", task, *more))

    strangers = write_manifest(tmp_path / "new.tsv", [(home / "valid0.wav", "eve")], "path speaker")
    (tmp_path / "few.txt").write_text("AB A B")
    assert "are words" in refused("phones")
    assert "that the lexicon lacks" in refused("phones", "--lexicon", tmp_path / "few.txt")
    assert "is for the task phones" in refused("asr", "--lexicon", home / "lexicon.txt")
    assert "needs transcripts" in refused("asr", "--valid", strangers)
    assert "by no speaker of the training audio" in refused("speaker", "--valid", strangers)
    assert "model.lstm_layers is 0" in refused("asr", "--model.lstm_width=8")
    assert "different numbers above 0" in refused("speaker", "--model.learning_rates=[0.1,0.1]")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "text",
    [
        ";;; CMUdict\n'S  Z\nREAD  R IY1 D\nREAD(2)  R EH1 D\nS  EH1 S\nDON'T  D OW1 N T # a note\n",
        "read\t0.99\t0.1\t1.0\t1.0\tR IY1 D\ns\t1\tEH1 S\ndon't\t1.0\tD OW1 N T\n",
        "\ufeffword,phones\r\nRead,R IY1 D\r\n,\r\ns,EH1 S\r\ndon't,D OW1 N T\r\n",
    ],
)
def test_lexicons_as_people_save_them(tmp_path, text):
    (tmp_path / "lexicon").write_text(text, newline="")
    lexicon = Lexicon(tmp_path / "lexicon")
    assert lexicon.phones_of("Don’t read, S!") == "D OW1 N T R IY1 D EH1 S" and lexicon.phones_of("read it") is None
    (tmp_path / "lexicon").write_text(text + "alone\n")
    with pytest.raises(UserError, match="has no phones"):
        Lexicon(tmp_path / "lexicon")
