"""WavLM's layer against transformers', and the model's way in and out."""

import pytest
import torch
import transformers
from support import hubert, weights

import hubert_lightning
from hubert_lightning.interop.key_names import to_transformers
from hubert_lightning.interop.state_dicts import renamed
from hubert_lightning.models.layers.wavlm import distance_buckets

CPU = torch.device("cpu")


def their_model(folder, norm_first, **settings):
    torch.manual_seed(0)
    config = transformers.WavLMConfig(
        **{"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 24},
        **{"conv_dim": [8] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2},
        **{"do_stable_layer_norm": norm_first, "feat_extract_norm": "layer" if norm_first else "group", **settings},
    )
    model = transformers.WavLMModel(config).eval()
    for parameter in model.parameters():  # as trained, so that the biases and gates matter
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(folder)
    return model


def test_the_buckets_are_the_papers():
    buckets = distance_buckets(1000, 320, 800, CPU)
    assert [int(buckets[999 + offset]) for offset in (0, -1, 1, -100, 100, -400, 800)] == [0, 1, 161, 87, 247, 135, 319]


@pytest.mark.parametrize("norm_first", [False, True])
def test_outputs_and_gradients_equal_transformers_on_mixed_lengths(tmp_path, norm_first):
    theirs = their_model(tmp_path, norm_first).double()
    ours = hubert_lightning.load(tmp_path).with_settings(frontend_grad_scale=1).double()
    lengths = [320 * frames + 80 for frames in (70, 905, 1, 95, 830, 40)]
    padded = torch.randn(len(lengths), max(lengths), dtype=torch.float64)
    states = ours.hidden_states(padded, lengths)
    readout = torch.randn_like(states.last)
    (states.last * readout).sum().backward()
    for number, (length, frames) in enumerate(zip(lengths, states.lengths, strict=True)):
        expected = theirs(padded[None, number, :length], output_hidden_states=True)
        torch.testing.assert_close(states.last[number, :frames], expected.last_hidden_state[0], rtol=0, atol=1e-9)
        for layer in range(3):
            found = states.layers[layer][number, :frames]
            torch.testing.assert_close(found, expected.hidden_states[layer][0], rtol=0, atol=1e-9)
        (expected.last_hidden_state[0] * readout[number, :frames]).sum().backward()

    gradients = to_transformers(ours.config, {name: each.grad for name, each in ours.named_parameters()})
    for name, parameter in theirs.named_parameters():
        expected = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        torch.testing.assert_close(
            gradients[name], expected, rtol=0, atol=1e-9, msg=lambda text, name=name: name + text
        )
    assert gradients["encoder.layers.0.attention.rel_attn_embed.weight"][319].all()


def test_an_original_file_gives_the_same_model(tmp_path):
    theirs = their_model(tmp_path / "hf", norm_first=False, num_buckets=40, max_bucket_distance=50)
    names = {
        r"(conv_layers\.\d+)\.conv\.": r"\1.0.",
        r"(conv_layers\.\d+)\.layer_norm\.": r"\1.2.",
        r"feature_projection\.layer_norm": "layer_norm",
        r"feature_projection\.projection": "post_extract_proj",
        r"pos_conv_embed\.conv": "pos_conv.0",
        r"\.attention\.": ".self_attn.",
        "rel_attn_embed": "relative_attention_bias",
        "gru_rel_pos_linear": "grep_linear",
        "gru_rel_pos_const": "grep_a",
    }
    cfg = {"encoder_attention_heads": 2, "layer_norm_first": False, "normalize": False, "max_distance": 50}
    torch.save({"cfg": cfg, "model": renamed(theirs.state_dict(), names)}, tmp_path / "WavLM.pt")
    waveform = torch.randn(30_000)
    expected = theirs(waveform[None]).last_hidden_state[0]
    torch.testing.assert_close(
        hubert_lightning.load(tmp_path / "WavLM.pt").features([waveform])[0], expected, rtol=0, atol=1e-3
    )


def test_it_is_clustered_continued_fine_tuned_and_exported(tones, talking, tmp_path):
    their_model(tmp_path / "hf", norm_first=True, num_buckets=40, max_bucket_distance=50)
    short = ["--trainer.max_steps=3", "--data.batch_seconds=4", "--data.pack_seconds=4", "--data.min_seconds=0"]
    sources = ["--train", talking / "train.tsv", "--valid", talking / "valid.tsv", "--prepare.workers=1"]
    targets = ["--rounds.round1.targets.layer=2", "--rounds.round1.targets.clusters=5"]
    tuning = [f"--finetune.{word[2:]}" for word in short[:3]]
    hubert(
        "run", "continue", "--teacher", tmp_path / "hf", *sources, "--out", tmp_path / "run", *short, *targets, *tuning
    )
    table = "network.encoder.layers.0.distance_bias.weight"
    tables = [weights(tmp_path / f"run/{part}/model.ckpt")[table] for part in ("round1", "finetune")]
    assert not torch.equal(*tables)

    assert hubert("export", tmp_path / "run", tmp_path / "out", "--json").json["architecture"] == "WavLMForCTC"
    exported, info = transformers.AutoModelForCTC.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    waveform = torch.randn(1, 20_000)
    expected = hubert_lightning.load(tmp_path / "run").hidden_states(waveform).last
    torch.testing.assert_close(exported.eval().wavlm(waveform).last_hidden_state, expected, rtol=0, atol=1e-3)
