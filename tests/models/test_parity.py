"""The encoder and the loss against transformers and torchaudio."""

import numpy as np
import pytest
import torch
import transformers
from support import NO_DROPOUT, mfcc_of
from torch.nn import functional
from torchaudio.models.wav2vec2.components import LogitGenerator

import hubert_lightning
from hubert_lightning.data.masks import span_mask
from hubert_lightning.frames import count_frames
from hubert_lightning.interop.key_names import to_transformers
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.predictor import ObjectiveConfig, Predictor

SHAPE = {"frontend_width": 24, "width": 48, "layers": 3, "heads": 4, "ffn_width": 80, **NO_DROPOUT}
LAYOUTS = {
    "base": {},
    "base, standardised, with biases": {"standardize_audio": True, "conv_bias": True},
    "large": {"norm_first": True, "conv_norm": "layer", "standardize_audio": True},
    "large with biases": {"norm_first": True, "conv_norm": "layer", "conv_bias": True, "position_kernel": 15},
}
UNITS = 20


def reference_for(encoder):
    config = encoder.config
    reference = transformers.HubertModel(
        transformers.HubertConfig(
            conv_dim=[config.frontend_width] * 7,
            conv_bias=config.conv_bias,
            feat_extract_norm=config.conv_norm,
            do_stable_layer_norm=config.norm_first,
            hidden_size=config.width,
            num_hidden_layers=config.layers,
            num_attention_heads=config.heads,
            intermediate_size=config.ffn_width,
            num_conv_pos_embeddings=config.position_kernel,
        )
    ).to(encoder.mask_vector.dtype)
    reference.load_state_dict(to_transformers(config, encoder.state_dict()))
    return reference.eval()


def reference_loss(reference, head, waveforms, masks, units, penalty_weight=0.0, grad_scale=1.0):
    """One utterance at a time, with torchaudio's head. Returns the sums of cross-entropy and of the penalty."""
    cross_entropy, penalty, kept = 0, 0, []

    def keep(_module, _inputs, output):
        output = output * grad_scale + output.detach() * (1 - grad_scale)
        kept.append(output[0].T)
        return output

    with reference.feature_extractor.register_forward_hook(keep):
        for waveform, mask, targets in zip(waveforms, masks, units.split([len(mask) for mask in masks]), strict=True):
            mask = torch.from_numpy(mask)[None]
            x = reference(waveform[None], mask_time_indices=mask).last_hidden_state
            logits, _ = head(x, targets[None], mask, ~mask)
            cross_entropy += functional.cross_entropy(
                logits, torch.zeros(len(logits), dtype=torch.long), reduction="sum"
            )
            penalty += kept[-1][~mask[0]].square().mean() * mask.sum()
    return cross_entropy + penalty_weight * penalty, penalty


def head_for(predictor):
    ours = predictor.heads[0]
    head = LogitGenerator(
        ours.projection.in_features, UNITS, ours.projection.out_features, skip_masked=False, skip_nomask=True
    )
    head.to(ours.embeddings.dtype).final_proj.load_state_dict(ours.projection.state_dict())
    head.label_embeddings.data.copy_(ours.embeddings)
    return head


def mixed_batch(lengths=(16_000, 4_321, 9_999, 7_040)):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    waveforms = [0.1 * torch.randn(length, dtype=torch.float64) + 0.03 for length in lengths]
    return waveforms, [span_mask(count_frames(length), 0.5, 3, rng) for length in lengths]


def shaken(config):
    """Norms start at 1 and biases at 0, which would hide their misuse."""
    encoder = Encoder(config).double()
    for parameter in encoder.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return encoder


def assert_same_gradients(encoder, reference, tolerance=1e-9):
    ours = to_transformers(encoder.config, {name: parameter.grad for name, parameter in encoder.named_parameters()})
    theirs = {name: parameter.grad for name, parameter in reference.named_parameters()}
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("only_masked", [False, True])
def test_outputs_and_gradients_equal_transformers(layout, only_masked):
    waveforms, masks = mixed_batch((16_000, 400, 4_321, 9_999, 719, 7_040))
    masks[-1][:] = False
    encoder = shaken(EncoderConfig(**SHAPE, **LAYOUTS[layout], frontend_grad_scale=1))
    reference, pack = reference_for(encoder), Pack.of(waveforms, np.concatenate(masks))
    found, _ = encoder(pack, wanted=pack.masked if only_masked else None)
    if encoder.config.standardize_audio:
        waveforms = [functional.layer_norm(waveform, waveform.shape, eps=1e-7) for waveform in waveforms]
    outputs = (
        reference(w[None], mask_time_indices=torch.from_numpy(m)[None]) for w, m in zip(waveforms, masks, strict=True)
    )
    expected = torch.cat([output.last_hidden_state[0] for output in outputs])[pack.masked.index if only_masked else ...]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)
    direction = torch.randn_like(found)
    found.backward(direction)
    expected.backward(direction)
    assert_same_gradients(encoder, reference)


