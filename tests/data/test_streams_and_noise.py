from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import write_corpus, write_labels

from hubert_lightning.data.masks import span_mask
from hubert_lightning.data.noise import Noise
from hubert_lightning.data.streams import crop_and_flip, substitute
from hubert_lightning.data.transcripts import TranscriptData
from hubert_lightning.data.units import UnitData
from hubert_lightning.errors import UserError
from hubert_lightning.frames import count_frames
from hubert_lightning.models.clip import Clip, InputSpec
from hubert_lightning.prepare.prepare import prepare

BOTH = InputSpec(25, hears=True, sees=True)


@pytest.fixture(scope="module")
def labelled(talking, tmp_path_factory):
    """Each 20 ms frame's unit is its own number."""
    folder = tmp_path_factory.mktemp("labelled")
    corpus = prepare(talking / "train.tsv", folder / "corpus", workers=1)
    labels = write_labels(
        folder / "labels", corpus.location, list(map(np.arange, count_frames(corpus.num_samples))), 48
    )
    return {"train": corpus.location, "train_labels": labels, "valid": corpus.location, "valid_labels": labels}


def unchanged(clips, *_):
    return clips


def served(labelled, **settings):
    data = UnitData(**labelled, min_seconds=0, **settings)
    data.serve(BOTH)
    return data


@pytest.mark.parametrize(("both", "audio"), [(0.5, 0.5), (0.2, 0.9), (1, 0.5), (0, 0)])
def test_modality_dropout_has_the_frequencies_asked_for(labelled, both, audio):
    data, rng = served(labelled, both_probability=both, audio_probability=audio), np.random.default_rng(0)
    clips = [Clip(torch.zeros(640), torch.zeros(1, 96, 96))] * 10_000
    counts = Counter((not each.muted, each.video is not None) for each in data.augment(clips, "train", 0, None, rng))
    shares = [counts[kept] / len(clips) for kept in [(True, True), (True, False), (False, True)]]
    assert shares == pytest.approx([both, (1 - both) * audio, (1 - both) * (1 - audio)], abs=0.015)
    assert all(each is clips[0] for each in data.augment(clips, "valid", 0, None, rng))


def test_crops_keep_audio_video_and_labels_of_another_rate_together(labelled):
    data, offsets = served(labelled, crop_seconds=0.88), set()
    data.augment = unchanged
    (whole,) = data.corpora["valid"][0].read(range(1), video=True)
    for seed in range(20):
        batch = data.join([data.read("train", 0, np.arange(1), np.random.default_rng(seed))])
        offsets.add(first := int(batch.targets[0, 0]) // 2)
        assert batch.targets[0].tolist() == list(range(2 * first, 2 * first + 44, 2))
        assert np.array_equal(batch.pack.mouths.pixels, whole.video[first : first + 22, 4:-4, 4:-4])
        assert np.array_equal(batch.pack.waveforms[0][:640], whole.audio[640 * first :][:640])
    assert offsets == {0, 1, 2}


def test_masks_on_the_inputs_are_independent_and_the_loss_covers_both(labelled):
    data = served(labelled, masking="inputs", mask_span=2, video_mask_span=2, mask_probability=0.4)
    data.augment = unchanged
    plain = data.join([data.read("train", 0, np.arange(16), np.random.default_rng(0))]).pack
    stored = np.concatenate([each.video for each in data.corpora["valid"][0].read(range(16), video=True)])
    swapped = (plain.mouths.pixels.numpy() != stored[:, 4:-4, 4:-4]).any((1, 2))
    audio = plain.hidden_audio.numpy()
    assert plain.masked.index.tolist() == np.flatnonzero(audio | swapped).tolist()
    assert (audio & swapped).mean() == pytest.approx(audio.mean() * swapped.mean(), abs=0.04)
    assert 0.2 < swapped.mean() < audio.mean() and len(plain.computed.index) == len(stored)
    with pytest.raises(UserError, match="reads lips"):
        data.serve(InputSpec())


@given(st.integers(1, 200), st.integers(0, 1000))
def test_a_masked_run_is_replaced_by_successive_frames_from_elsewhere(length, seed):
    rng = np.random.default_rng(seed)
    mask = span_mask(length, 0.3, 5, rng)
    sources = substitute(torch.arange(length), mask, rng).numpy()
    assert np.array_equal(sources[~mask], np.flatnonzero(~mask))
    for start, end in np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2):
        assert np.array_equal(sources[start:end], (sources[start] + np.arange(end - start)).clip(max=length - 1))
        if end < length or 2 * start > end:  # there is room
            assert not 2 * start - end <= sources[start] < end


