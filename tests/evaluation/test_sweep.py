"""Choosing a layer with no phone times."""

from unittest import mock

import numpy as np
import pytest
import torch
from corpus_helpers import write_audio
from hypothesis import given
from hypothesis import strategies as st
from inference_helpers import save_recognizer
from support import TONES, hubert, read_audio, refusal, tone_audio

import hubert_lightning
from hubert_lightning.evaluation.layer_sample import LayerSample
from hubert_lightning.evaluation.linear_ctc import LinearProbes
from hubert_lightning.evaluation.symbol_times import symbols_by_frame
from hubert_lightning.models.rank import effective_rank, gram_matrix

LETTERS, HELD = "abcd", 4  # each is a tone that is held for so many frames


@pytest.fixture(scope="module")
def said():
    rng = np.random.default_rng(0)
    return [rng.integers(1, TONES, size=12).cumsum() % TONES for _ in range(10)]  # none comes twice in a row


def text_of(letters):
    return "".join(LETTERS[letter] for letter in letters)


@pytest.fixture(scope="module")
def folder(said, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("sweep"), np.random.default_rng(0)
    for number, letters in enumerate(said):
        write_audio(folder / f"audio/u{number}.wav", tone_audio(letters.repeat(HELD), rng))
    save_recognizer(folder / "model.ckpt")
    return folder


def manifest(folder, name, texts):
    rows = [f"audio/u{number}.wav\t{text}" for number, text in enumerate(texts)]
    (folder / name).write_text("\n".join(["path\ttext", *rows]))
    return folder / name


def noisy_layer(said, noise):
    letters = torch.from_numpy(np.concatenate(said).repeat(HELD))
    return torch.eye(8)[letters] + noise * torch.randn(len(letters), 8, generator=torch.Generator().manual_seed(0))


def test_probes_rank_layers_by_their_noise_and_put_letters_where_they_are_heard(said):
    layers, texts = [noisy_layer(said, noise) for noise in (0.05, 3, 0.4)], list(map(text_of, said))
    together, alone = (LinearProbes(each, [12 * HELD] * 10, texts, "characters", 50) for each in (layers, layers[2:]))
    together.fit(0)
    alone.fit(0)
    clean, lost, blurred = together.held_out_losses()
    assert clean < blurred < lost and alone.held_out_losses() == [pytest.approx(blurred, rel=1e-3)]
    found = [together.vocabulary.symbols[number] for number in symbols_by_frame(together, 50)]
    assert np.mean(np.equal(found, list(text_of(np.concatenate(said).repeat(HELD))))) > 0.95


def test_a_layer_that_only_spells_is_not_chosen(said, folder):
    """As the last layers of a CTC model do, it marks each letter at one late frame, and says nothing at the others."""
    spelling = noisy_layer(said, 0).roll(HELD - 1, 0)
    spelling[torch.arange(len(spelling)) % HELD != HELD - 1] = 0
    layers = {1: noisy_layer(said, 0.3), 2: spelling + 0.01 * torch.randn_like(spelling)}
    source = manifest(folder, "spelt.tsv", map(text_of, said))
    with mock.patch.object(LayerSample, "frames", lambda _, layer, standardized=False: layers[layer]):
        rows = hubert("sweep", folder / "model.ckpt", source, "--clusters=8", "--json").json
    assert [row["best"] for row in rows] == [True, False] and rows[1]["probe_loss"] < rows[0]["probe_loss"]


def test_case_punctuation_and_what_cannot_be_used_change_nothing(said, folder):
    texts = [f"{text[:6]} {text[6:]}" for text in map(text_of, said[:8])]
    command = ["sweep", folder / "model.ckpt", "--clusters=8", "--json"]
    rows = hubert(*command, manifest(folder, "clean.tsv", texts)).json
    typed = [f"“{text.title().replace(' ', ', ')}.”" for text in texts]
    result = hubert(*command, manifest(folder, "typed.tsv", [*typed, "", "ab" * 30, "a file that is missing"]))
    assert result.json == rows and sum(row["best"] for row in rows) == 1
    assert "no frame for each symbol: 1" in result.err and "u10.wav" in result.err


def test_too_few_transcripts_are_refused(said, folder):
    source = manifest(folder, "one.tsv", ["ab", ""])
    assert "needs two utterances" in refusal("sweep", folder / "model.ckpt", source)
    source = manifest(folder, "spelt.tsv", map(text_of, said))
    assert "Give more minutes" in refusal("sweep", folder / "model.ckpt", source, "--minutes=0.001")


def rank_by_singular_values(frames):
    shares = np.linalg.svdvals(np.asarray(frames, dtype=float))
    shares = shares[shares > 0] / shares.sum()
    return np.exp(-np.sum(shares * np.log(shares)))


def test_with_no_transcripts_each_layer_has_its_rank_and_none_is_best(folder):
    result = hubert("sweep", folder / "model.ckpt", folder / "audio", "--precision=fp32", "--json")
    waveforms = [torch.from_numpy(read_audio(path)) for path in folder.glob("audio/*")]
    layers = torch.cat(hubert_lightning.load(folder / "model.ckpt").features(waveforms, [1, 2]), 1)
    assert result.json == [
        {"layer": number, "effective_rank": pytest.approx(rank_by_singular_values(frames), rel=1e-4)}
        for number, frames in enumerate(layers, 1)
    ]
    assert "compares checkpoints, and not layers" in result.err


@given(st.integers(0, 1000), st.integers(1, 40), st.integers(1, 12))
def test_the_rank_comes_from_sums_over_packs(seed, count, dimensions):
    rng = np.random.default_rng(seed)
    frames = torch.from_numpy(rng.normal(size=(count, dimensions)) @ rng.normal(size=(dimensions, 12))).float()
    rank = effective_rank(sum(map(gram_matrix, frames.split(7))))
    assert float(rank) == pytest.approx(rank_by_singular_values(frames), rel=1e-4)


def test_the_rank_of_nothing_is_zero_and_of_a_diverged_model_is_nan():
    frames = torch.stack([torch.zeros(3, 3), torch.full((3, 3), torch.inf), torch.eye(3)])
    assert effective_rank(gram_matrix(frames)).tolist() == pytest.approx([0, np.nan, 3], nan_ok=True)
