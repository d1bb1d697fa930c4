"""Models from and to transformers."""

import json
from dataclasses import asdict
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from interop_helpers import AUDIO, error, shaken

from hubert_lightning.errors import UserError
from hubert_lightning.interop.key_names import OLD_WEIGHT_NORM
from hubert_lightning.interop.loading import load_encoder, load_recognizer
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.recognizer import Recognizer
from hubert_lightning.models.vocabulary import Vocabulary
from hubert_lightning.publish.export import export

THEIRS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
THEIRS |= {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 4}
OURS = {"frontend_width": 16, "width": 32, "layers": 2, "heads": 4, "ffn_width": 48, "position_groups": 4}
LARGE = {"conv_norm": "layer", "conv_bias": True, "norm_first": True, "standardize_audio": True}


def save_theirs(folder, name, **settings):
    kind = getattr(transformers, name)
    model = shaken(kind(kind.config_class(**THEIRS, **settings)))
    model.save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(folder)
    return model


def save_ours(path, vocabulary=None, **settings):
    encoder = Encoder(EncoderConfig(**OURS, **settings))
    network = shaken(Recognizer(encoder, vocabulary or Vocabulary([""])))
    section = {"format": "model", "version": 1, "encoder": asdict(encoder.config)}
    section |= {"vocabulary": asdict(vocabulary)} if vocabulary else {}
    torch.save({"hubert": section, "state_dict": network.state_dict(prefix="network.")}, path)
    return network


def load_whole(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("old_spelling", [False, True])
@pytest.mark.parametrize("name", ["HubertModel", "HubertForCTC", "Wav2Vec2Model", "Wav2Vec2ForPreTraining"])
def test_every_layer_matches_after_import(tmp_path, name, old_spelling):
    model = save_theirs(tmp_path, name)
    if old_spelling:
        tensors = model.state_dict()
        for old, new in OLD_WEIGHT_NORM.items():
            tensors = {key.replace(new, old): tensor for key, tensor in tensors.items()}
        torch.save(tensors, tmp_path / "pytorch_model.bin")
        (tmp_path / "model.safetensors").unlink()
    theirs = torch.cat(model.base_model(AUDIO[None], output_hidden_states=True).hidden_states[1:])
    assert error(load_encoder(str(tmp_path)).features([AUDIO], [1, 2])[0], theirs) < 1e-4


def test_blank_moves_to_the_front_with_its_row(tmp_path):
    model = save_theirs(tmp_path, "Wav2Vec2ForCTC", vocab_size=7, pad_token_id=4)
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "b": 1, "/": 2, "[UNK]": 3, "[PAD]": 4}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(
        tmp_path / "vocab.json", unk_token="[UNK]", pad_token="[PAD]", word_delimiter_token="/"
    )
    tokenizer.save_pretrained(tmp_path)
    recognizer = load_recognizer(str(tmp_path))
    assert recognizer.vocabulary.symbols == ["", "a", "b", " ", "[UNK]", "<s>", "</s>"]
    theirs = model(AUDIO[None]).logits[0].log_softmax(1)
    assert error(recognizer(Pack.of([AUDIO])), theirs[:, [4, 0, 1, 2, 3, 5, 6]]) < 1e-4


def test_missing_heads_and_vocabularies_are_refused(tmp_path):
    save_theirs(tmp_path / "bare", "HubertModel")
    save_theirs(tmp_path / "ctc", "HubertForCTC")
    with pytest.raises(UserError, match="no recognition head"):
        load_recognizer(str(tmp_path / "bare"))
    with pytest.raises(UserError, match=r"no vocab\.json"):
        load_recognizer(str(tmp_path / "ctc"))