def test_a_clip_is_cropped_and_flipped_as_a_whole():
    video, rng = torch.arange(96 * 96).view(96, 96).expand(3, -1, -1), np.random.default_rng(0)
    crops = [crop_and_flip(Clip(torch.zeros(1920), video), rng).video for _ in range(2000)]
    assert all(crop.shape == (3, 88, 88) and torch.equal(crop[0], crop[2]) for crop in crops)
    assert len({int(crop[0, 0, 0]) for crop in crops}) == 2 * 9 * 9


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    """Utterance n is a tone of 1000 (n + 1) Hz, at its own level, and the noise is one of 7000 Hz."""
    folder = tmp_path_factory.mktemp("pure")

    def tone(hertz, level, seconds):
        return level * np.sin(2 * np.pi * hertz * np.arange(int(16_000 * seconds)) / 16_000)

    speech = write_corpus(folder / "speech", [[tone(1000 * n, 0.1 * n, 1) for n in (1, 2, 3, 4)]], ["a"] * 4)
    return speech, write_corpus(folder / "noise", [[tone(7000, 0.9, 0.25)]])


def added(corpus, split, seed=0, /, **noise):
    """(4, samples) what is added to each utterance, over its level."""
    clean, noisy = (
        torch.stack(data.join([data.read(split, 0, np.arange(4), np.random.default_rng(seed))]).pack.waveforms)
        for data in (TranscriptData(train=corpus, valid=corpus, noise=Noise(**each)) for each in ({}, noise))
    )
    return (noisy - clean) / clean.std(1, keepdim=True)


def pitches(audio):
    spectrum = torch.fft.rfft(audio).abs()
    return (spectrum > 0.5 * spectrum.max()).nonzero().flatten().tolist()


def test_noise_comes_from_its_corpus_or_from_other_utterances_at_the_ratio_asked_for(tones):
    noise = added(tones[0], "valid", corpus=tones[1], snr_db=6, snr_spread_db=3, in_evaluation=True)
    babble = added(tones[0], "valid", sounds=3, in_evaluation=True)
    assert list(map(pitches, noise)) == [[7000]] * 4
    assert list(map(pitches, babble)) == [[1000 * n for n in (1, 2, 3, 4) if n != own] for own in (1, 2, 3, 4)]
    assert (-20 * noise.std(1).log10()).tolist() == pytest.approx([6] * 4, abs=0.01)
    assert (-20 * babble.std(1).log10()).tolist() == pytest.approx([0] * 4, abs=0.01)
    assert not added(tones[0], "valid", probability=1).any()


def test_wavlms_mixing_covers_up_to_half_of_a_share_of_the_utterances(tones):
    settings = {"probability": 0.4, "partial": True, "snr_spread_db": 5}
    rows = [np.trim_zeros(row.numpy()) for seed in range(60) for row in added(tones[0], "train", seed, **settings)]
    mixed = [row for row in rows if len(row) > 100]
    ratios = np.array([-20 * np.log10(row.std()) for row in mixed])
    assert len(mixed) / len(rows) == pytest.approx(0.4, abs=0.08) and 6500 < max(map(len, mixed)) <= 8000
    assert -5.7 < ratios.min() < -4 and 4 < ratios.max() < 5.7