def test_cross_entropy_equals_torchaudio():
    waveforms, masks = mixed_batch()
    predictor = Predictor(shaken(EncoderConfig(**SHAPE)), ObjectiveConfig(penalty_weight=0), [UNITS]).double()
    units = torch.randint(UNITS, (sum(map(len, masks)),))
    sums = predictor(Pack.of(waveforms, np.concatenate(masks)), units[None])
    expected, _ = reference_loss(reference_for(predictor.encoder), head_for(predictor), waveforms, masks, units)
    assert sums["count"] == sum(mask.sum() for mask in masks)
    torch.testing.assert_close(sums["loss"], expected.double(), rtol=1e-6, atol=0)  # torchaudio's cosine is float32


def test_penalty_is_the_visible_mean_square_weighted_by_masked_frames():
    waveforms, masks = mixed_batch()
    predictor = Predictor(shaken(EncoderConfig(**SHAPE)), ObjectiveConfig(), [UNITS]).double()
    units = torch.randint(UNITS, (sum(map(len, masks)),))
    sums = predictor(Pack.of(waveforms, np.concatenate(masks)), units[None])
    _, penalty = reference_loss(reference_for(predictor.encoder), head_for(predictor), waveforms, masks, units)
    torch.testing.assert_close(sums["penalty"], penalty, rtol=1e-12, atol=0)
    torch.testing.assert_close(sums["loss"], sums["masked_loss"][0] + 10 * penalty, rtol=1e-12, atol=0)


def test_gradient_multiplier_scales_the_convolutions_alone():
    waveforms, masks = mixed_batch()
    pack, gradients = Pack.of(waveforms, np.concatenate(masks)), {}
    for scale in (1, 0.1, 0):
        torch.manual_seed(0)
        predictor = Predictor(
            Encoder(EncoderConfig(**SHAPE, frontend_grad_scale=scale)), ObjectiveConfig(), [UNITS]
        ).double()
        predictor(pack, torch.randint(UNITS, (1, len(pack.frames.index))))["loss"].backward()
        gradients[scale] = {name: parameter.grad for name, parameter in predictor.named_parameters()}
    for name, whole in gradients[1].items():
        torch.testing.assert_close(gradients[0.1][name], whole * (0.1 if "frontend" in name else 1))
        assert (gradients[0][name] is None) == ("frontend" in name)


def test_loss_curve_follows_the_reference_for_200_steps(speech_corpus):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    clips = [
        torch.from_numpy(each.audio[start : start + rng.integers(8_000, 16_000)])
        for each in speech_corpus.read(range(30))
        for start in (0, 16_000)
    ]
    frames = [mfcc_of(clip)[::2] for clip in clips]
    centroids = torch.cat(frames)[rng.choice(sum(map(len, frames)), UNITS, replace=False)]
    config = EncoderConfig(**SHAPE | {"layers": 2, "position_kernel": 16})
    predictor = Predictor(Encoder(config), ObjectiveConfig(embedding_width=16), [UNITS])
    reference, head = reference_for(predictor.encoder), head_for(predictor)
    parameters = [list(predictor.parameters()), [*reference.parameters(), *head.parameters()]]
    optimizers = [torch.optim.AdamW(each, 1e-3, betas=(0.9, 0.98), eps=1e-6, fused=True) for each in parameters]
    curves = []
    for _ in range(200):
        chosen = rng.choice(len(clips), 2, replace=False)
        waveforms, masks = [clips[n] for n in chosen], [span_mask(len(frames[n]), 0.4, 3, rng) for n in chosen]
        units = torch.cdist(torch.cat([frames[n] for n in chosen]), centroids).argmin(1)
        sums = predictor(Pack.of(waveforms, np.concatenate(masks)), units[None])
        expected, _ = reference_loss(reference, head, waveforms, masks, units, 10, config.frontend_grad_scale)
        curves.append([])
        for loss, each, optimizer in zip((sums["loss"], expected), parameters, optimizers, strict=True):
            (loss / sums["count"]).backward()
            torch.nn.utils.clip_grad_norm_(each, 10)
            optimizer.step()
            optimizer.zero_grad()
            curves[-1].append((loss / sums["count"]).item())
    ours, theirs = np.array(curves).T
    print(
        f"largest relative gap {np.abs(ours / theirs - 1).max():.1e}; "
        f"loss {ours[:20].mean():.2f} to {ours[-20:].mean():.2f}"
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    assert ours[-20:].mean() < 0.8 * ours[:20].mean()


def test_trained_layers_agree_on_speech(corpora):
    name = "facebook/wav2vec2-base-960h"
    encoder, reference = hubert_lightning.load(name), transformers.AutoModel.from_pretrained(name)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    for kind, corpus in corpora.items():
        short = np.flatnonzero(corpus.num_samples < 70_000)[:3]
        waveforms = [torch.from_numpy(each.audio) for each in corpus.read(short)]
        errors = []
        for waveform, found in zip(waveforms, encoder.features(waveforms, layer=range(1, 13)), strict=True):
            with torch.no_grad():
                inputs = extractor(waveform.numpy(), sampling_rate=16_000, return_tensors="pt")
                expected = torch.cat(reference(**inputs, output_hidden_states=True).hidden_states[1:])
            errors.append(((found - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))).max())
        print(f"largest relative error of a layer on {kind} speech {max(errors):.1e}")
        assert len(errors) == 3 and max(errors) < 1e-4
