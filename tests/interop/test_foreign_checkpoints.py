"""fairseq's and torchaudio's files, checked against torchaudio's models."""

import argparse
from unittest import mock

import pytest
import torch
from interop_helpers import (
    AUDIO,
    LETTERS,
    SPECIALS,
    error,
    fairseq_dictionary,
    fairseq_settings,
    fairseq_tensors,
    namespace,
    omegaconf_node,
    save_fairseq,
    shaken,
    small_corpus,
    torchaudio_model,
)
from torch.nn import functional
from torchaudio import models, pipelines

from hubert_lightning.cli import COMMANDS
from hubert_lightning.cli.command import call
from hubert_lightning.cli.import_model import import_model
from hubert_lightning.errors import UserError
from hubert_lightning.fit.lightning_cli import run_lightning
from hubert_lightning.interop import state_dicts
from hubert_lightning.interop.loading import load_encoder, load_recognizer, open_model
from hubert_lightning.models.pack import Pack

TINY = {"heads": 4, "norm_first": False, "standardize_audio": False}


def heard(large):
    return (functional.layer_norm(AUDIO, AUDIO.shape) if large else AUDIO)[None]


def save_recognizer(path, model, **contents):
    tensors = fairseq_tensors(model, prefix="w2v_encoder.w2v_model.")
    tensors |= model.aux.state_dict(prefix="w2v_encoder.proj.")
    cfg = {"model": {"w2v_args": omegaconf_node(fairseq_settings()), "normalize": "${task.normalize}"}, "task": {}}
    return save_fairseq(path, model=tensors, **{"cfg": cfg} | contents)


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("form", ["dict", "omegaconf", "args", "s3prl"])
def test_fairseq_encoder_matches_at_every_layer(tmp_path, form, large):
    model, settings = torchaudio_model(large), fairseq_settings(large)
    tensors = fairseq_tensors(model, large) | {"quantizer.vars": torch.ones(1), "project_q.bias": torch.ones(1)}
    contents = {
        "dict": {"model": tensors, "cfg": settings, "args": None},
        "omegaconf": {"model": tensors, "cfg": omegaconf_node(settings)},
        "args": {"model": tensors, "args": namespace(settings), "legacy": True},
        "s3prl": {"model_weight": tensors, "model_cfg": settings["model"], "task_cfg": settings["task"]},
    }
    encoder = load_encoder(save_fairseq(tmp_path / "model.pt", **contents[form]))
    assert error(encoder.features([AUDIO], [1, 2])[0], torch.cat(model.extract_features(heard(large))[0])) < 1e-4


def test_fairseq_has_no_projection_between_equal_widths(tmp_path):
    model = torchaudio_model(width=16)
    tensors = {name: tensor for name, tensor in fairseq_tensors(model).items() if "post_extract" not in name}
    model.encoder.feature_projection.projection = torch.nn.Identity()
    encoder = load_encoder(save_fairseq(tmp_path / "model.pt", model=tensors, cfg=fairseq_settings()))
    assert error(encoder.features([AUDIO])[0], model(AUDIO[None])[0][0]) < 1e-4


@pytest.mark.parametrize("change", [{"activation_fn": "relu"}, {"conv_feature_layers": "[(16,10,5)]+[(16,3,2)]*6"}])
def test_other_architectures_are_refused(tmp_path, change):
    path = save_fairseq(tmp_path / "m.pt", model=fairseq_tensors(torchaudio_model()), cfg=fairseq_settings(**change))
    with pytest.raises(UserError, match=next(iter(change))):
        load_encoder(path)


def test_fairseq_recognizer_is_scored_by_hubert_test(tmp_path, capsys):
    model, corpus, out = torchaudio_model(outputs=8), small_corpus(tmp_path), tmp_path / "model.ckpt"
    path = save_recognizer(tmp_path / "m.pt", model, task_state={"target_dictionary": fairseq_dictionary(LETTERS)})
    import_model(path, out)
    recognizer = load_recognizer(str(out))
    assert recognizer.vocabulary.symbols == ["", *SPECIALS[1:], " ", "B", "A", "C"]
    assert error(recognizer(Pack.of([AUDIO])), model(AUDIO[None])[0][0].log_softmax(1)) < 1e-4
    options = [f"--ckpt_path={out}", f"--data.test={corpus.location}", f"--trainer.default_root_dir={tmp_path}/run"]
    run_lightning("test", options)
    assert "test/wer" in capsys.readouterr().out
    run_lightning("predict", options)
    first = next(corpus.read(range(1)))
    text = recognizer.vocabulary.decode(recognizer(Pack.of([torch.from_numpy(first.audio)])).argmax(1).tolist())
    assert f"{first.metadata['id']}\t{text}\n" in capsys.readouterr().out
    with pytest.raises(UserError, match="already exists"):
        import_model(path, out)


def test_a_dictionary_is_never_guessed(tmp_path):
    args = argparse.Namespace(w2v_args=namespace(fairseq_settings()), normalize=False)
    path = save_recognizer(tmp_path / "mine.pt", torchaudio_model(outputs=32), cfg=None, args=args)
    with pytest.raises(UserError, match="--dictionary"):
        load_recognizer(path)
    (tmp_path / "dict.ltr.txt").write_text("| 9\nA 5\n")
    with pytest.raises(UserError, match="has 32 outputs"):
        import_model(path, tmp_path / "out", dictionary=str(tmp_path / "dict.ltr.txt"))
    released = load_recognizer(str((tmp_path / "mine.pt").rename(tmp_path / "wav2vec_small_960h.pt")))
    assert released.vocabulary.symbols[5:] == list(pipelines.HUBERT_ASR_LARGE.get_labels()[2:])


