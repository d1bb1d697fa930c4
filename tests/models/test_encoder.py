import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import NO_DROPOUT, TINY, mfcc_of
from torch.nn import functional
from torchaudio.compliance import kaldi
from torchaudio.functional import compute_deltas

from hubert_lightning.data.masks import span_mask
from hubert_lightning.errors import UserError
from hubert_lightning.frames import count_frames, count_samples
from hubert_lightning.kernels import attend, dropout
from hubert_lightning.kernels.runner import LayerRunner
from hubert_lightning.models import windows
from hubert_lightning.models.clip import InputSpec
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.frontends.filterbank import log_mel
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.predictor import ObjectiveConfig, Predictor
from hubert_lightning.settings.reading import SHIPPED, read_settings


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def masked_pack(frames, probability=0.8):
    rng = np.random.default_rng(0)
    masks = [span_mask(count, probability, 10, rng) for count in frames]
    return Pack.of([0.1 * torch.randn(count_samples(count)) for count in frames], np.concatenate(masks))


def log_mel_of(waveform, bins, warp=None):
    pack = Pack.of([waveform], rate=100)
    return log_mel(pack, pack.short_frames(1)[0], bins, warp if warp is None else torch.tensor([round(100 * warp)]))[
        :, 0
    ]


@pytest.mark.parametrize(
    ("size", "millions"), [("base", 95), ("large", 317), ("xlarge", 964), ("av-base", 103), ("av-large", 325)]
)
def test_published_sizes(size, millions):
    model = read_settings(SHIPPED / "models" / f"{size}.yaml")["model"]
    with torch.device("meta"):
        predictor = Predictor(
            Encoder(EncoderConfig(**model["encoder"])), ObjectiveConfig(**model.get("objective", {})), [500]
        )
    assert round(sum(parameter.numel() for parameter in predictor.parameters()) / 1e6) == millions


def test_the_warp_moves_a_tone_as_a_change_of_pitch_would_and_only_in_training():
    def loudest(hertz, warp):
        return int(log_mel_of(torch.sin(2 * math.pi * hertz * torch.arange(800) / 16_000), 80, warp)[0].argmax())

    assert loudest(900, 0) == loudest(1000, -0.1) < loudest(1000, 0) < loudest(1000, 0.1) == loudest(1100, 0)
    frontend, pack = (
        Encoder(EncoderConfig(**TINY, frontend="filterbank", frequency_warp=0.2)).frontend,
        masked_pack([40], 0),
    )
    assert not torch.equal(frontend(pack), frontend(pack)) and torch.equal(frontend.eval()(pack), frontend(pack))


def test_initialisation_is_the_papers():
    encoder = Encoder(EncoderConfig(layers=1))
    assert encoder.frontend.convs[1].weight.std().item() == pytest.approx(math.sqrt(2 / (512 * 3)), rel=0.01)
    assert encoder.position.direction.std().item() == pytest.approx(math.sqrt(4 / (128 * 768)), rel=0.01)
    assert encoder.layers[0].qkv.weight.std().item() == pytest.approx(0.02, rel=0.01)
    assert not encoder.layers[0].ffn_in.bias.any()
    assert 0 <= encoder.mask_vector.min() < encoder.mask_vector.max() < 1


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"frontend": "filterbank"},
        {"frontend": "filterbank", "joined_frames": 4},
        {"frontend": "filterbank", "mixing": "convolution"},
        {"conv_norm": "layer", "standardize_audio": True},
    ],
)
def test_a_clip_does_not_depend_on_its_neighbours(settings):
    encoder, short, long = (
        Encoder(EncoderConfig(**TINY | settings)).eval(),
        torch.randn(16_000),
        5 * torch.randn(160_000),
    )
    (alone,) = encoder.features([short], layer=2)
    assert alone.shape == (25 if "joined_frames" in settings else 49, 32)
    torch.testing.assert_close(encoder.features([long, short, long], layer=2)[1], alone, rtol=0, atol=1e-5)
    torch.testing.assert_close(encoder.features([short], layer=[1, 2])[0][1], alone)


