import numpy as np
import padded_av
import pytest
import python_speech_features
import skimage.data
import skimage.feature
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import NO_DROPOUT, TINY_LIPS, read_audio
from video_helpers import write_video

from hubert_lightning.errors import UserError
from hubert_lightning.frames import count_frames
from hubert_lightning.media.video import stream_mouths
from hubert_lightning.models.clip import Clip, InputSpec
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.frontends import audio_visual
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.predictor import ObjectiveConfig, Predictor
from hubert_lightning.models.windows import map_frames
from hubert_lightning.units.hog import hog


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def clip(frames, dtype=torch.float32):
    return Clip(0.1 * torch.randn(640 * frames, dtype=dtype), torch.randint(256, (frames, 96, 96), dtype=torch.uint8))


def stacked_filterbank(waveform):
    return audio_visual.stacked_filterbank(Pack.of([waveform], rate=25))


def assert_same_filterbank(audio, expected, tolerance):
    """It is cut, or padded with zeros, to four frames for each of the video's."""
    found = audio_visual.log_filterbank(Pack.of([torch.from_numpy(audio)], rate=25)).flatten(0, 1)
    np.testing.assert_allclose(found, np.pad(expected, [(0, 3), (0, 0)])[: len(found)], rtol=0, atol=tolerance)


def tiny(**settings):
    return Encoder(EncoderConfig(**TINY_LIPS | NO_DROPOUT | settings))