def test_a_cached_model_needs_no_request(tmp_path):
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    save_theirs(repository / "snapshots" / commit, "HubertModel")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    with (
        mock.patch("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path)),
        mock.patch("huggingface_hub.hf_hub_download", side_effect=AssertionError),
    ):
        assert load_encoder("someone/tiny").config.width == 32


@pytest.mark.parametrize(
    "settings", [{}, LARGE | {"standardize_eps": 1e-7}, {"projection_norm": False, "position_kernel": 7}]
)
def test_exported_encoder_matches_and_comes_back(tmp_path, settings):
    encoder = save_ours(tmp_path / "model.ckpt", **settings).encoder
    export(str(tmp_path / "model.ckpt"), tmp_path / "out")
    model = load_whole(transformers.AutoModel, tmp_path / "out")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(tmp_path / "out")
    theirs = model(**extractor(AUDIO.numpy(), sampling_rate=16000, return_tensors="pt"), output_hidden_states=True)
    assert error(encoder(Pack.of([AUDIO]))[0], theirs.last_hidden_state[0]) < 1e-4
    assert error(encoder.features([AUDIO], 1)[0], theirs.hidden_states[1][0]) < 1e-4
    assert set(safetensors.torch.load_file(tmp_path / "out" / "model.safetensors")) == set(model.state_dict())
    torch.testing.assert_close(load_encoder(str(tmp_path / "out")).state_dict(), encoder.state_dict(), rtol=0, atol=0)
    assert load_encoder(str(tmp_path / "out")).config.norm_first == encoder.config.norm_first


@pytest.mark.parametrize(
    "vocabulary",
    [
        Vocabulary(["", " ", "'", "A", "b", "я", "中"]),
        Vocabulary(["", "<pad>", "<unk>", " ", "A"]),
        Vocabulary(["", "AA", "B", "tʃ"], "phones"),
    ],
)
def test_exported_recognizer_gives_the_same_text(tmp_path, vocabulary):
    recognizer, out = save_ours(tmp_path / "model.ckpt", vocabulary), tmp_path / "out"
    export(str(tmp_path / "model.ckpt"), out)
    model, processor = load_whole(transformers.AutoModelForCTC, out), transformers.AutoProcessor.from_pretrained(out)
    ours = recognizer(Pack.of([AUDIO]))
    logits = model(**processor(audio=AUDIO.numpy(), sampling_rate=16000, return_tensors="pt")).logits[0]
    assert error(ours, logits.log_softmax(1)) < 1e-4
    path = [*range(len(vocabulary.symbols)), 1, 1, 0, 1, 3, 2]
    assert processor.decode(path).split() == vocabulary.decode(path).split()
    heard = transformers.pipeline("automatic-speech-recognition", str(out), device="cpu")(AUDIO.numpy())["text"]
    assert heard.split() == vocabulary.decode(ours.argmax(1).tolist()).split() != []
    assert load_recognizer(str(out)).vocabulary == vocabulary


def test_export_is_whole_or_absent_and_overwrites_nothing(tmp_path):
    save_ours(tmp_path / "bank.ckpt", frontend="filterbank")
    save_ours(tmp_path / "model.ckpt")
    with pytest.raises(UserError, match="filterbank front end"):
        export(str(tmp_path / "bank.ckpt"), tmp_path / "out", "transformers")
    with mock.patch("safetensors.torch.save", side_effect=OSError), pytest.raises(OSError):
        export(str(tmp_path / "model.ckpt"), tmp_path / "out")
    with pytest.raises(UserError, match="already exists"):
        export(str(tmp_path / "model.ckpt"), tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bank.ckpt", "model.ckpt"]


def test_a_bar_among_the_characters_is_refused(tmp_path):
    save_ours(tmp_path / "model.ckpt", Vocabulary(["", " ", "|"]))
    with pytest.raises(UserError, match="end of a word"):
        export(str(tmp_path / "model.ckpt"), tmp_path / "out", "transformers")
    assert export(str(tmp_path / "model.ckpt"), tmp_path / "out")["format"] == "native"


def test_export_warns_of_another_epsilon(tmp_path):
    save_ours(tmp_path / "model.ckpt", **LARGE, standardize_eps=1e-5)
    with mock.patch("hubert_lightning.interop.transformers_export.log") as log:
        export(str(tmp_path / "model.ckpt"), tmp_path / "out")
    assert "variance" in log.warning.call_args.args[0]