@pytest.mark.parametrize("frontend", ["waveform", "filterbank"])
@pytest.mark.parametrize("frames", [[1, 9, 10, 500], [1], [3, 2]])
def test_very_short_clips_train(frontend, frames):
    pack = masked_pack(frames)
    predictor = Predictor(Encoder(EncoderConfig(**TINY, frontend=frontend)), ObjectiveConfig(), [5])
    loss = predictor(pack, torch.randint(5, (1, sum(frames))))["loss"]
    loss.backward()
    assert loss.isfinite() and all(parameter.grad.isfinite().all() for parameter in predictor.parameters())
    assert frames[-1] < 500 or 0.5 < pack.masked.lengths[-1] / 500 < 0.63


@pytest.mark.parametrize(("length", "probability", "share"), [(781, 0.8, 0.566), (250, 0.8, 0.567), (781, 0.65, 0.492)])
def test_masked_share_is_the_papers(length, probability, share):
    rng = np.random.default_rng(0)
    assert np.mean([span_mask(length, probability, 10, rng) for _ in range(400)]) == pytest.approx(share, abs=0.006)


@pytest.mark.parametrize(("num_units", "label_sets"), [([5], [0, 0]), ([5, 9], [0, 1])])
def test_targets_at_several_layers(num_units, label_sets):
    pack, units = masked_pack([40, 70], 0.4), torch.randint(5, (len(num_units), 110))
    objective = ObjectiveConfig(head="linear", layers=[2, 1], penalty_weight=0)
    predictor = Predictor(Encoder(EncoderConfig(**TINY, **NO_DROPOUT)), objective, num_units)
    outputs = predictor.encoder.layer_outputs(pack, [2, 1])[pack.masked.index].unbind(1)
    expected = sum(
        torch.nn.functional.cross_entropy(head(x), units[number, pack.masked.index], reduction="sum")
        for head, x, number in zip(predictor.heads, outputs, label_sets, strict=True)
    )
    torch.testing.assert_close(predictor(pack, units)["loss"], expected)
    with pytest.raises(UserError, match="include the last layer"):
        Predictor(predictor.encoder, ObjectiveConfig(layers=[1]), num_units)


def test_recomputing_gives_the_same_loss_and_gradients_and_keeps_less():
    pack, units = masked_pack([140, 70]), torch.randint(5, (1, 210))
    config = EncoderConfig(**TINY | {"layers": 6}, frontend="filterbank", ffn_dropout=0.1, layer_drop=0.3)
    predictor, results, kept = Predictor(Encoder(config), ObjectiveConfig(), [5]), [], [0, 0]

    def count(tensor):
        kept[predictor.encoder.runner.recompute] += tensor.nbytes
        return tensor

    for predictor.encoder.runner in (LayerRunner(), LayerRunner(recompute=True)):
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            loss = predictor(pack, units)["loss"]
        results.append([loss, *torch.autograd.grad(loss, list(predictor.parameters()))])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert kept[True] < kept[False] / 3


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4))
def test_a_convolution_layer_is_torchs_convolution_on_each_utterance(lengths):
    config = EncoderConfig(**TINY | NO_DROPOUT, mixing="convolution", norm_first=True)
    layer, pack, x = Encoder(config).layers[0], masked_pack(lengths), torch.randn(sum(lengths), config.width)
    weight = layer.convolution.weight.view(config.width, 3, -1).mT
    sources = functional.gelu(layer.convolution_norm(x)).split(lengths)
    y = x + torch.cat([functional.conv1d(each.T, weight, layer.convolution.bias, padding=1).T for each in sources])
    y = y + layer.ffn_out(functional.gelu(layer.ffn_in(layer.ffn_norm(y))))
    padded = torch.cat([x, torch.randn(3, config.width)])
    torch.testing.assert_close(layer(padded, pack.frames)[: len(x)], y)
    torch.testing.assert_close(layer(x, pack.frames, pack.masked)[: len(pack.masked.index)], y[pack.masked.index])


def test_weights_and_label_sets_add_up():
    pack, units = masked_pack([40, 70], 0.4), torch.randint(5, (2, 110))
    objective = ObjectiveConfig(head="linear", masked_weight=0.7, unmasked_weight=0.3, penalty_weight=0)
    predictor = Predictor(Encoder(EncoderConfig(**TINY, **NO_DROPOUT)), objective, [5, 9])
    sums, (x, _) = predictor(pack, units), predictor.encoder(pack)
    losses = sum(
        torch.nn.functional.cross_entropy(h(x), u, reduction="none")
        for h, u in zip(predictor.heads, units, strict=True)
    )
    torch.testing.assert_close(
        sums["loss"], 0.7 * losses[pack.masked.index].sum() + 0.3 * losses[pack.visible.index].sum()
    )
    assert sums["count"] == 110