@pytest.mark.parametrize("training", [True, False])
def test_the_front_end_equals_stock_modules_on_a_rectangular_batch(training):
    """In training, batch statistics come from the frames computed, so there none is left out."""
    ours = tiny(resnet_blocks=2, video_shrink=1).frontend.double().train(training)
    for parameter in ours.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    theirs = padded_av.Frontend(4, 8).double().train(training)
    theirs.load_state_dict(ours.state_dict())
    clips, mask = [clip(7, torch.float64) for _ in range(3)], np.arange(21) % 4 == (-1 if training else 1)
    kept = torch.tensor([[True, True], [False, True], [True, training]])
    given = [
        Clip(each.audio, each.video if sees else None, not hears)
        for each, (hears, sees) in zip(clips, kept.tolist(), strict=True)
    ]
    filterbanks = torch.stack([stacked_filterbank(each.audio) for each in clips])
    found = ours(Pack.of(given, mask, rate=25))
    expected = theirs(filterbanks, torch.stack([each.video for each in clips]), kept).flatten(0, 1)[~mask]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)
    for output in (found, expected):
        output.sin().sum().backward()
    for name, parameter in list(theirs.named_parameters())[1:]:
        torch.testing.assert_close(ours.get_parameter(name).grad, parameter.grad, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("training", [True, False])
def test_a_dropped_stream_changes_nothing(training):
    encoder, first, second, neighbour = tiny().train(training), clip(9), clip(9), clip(6)

    def encode(encoder, audio, video, muted=False):
        return encoder(Pack.of([Clip(audio.audio, video.video, muted), neighbour], rate=25))[0]

    assert torch.equal(encode(encoder, first, first, muted=True), encode(encoder, second, first, muted=True))
    assert not torch.equal(encode(encoder, first, first), encode(encoder, second, first))
    assert not torch.equal(encode(encoder, first, first), encode(encoder, first, second))
    deaf, blind = (encoder.with_settings(streams=streams).train(training) for streams in ("lips", "audio"))
    assert torch.equal(encode(deaf, first, first), encode(deaf, second, first))
    assert torch.equal(encode(blind, first, first), encode(blind, first, second))


def test_masked_audio_changes_nothing():
    encoder, heard, mask = tiny().eval(), clip(12), np.isin(np.arange(12), [4, 5, 6])
    changed = Clip(heard.audio.clone(), heard.video)
    changed.audio[640 * 4 + 240 : 640 * 7 - 1] = 0.5  # all that only the masked frames hear
    outputs = [encoder(Pack.of([each], mask, rate=25, audio_mask=mask))[0] for each in (heard, changed)]
    assert torch.equal(*outputs)
    assert not torch.equal(*(encoder(Pack.of([each], rate=25))[0] for each in (heard, changed)))


@pytest.mark.parametrize("settings", [{"frontend": "video"}, {"subtract_still": True}])
def test_a_clip_does_not_depend_on_its_batch(settings):
    encoder, clips = tiny(**settings).eval(), [clip(40), clip(3), clip(1), clip(17)]
    together = encoder.features([each.audio for each in clips], videos=[each.video for each in clips])
    for each, expected in zip(clips, together, strict=True):
        (alone,) = encoder.features([each.audio], videos=[each.video])
        assert len(alone) == len(each.video)
        torch.testing.assert_close(alone, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("frames", [[1], [2, 1], [3]])
@pytest.mark.parametrize("seen", [True, False])
def test_every_parameter_has_a_gradient_however_little_is_seen(frames, seen):
    predictor = Predictor(tiny(), ObjectiveConfig(), [5])
    clips = [each if seen else Clip(each.audio) for each in map(clip, frames)]
    pack = Pack.of(clips, np.arange(sum(frames)) < 2, rate=25)
    predictor(pack, torch.randint(5, (1, sum(frames))))["loss"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in predictor.parameters())


def test_a_frozen_front_end_keeps_its_statistics():
    encoder = tiny(frontend_grad_scale=0).train()
    encoder(Pack.of([clip(5)], rate=25))
    assert not encoder.frontend.lips.stem_norm.running_mean.any()


@given(st.integers(1, 2000), st.integers(20, 700))
def test_windows_keep_video_in_step_with_audio(frames, block):
    def first_values(pack):
        audio = [each[::640][:count] for each, count in zip(pack.waveforms, pack.frames.lengths, strict=True)]
        return torch.stack([torch.cat(audio) / 640 % 256, pack.mouths.pixels[:, 0, 0]], 1)

    numbers = torch.arange(frames).byte()
    audio, video = torch.arange(640.0 * frames), numbers[:, None, None].expand(-1, 96, 96)
    blocks = map(Clip, audio.split(640 * block), video.split(block))
    (rows,) = map_frames(first_values, [blocks], torch.device("cpu"), InputSpec(25))
    assert rows.T.tolist() == [numbers.tolist()] * 2


@pytest.mark.parametrize(
    ("frontend", "waveforms", "videos", "message"),
    [
        ("video", [torch.zeros(6400)], None, "needs videos"),
        ("filterbank", [torch.zeros(6400)], [clip(10).video], "takes no videos"),
        ("audio-visual", [torch.zeros(6400)], [clip(20).video], "has 20 frames and its audio lasts 10"),
        ("audio-visual", None, [clip(10).video.float()], "uint8"),
        ("audio-visual", [torch.zeros(6400)] * 2, [clip(10).video], "a video for each"),
    ],
)
def test_features_refuses_streams_that_do_not_fit(frontend, waveforms, videos, message):
    with pytest.raises(UserError, match=message):
        tiny(frontend=frontend).features(waveforms, videos=videos)


def assert_same_hog(frames):
    options = {"orientations": 9, "pixels_per_cell": (8, 8), "cells_per_block": (2, 2), "block_norm": "L2-Hys"}
    expected = [skimage.feature.hog(frame[4:-4, 4:-4], **options) for frame in frames]
    np.testing.assert_allclose(hog(torch.from_numpy(frames)), expected, rtol=0, atol=1e-6)


@given(st.integers(0, 1 << 32), st.sampled_from([1, 2, 5, 256]))
def test_hog_equals_scikit_image(seed, levels):
    assert_same_hog(np.random.default_rng(seed).integers(levels, size=(2, 96, 96), dtype=np.uint8))


@given(st.integers(400, 5000), st.integers(0, 1000))
def test_the_filterbank_equals_python_speech_features(length, silent):
    audio = np.random.default_rng(length).uniform(-1, 1, length) * (np.arange(length) >= silent)
    expected = python_speech_features.logfbank(audio * 32768)
    assert_same_filterbank(audio, expected, 1e-8)
    stacked = np.pad(expected, [(0, -len(expected) % 4), (0, 0)]).reshape(-1, 104)[: count_frames(length, 25)]
    expected = (stacked - stacked.mean(1, keepdims=True)) / np.sqrt(stacked.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(stacked_filterbank(torch.from_numpy(audio)), expected, rtol=0, atol=1e-7)


def test_both_match_on_a_compressed_video_of_a_face_with_speech(speech_corpus, tmp_path):
    (utterance,) = speech_corpus.read(range(1))
    portrait = skimage.data.astronaut()
    pictures = [portrait[60 + shift : 156 + shift, 176:272] for shift in range(50)]
    path = write_video(tmp_path / "clip.mp4", pictures, audio=utterance.audio[:32_000])
    assert_same_hog(np.concatenate(list(stream_mouths(path))))
    audio = read_audio(path)
    expected = python_speech_features.logfbank(audio.astype(float) * 32768)
    assert_same_filterbank(audio, expected, 2e-3)