def test_fairseq_prediction_heads_follow_their_dictionaries(tmp_path, capsys):
    table, projection, corpus = torch.randn(7 + 6, 8), torch.nn.Linear(32, 16), small_corpus(tmp_path)
    tensors = fairseq_tensors(torchaudio_model()) | projection.state_dict(prefix="final_proj.")
    state = {"dictionaries": [fairseq_dictionary(["0", "1", "2"]), fairseq_dictionary(["1", "0"])]}
    path = save_fairseq(
        tmp_path / "m.pt", model=tensors | {"label_embs_concat": table}, cfg=fairseq_settings(), task_state=state
    )
    first, second = open_model(path).predictor().heads
    assert torch.equal(first.embeddings, table[4:7]) and torch.equal(second.embeddings, table[[12, 11]])
    assert torch.equal(second.projection.weight, projection.weight[8:])
    assert import_model(path, tmp_path / "out.ckpt")["outputs"] == [3, 2]
    options = [f"--data.test={corpus.location}", f"--trainer.default_root_dir={tmp_path}/run"]
    run_lightning("predict", [f"--ckpt_path={tmp_path}/out.ckpt", *options])
    units = dict(line.split("\t") for line in capsys.readouterr().out.splitlines() if "\t" in line)["a.1"].split()
    assert len(units) == 49 and set(units) <= {"0", "1", "2"}


@pytest.mark.parametrize("large", [False, True])
def test_torchaudio_recognizer_needs_its_settings(tmp_path, large):
    model, path = torchaudio_model(large, outputs=5), str(tmp_path / "model.pth")
    torch.save(model.state_dict(prefix="model." * large), path)
    (tmp_path / "letters").write_text("\n".join(LETTERS))
    with pytest.raises(UserError, match="--heads, --norm-first, --standardize-audio"):
        load_encoder(path)
    answer = "yes" if large else "no"
    options = [
        "--heads=4",
        f"--norm-first={answer}",
        f"--standardize-audio={answer}",
        f"--dictionary={tmp_path}/letters",
    ]
    call("import", import_model, COMMANDS["import"][1], [path, f"{tmp_path}/out.ckpt", *options])
    recognizer = load_recognizer(str(tmp_path / "out.ckpt"))
    assert recognizer.vocabulary.symbols == ["", " ", "B", "A", "C"]
    assert error(recognizer(Pack.of([AUDIO])), model(heard(large))[0][0].log_softmax(1)) < 1e-4


def test_torchaudio_pretraining_model_keeps_its_head_and_mask_vector(tmp_path):
    masks = models.wav2vec2.components.MaskGenerator(32, 0.8, "static", 0, 10, False, 1, 0, "static", 0, 10, False, 1)
    logits = models.wav2vec2.components.LogitGenerator(32, 6, 8, False, False)
    model = shaken(models.HuBERTPretrainModel(torchaudio_model(), masks, logits, None))
    torch.save({"state_dict": model.state_dict(prefix="model.")}, tmp_path / "m.ckpt")
    predictor = open_model(str(tmp_path / "m.ckpt"), state_dicts.Hints(**TINY)).predictor()
    x = model.wav2vec2(AUDIO[None])[0][0]
    theirs = torch.cosine_similarity(logits.final_proj(x)[:, None], logits.label_embeddings, dim=2) / 0.1
    assert error(predictor.heads[0](predictor.encoder(Pack.of([AUDIO]))[0]), theirs) < 1e-4
    assert torch.equal(predictor.encoder.mask_vector, masks.mask_embedding)


def test_a_released_shape_gives_the_settings_and_says_so(tmp_path):
    torch.save(torchaudio_model(large=True).state_dict(), tmp_path / "m.pth")
    with (
        mock.patch.dict(state_dicts.RELEASED_HEADS, {(32, 2, "layer"): 4}),
        mock.patch.object(state_dicts, "log") as log,
    ):
        config = load_encoder(str(tmp_path / "m.pth")).config
    assert (config.heads, config.norm_first, config.standardize_audio) == (4, True, True)
    assert "heads=4" in log.warning.call_args.args[2]


def test_released_facts_agree_with_every_torchaudio_bundle():
    bundles = [each for name, each in vars(pipelines).items() if name.startswith(("WAV2VEC2", "HUBERT", "VOXPOPULI"))]
    assert len(bundles) > 20
    for bundle in bundles:
        shape, norm = bundle._params, bundle._params["extractor_mode"].removesuffix("_norm")
        heads = state_dicts.RELEASED_HEADS[shape["encoder_embed_dim"], shape["encoder_num_layers"], norm]
        assert heads == shape["encoder_num_heads"]
        assert shape["encoder_layer_norm_first"] == bundle._normalize_waveform == (norm == "layer")
        english = list(getattr(bundle, "_labels", ())) == state_dicts.LIBRISPEECH_LETTERS
        assert bool(state_dicts.LIBRISPEECH_RELEASES.fullmatch(bundle._path.rpartition(".")[0])) == english