def test_layer_drop_skips_at_its_rate_and_leaves_zero_gradients():
    encoder, pack, skips = Encoder(EncoderConfig(**TINY, layer_drop=0.3)), masked_pack([12]), []
    for _ in range(150):
        encoder.zero_grad()
        encoder(pack)[0][:, 0].sum().backward()
        skips += [not layer.qkv.weight.grad.any() for layer in encoder.layers]
    assert np.mean(skips) == pytest.approx(0.3, abs=0.07)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_dropout_is_unbiased_and_uncorrelated(dtype):
    x = torch.ones(1000, 1000, dtype=dtype, requires_grad=True)
    y = dropout(x, 0.1, training=True)
    y.sum().backward()
    assert torch.equal(x.grad, y) and y.float().mean().item() == pytest.approx(1, abs=0.003)
    dropped = (y == 0).float()
    assert dropped.mean().item() == pytest.approx(0.1, abs=0.001)
    for lines in (dropped, dropped.T):  # as for independent draws
        assert lines.sum(1).var().item() == pytest.approx(90, rel=0.15)
        assert torch.corrcoef(lines[:300]).triu(1).square().sum().item() / (300 * 299 / 2) == pytest.approx(
            1e-3, rel=0.2
        )
    assert (dropped * (dropout(x, 0.1, training=True) == 0)).mean().item() == pytest.approx(0.01, abs=0.0005)


def test_attention_with_dropout_has_true_gradients_and_mean():
    pack = masked_pack([5, 14], 0.3)
    q = torch.randn(len(pack.masked.index), 2, 4, dtype=torch.float64, requires_grad=True)
    k, v = (torch.randn(19, 2, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))

    def attention(q, k, v, seed=0, rate=0.25):
        torch.manual_seed(seed)
        return attend(q, k, v, pack.masked, pack.frames, rate)

    assert torch.autograd.gradcheck(attention, (q, k, v), fast_mode=True)
    mean = torch.stack([attention(q, k, v, seed) for seed in range(1000)]).mean(0)
    torch.testing.assert_close(mean, attention(q, k, v, rate=0), rtol=0, atol=0.1)
    assert not torch.allclose(attention(q, k, v), mean, atol=0.1)


@given(st.integers(400, 2_200_000), st.integers(10_000, 900_000))
def test_windows_give_every_frame_once(samples, block):
    def first_samples(pack):
        assert pack.frames.longest <= (50 * windows.WINDOW_SECONDS if count_frames(samples) > 2000 else 2000)
        return torch.cat([each[::320][:count] for each, count in zip(pack.waveforms, pack.frames.lengths, strict=True)])

    audio = torch.arange(samples, dtype=torch.float32)
    arguments = first_samples, [audio, audio.split(block)], torch.device("cpu"), InputSpec()
    by_pack = [each for rows in windows.map_packs(*arguments) for each in rows.split()]
    assert len(by_pack) == 2
    for rows in [*windows.map_frames(*arguments), *by_pack]:
        assert rows.tolist() == list(range(0, 320 * count_frames(samples), 320))


@pytest.mark.parametrize("waveform", [torch.zeros(399), torch.zeros(1, 16_000), torch.zeros(16_000, dtype=torch.int16)])
def test_features_refuses_what_is_not_a_waveform(waveform):
    with pytest.raises(UserError, match="1-D float"):
        Encoder(EncoderConfig(**TINY)).features([waveform])


def test_mfcc_and_filterbank_equal_fairseqs_torchaudio_recipe(corpora):
    for utterance in (each for corpus in corpora.values() for each in corpus.read(range(3))):
        for dtype, tolerance in ((torch.float64, 5e-4), (torch.float32, 2e-3)):  # torchaudio's filters are float32
            audio = torch.from_numpy(utterance.audio).to(dtype)
            cepstra = kaldi.mfcc(audio[None], sample_frequency=16_000, use_energy=False).T
            first = compute_deltas(cepstra)
            torch.testing.assert_close(
                mfcc_of(audio), torch.cat([cepstra, first, compute_deltas(first)]).T, rtol=0, atol=tolerance
            )
        torch.testing.assert_close(log_mel_of(audio, 40), kaldi.fbank(audio[None], num_mel_bins=40), rtol=0, atol=2e-3)
