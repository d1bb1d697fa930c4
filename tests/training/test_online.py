"""Online clustering, against a plain statement of the method, and through the commands."""

import numpy as np
import pytest
import torch
from support import (
    NO_DROPOUT,
    TINY,
    assert_same_weights,
    fit_arguments,
    hubert,
    hubert_process,
    refusal,
    weights,
)
from torch.nn import functional
from torchaudio.compliance import kaldi

from hubert_lightning import Encoder, EncoderConfig, OnlineClustering, Pack
from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.models.online import OnlineCodebooks, OnlineNetwork
from hubert_lightning.tasks.online_clustering import TeacherConfig

SHAPE = TINY | {"layers": 3, "position_layers": 2, "position_kernel": 5}
SETTINGS = {
    "task": "online",
    "model": {"encoder": SHAPE, "codebooks": 2, "codewords": 8, "restart_codewords": True, "freeze_share": 0.75},
    "trainer": {"precision": "64-true", "checkpoints": {"every_steps": 1, "keep": 4}},
}
SETTINGS["model"]["teacher"] = {"decay": 0.5, "ramp_share": 1}


def branches_and_output(encoder, x, pack):
    found = []
    hooks = [
        layer.ffn_out.register_forward_hook(lambda *call: found.append(call[2][: len(x)])) for layer in encoder.layers
    ]
    (output,) = encoder.run_layers(x, pack, [3])
    for hook in hooks:
        hook.remove()
    return found, output


@pytest.mark.parametrize("per_layer_heads", [True, False])
def test_the_loss_and_the_codebook_totals_are_the_methods(per_layer_heads):
    torch.manual_seed(0)
    network = OnlineNetwork(Encoder(EncoderConfig(**SHAPE | NO_DROPOUT)), [2, 3], 6, per_layer_heads).double().train()
    for parameter in network.teacher.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    waveforms = [torch.randn(320 * frames + 80, dtype=torch.float64) for frames in (30, 9)]
    masks = [np.arange(frames) % 4 < 2 for frames in (30, 9)]
    sums = network(Pack.of(waveforms, np.concatenate(masks), computes_masked=True))

    loss, totals, student = 0, torch.zeros(2, 6, 32, dtype=torch.float64), network.encoder
    for waveform, mask in zip(waveforms, map(torch.from_numpy, masks), strict=True):
        alone = Pack.of([waveform])
        x = student.project(student.frontend(alone))
        targets, _ = branches_and_output(network.teacher, x, alone)
        branches, last = branches_and_output(student, torch.where(mask[:, None], student.mask_vector, x), alone)
        for book, head in enumerate(network.heads):
            target = functional.instance_norm(targets[book + 1].T[None])[0].T[mask].detach()
            units = torch.cdist(target, network.codebooks.codewords[book]).argmin(1)
            logits = head((branches[book + 1] if per_layer_heads else last)[mask])
            loss += functional.cross_entropy(logits, units, reduction="sum") / 2
            totals[book].index_add_(0, units, target)
    torch.testing.assert_close((sums["loss"], sums["target_sums"]), (loss, totals), rtol=0, atol=1e-9)
    assert sums["count"] == 21 == sums["targets"][0].sum()


def test_codewords_follow_their_frames_and_idle_ones_stay_or_split_the_busiest():
    torch.manual_seed(0)
    codebooks = OnlineCodebooks(1, 4, 3)
    before, counts = codebooks.codewords, torch.tensor([[10.0, 0, 2, 2]])
    codebooks.update(counts[..., None] * torch.ones(3), counts, decay=0.9)
    torch.testing.assert_close(codebooks.codewords[0, 0], (0.9 * before[0, 0] + 1) / 1.9)
    assert torch.equal(codebooks.codewords[0, 1], before[0, 1])
    kept = codebooks.codewords
    codebooks.restart_idle()
    assert 0 < (codebooks.codewords[0, 1] - kept[0, 0]).norm() < 0.1
    assert torch.equal(codebooks.codewords[0, [0, 2, 3]], kept[0, [0, 2, 3]])


def test_the_mfcc_front_end_gives_kaldis_cepstra_whatever_an_utterance_is_packed_with():
    frontend = Encoder(EncoderConfig(**TINY | {"frontend": "mfcc", "frontend_width": 26})).frontend
    waveforms = [torch.randn(samples, dtype=torch.float64) for samples in (720, 320 * 40 + 240, 400)]
    found = frontend(Pack.of(waveforms))[2:-1]
    cepstra = kaldi.mfcc(waveforms[1][None]).view(40, 2, 13).mean(1)
    edged = torch.cat([cepstra[:1], cepstra, cepstra[-1:]])
    expected = functional.instance_norm(torch.cat([cepstra, edged[2:] - edged[:-2]], 1).T[None])[0].T
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


