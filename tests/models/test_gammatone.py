import numpy as np
import pytest
import soxr
import torch
from gammatone import filters, gtgram
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

from hubert_lightning.frames import count_frames
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.models.frontends import gammatone as ours
from hubert_lightning.models.splicing import splice

# The package's scale leaves out its upper end, so that is put one step above the last centre.
ABOVE_HIGHEST = filters.erb_point(150, 3750, -1 / 39)


def reference(narrow):
    return gtgram.gtgram(narrow, 8000, 0.0256, 0.01, 40, 150, ABOVE_HIGHEST).T ** (2 / 15)


def test_centres_and_responses_equal_the_gammatone_packages_and_scipys():
    centres = filters.centre_freqs(8000, 40, 150, ABOVE_HIGHEST)[::-1]
    np.testing.assert_allclose(ours.centre_frequencies(), centres, rtol=1e-12)
    assert centres[[0, -1]] == pytest.approx([150, 3750])
    hertz = np.fft.rfftfreq(4096, 1 / 8000)
    found = ours.responses(torch.from_numpy(hertz)).numpy()
    impulses = filters.erb_filterbank(signal.unit_impulse(4096), filters.make_erb_filters(8000, centres))
    print(f"Responses differ by {np.abs(found - np.fft.rfft(impulses)).max():.1e}")
    np.testing.assert_allclose(found, np.fft.rfft(impulses), atol=1e-9)
    for channel in (10, 20, 30):
        _, expected = signal.freqz(*signal.gammatone(centres[channel], "iir", fs=8000), hertz, fs=8000)
        np.testing.assert_allclose(found[channel], expected, atol=1e-4)


def test_energies_equal_the_packages_on_a_signal_that_both_rates_can_hold():
    rng = np.random.default_rng(0)
    time, pitches = np.arange(24_000) / 16_000, rng.uniform(60, 3700, (200, 1))
    swell = np.sin(2 * np.pi * time / time[-1]) ** 4
    audio = 0.01 * swell * np.sin(2 * np.pi * (pitches * time + rng.random((200, 1)))).sum(0)
    (found,) = ours.gammatone([torch.from_numpy(audio).float()])
    expected = reference(audio[::2]).clip(ours.FLOOR ** (1 / 15))
    np.testing.assert_allclose(found[: len(expected)], expected, rtol=2e-3)


def test_energies_of_speech_equal_the_packages(corpora):
    for kind, corpus in corpora.items():
        (utterance,) = corpus.read(range(1))
        (found,) = ours.gammatone([torch.from_numpy(utterance.audio)])
        expected = reference(soxr.resample(utterance.audio, 16_000, 8000)).clip(ours.FLOOR ** (1 / 15))
        errors = np.abs(found[: len(expected)].numpy() / expected - 1)
        low, high = errors[:, :36], errors[:, 36:]
        print(f"{kind}: median {np.median(errors):.1e}; largest under 3 kHz {low.max():.1e}, above {high.max():.1e}")
        assert np.median(errors) < 1e-4 and low.mean() < 2e-4
        assert high.mean() < 0.02  # the two low-pass filters differ above 3.6 kHz


def test_sound_above_four_kilohertz_is_not_heard_and_silence_is_finite():
    tone = 0.5 * torch.sin(2 * torch.pi * 5000 * torch.arange(16_000, dtype=torch.float64) / 16_000).float()
    high, silent = ours.gammatone([tone, torch.zeros(16_000)])
    torch.testing.assert_close(high[20:-20], silent[20:-20])
    assert silent.unique().tolist() == pytest.approx([ours.FLOOR ** (1 / 15)])


@settings(max_examples=15)
@given(st.lists(st.integers(400, 20_000), min_size=1, max_size=3))
def test_a_batch_equals_its_utterances_alone_and_every_second_frame_is_on_the_grid(lengths):
    generator = torch.Generator().manual_seed(0)
    waveforms = [torch.randn(length, generator=generator) for length in lengths]
    for waveform, frames in zip(waveforms, ours.gammatone(waveforms), strict=True):
        assert len(frames[::2]) == count_frames(len(waveform))
        torch.testing.assert_close(frames, ours.gammatone([waveform])[0])


def test_nothing_is_left_on_the_host():
    (frames,) = ours.gammatone([torch.zeros(16_000, device="meta")])
    assert frames.is_meta and frames.shape == (98, 40)


def test_splicing_repeats_the_edges():
    frames = torch.tensor([[0, 10], [1, 11], [2, 12]])
    assert splice(frames, Frames.of_lengths([3]).neighbours(1)[::2]).tolist() == [
        [0, 10, 0, 10, 1, 11],
        [1, 11, 2, 12, 2, 12],
    ]