def test_the_teachers_decays_are_the_papers():
    spidr, dinosr = TeacherConfig(), TeacherConfig(final_decay=0.9999, ramp="linear", ramp_share=0.075)
    assert [spidr.decay_at(step, 400_000) for step in (0, 20_000)] == pytest.approx(
        [0.999, 1 - 0.001 / np.e], abs=1e-12
    )
    assert [dinosr.decay_at(step, 400_000) for step in (15_000, 90_000)] == pytest.approx([0.99945, 0.9999], abs=1e-12)


@pytest.fixture(scope="module")
def unlabelled(tones):
    return {name: tones[name] for name in ("train", "valid")}


@pytest.fixture(scope="module")
def undisturbed(unlabelled, tmp_path_factory):
    folder = tmp_path_factory.mktemp("online")
    hubert(*fit_arguments(unlabelled, folder, SETTINGS))
    return folder


def test_the_teacher_follows_the_student_until_it_is_frozen_with_the_front_end(undisturbed):
    first, second, third, last = (weights(path) for path in sorted(undisturbed.glob("checkpoints/*")))
    decay = 1 - 0.5 * np.exp(-1 / 4)
    ours, students = "network.teacher.layers.0.qkv.weight", "network.encoder.layers.0.qkv.weight"
    torch.testing.assert_close(second[ours], decay * first[ours] + (1 - decay) * second[students], rtol=0, atol=1e-12)
    position = "position.convolutions.1.weight"
    assert torch.equal(second[f"network.teacher.{position}"], second[f"network.encoder.{position}"])
    for name in (ours, "network.encoder.frontend.convs.1.weight", "network.encoder.projection.weight"):
        assert torch.equal(third[name], last[name]) and not torch.equal(second[name], third[name])
    assert not torch.equal(third[students], last[students])


def test_the_teacher_and_codebooks_resume_exactly_and_agree_on_two_ranks(unlabelled, undisturbed, tmp_path):
    resume = f"--ckpt_path={undisturbed}/checkpoints/step-0000002.ckpt"
    hubert(*fit_arguments(unlabelled, tmp_path / "resumed", SETTINGS), resume)
    assert_same_weights(undisturbed / "model.ckpt", tmp_path / "resumed/model.ckpt")
    hubert_process(*fit_arguments(unlabelled, tmp_path / "two", SETTINGS), "--trainer.devices=2")
    assert_same_weights(undisturbed / "model.ckpt", tmp_path / "two/model.ckpt", 1e-9)


def test_an_exported_codebook_gives_the_teachers_own_units(unlabelled, undisturbed, tmp_path):
    assert "layers 2, 3" in refusal("export-codebook", undisturbed, tmp_path / "own.safetensors", "--layer=1")
    hubert("export-codebook", undisturbed, tmp_path / "own.safetensors", "--layer=2")
    hubert("label", unlabelled["valid"], tmp_path / "own.safetensors", tmp_path / "labels", "--precision=fp32")
    network = OnlineClustering.load_from_checkpoint(undisturbed).network.eval()
    waveforms = [torch.from_numpy(each.audio).double() for each in Corpus(unlabelled["valid"]).read(range(11))]
    found = np.concatenate([each.units for each in LabelSet(tmp_path / "labels").read(range(11))])
    pack = Pack.of(waveforms, np.ones(len(found), bool), computes_masked=True)
    with torch.no_grad():
        expected = network.codebooks(network.targets(network.encoder.project(network.encoder.frontend(pack)), pack))
    assert (found == expected[0].numpy()).mean() > 0.995 and len(set(found)) > 2


def test_the_recipes_need_no_labels_and_score_the_models_own_codebooks(unlabelled, tmp_path):
    sources = ["--train", unlabelled["train"], "--valid", unlabelled["valid"], "--data.min_seconds=0"]
    for size in ("spidr", "dinosr"):
        hubert("run", "online", *sources, "--out", tmp_path / size, f"--size={size}", "--dry-run")
    run = ["run", "online-small", *sources, "--out", tmp_path / "run", "--trainer.max_steps=2"]
    assert "has codebooks for layers" in refusal(*run, "--scored.own.layer=1")
    assert "learns no codebooks" in refusal(
        "run", "small", *run[2:], "--scored.plain-mfcc.clusters=null", "--scored.plain-mfcc.quantizer=learned"
    )
    rows = hubert(*run, "--data.batch_seconds=4", "--data.pack_seconds=4", "--json").json
    assert "round1, own codebook" in [row["features"] for row in rows] and not (tmp_path / "run/round1/units").exists()
