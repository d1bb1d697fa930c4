import json
import shutil

import faiss
import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import files_under, fit_arguments, hubert, refusal, write_corpus

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.corpus.mixture import Sampling
from hubert_lightning.corpus.writer import Part
from hubert_lightning.frames import count_frames
from hubert_lightning.kernels import checks
from hubert_lightning.units import features, kmeans
from hubert_lightning.units.codebook import Codebook, nearest
from hubert_lightning.units.features import of_signal
from hubert_lightning.units.kmeans import KMeans, Search
from hubert_lightning.units.label import label
from hubert_lightning.units.sample import draw

CPU = torch.device("cpu")
PUBLISHED = "facebook/wav2vec2-base-960h"


def all_units(labels):
    return np.concatenate([each.units for each in LabelSet(labels).read(range(len(LabelSet(labels))))])


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """Ten shards of 150 s, each at its own level."""
    rng = np.random.default_rng(0)
    shards = [[rng.normal(0, 0.2 / 2**shard, 160_000).astype("f4") for _ in range(15)] for shard in range(10)]
    return write_corpus(tmp_path_factory.mktemp("noise") / "corpus", shards)


def test_every_frame_asked_for_is_used_and_only_those_are_computed(noise, tmp_path, monkeypatch):
    searched, computed, search, mfcc = [], [], Search.__call__, of_signal.mfcc
    monkeypatch.setattr(Search, "__call__", lambda *given: searched.append(len(given[1])) or search(*given))
    monkeypatch.setattr(of_signal, "mfcc", lambda pack: computed.extend(pack.num_samples) or mfcc(pack))
    fit = hubert("cluster", noise, tmp_path / "codebook", "--clusters", 10, "--sample", 50_000 / 180_000, "--json").json
    assert (fit["frames"], fit["held_out_frames"], fit["device"]) == (50_000, 2_500, "cpu")
    assert searched == [50_000] * 25
    assert len(computed) == 107
    (drawn,) = draw([Corpus(noise)], Sampling(), 50_000, 0, 50)
    assert np.bincount(drawn.numbers // 15).min() >= 7


@given(st.one_of(st.none(), st.integers(1, 100_000)), st.integers(0, 100))
def test_no_frame_is_both_fitted_and_held_out(noise, wanted, seed):
    (drawn,) = draw([Corpus(noise)], Sampling(), wanted, seed, 50)
    assert (drawn.fitted + drawn.held_out <= 499).all() and drawn.held_out.sum() > 0
    assert drawn.fitted.sum() == pytest.approx(min(wanted or 10**9, 150 * 499 - drawn.held_out.sum()), abs=1)


def test_one_codebook_draws_on_several_corpora_by_weight(noise, tones, tmp_path):
    draws = draw([Corpus(noise), Corpus(tones["train"])], Sampling(weights=[1, 3]), 1000, 0, 50)
    assert [each.fitted.sum() for each in draws] == [250, 750]
    fit = hubert(
        "cluster", noise, tones["train"], tmp_path / "both", "--sample=0.01", "--sampling.weights", "[1, 1]", "--json"
    ).json
    assert fit["frames"] == 1800


@given(st.integers(0, 1000))
def test_nearest_is_the_closest_centroid(seed):
    generator = torch.Generator().manual_seed(seed)
    frames, centroids = (torch.randn(rows, 7, generator=generator) + 100 for rows in (200, 9))
    assert torch.equal(nearest(frames, centroids), torch.cdist(frames.double(), centroids.double()).argmin(1))


@pytest.mark.parametrize("seed", range(3))
def test_k_means_finds_what_faiss_finds_by_itself(seed):
    points = checks.noise((3000, 24), torch.empty(0), seed) + torch.arange(3000)[:, None] % 7
    options = {"init_method": faiss.ClusteringInitMethod_AFK_MC2, "max_points_per_centroid": 3000}
    theirs = faiss.Kmeans(24, 12, niter=25, seed=seed, **options)
    theirs.train(points.numpy())
    np.testing.assert_allclose(KMeans(12, seed=seed).fit(points, CPU), theirs.centroids, atol=1e-4)


def test_k_means_refills_empty_clusters_and_starts_from_a_share_of_many_points(monkeypatch):
    points = torch.cat([torch.zeros(3000, 8), checks.noise((60, 8), torch.empty(0))])
    monkeypatch.setattr(kmeans, "MAX_STARTING_VALUES", 800)  # nearly all that it starts from are the same point
    centroids = KMeans(20).fit(points, CPU)
    assert len(nearest(points, centroids).unique()) == 20


@pytest.mark.parametrize("name", ["mfcc", "mfcc-delta", "gammatone"])
@given(st.lists(st.integers(400, 9000), min_size=2, max_size=4), st.booleans(), st.sampled_from([0, 3]))
def test_features_by_the_pack_are_those_of_each_utterance_alone(name, lengths, standardized, context):
    waveforms = [checks.noise([length], torch.empty(0).double(), length) for length in lengths]
    extract = features.open_features(name, None, standardized, context).extractor(CPU, "fp32")
    (together,) = extract(waveforms)
    assert together.lengths == [count_frames(length) for length in lengths]
    alone = torch.cat([next(extract([waveform])).values for waveform in waveforms])
    torch.testing.assert_close(together.values, alone)


def test_shards_with_no_utterance_are_labelled_too(tmp_path):
    audio = np.random.default_rng(0).normal(0, 0.1, (3, 16_000)).astype("f4")
    corpus = write_corpus(tmp_path / "corpus", [[], audio[:2], [], [], audio[2:], []])
    hubert("cluster", corpus, tmp_path / "codebook", "--clusters=4")
    labels = label(corpus, tmp_path / "codebook", tmp_path / "labels", workers=2)
    assert [shard["utterances"] for shard in labels.shards] == [0, 2, 0, 0, 1, 0]
    assert [each.id for each in labels.read(range(3))] == ["u0", "u1", "u2"]


def test_silence_and_a_nan_sample(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "audio").mkdir()
    for number in range(30):
        audio = np.concatenate([np.zeros(19_200), rng.normal(0, 0.1, 12_800)])
        audio[-5] = np.nan if number == 7 else 0
        soundfile.write(tmp_path / "audio" / f"{number}.wav", audio, 16_000, "FLOAT")
    prepared = hubert("prepare", tmp_path / "audio", tmp_path / "corpus", "--workers=1", "--json")
    assert prepared.json["rejects"] == 1 and "7.wav" in prepared.err
    fit = hubert("cluster", tmp_path / "corpus", tmp_path / "codebook", "--clusters=50", "--json").json
    summary = hubert(
        "label", tmp_path / "corpus", tmp_path / "codebook", tmp_path / "labels", "--workers=2", "--json"
    ).json
    assert 1 < fit["used_units"] <= summary["used_units"] <= 50
    assert 1 < summary["entropy_bits"] < 4
    assert (
        len(all_units(tmp_path / "labels")) == 29 * count_frames(32_000) and all_units(tmp_path / "labels").max() < 50
    )


def test_labels_do_not_depend_on_devices_parts_or_restarts(tones, tmp_path):
    hubert(*fit_arguments(tones, tmp_path / "fit"))
    hubert(
        "cluster", tones["train"], tmp_path / "codebook", "--features", tmp_path / "fit", "--layer=1", "--clusters=8"
    )
    shutil.rmtree(tmp_path / "fit")  # the codebook needs no other file
    assert len(Codebook.load(tmp_path / "codebook").features.encoder.layers) == 1
    label(tones["valid"], tmp_path / "codebook", tmp_path / "whole")
    label(tones["valid"], tmp_path / "codebook", tmp_path / "two devices", device="cpu,cpu", workers=2)
    assert label(tones["valid"], tmp_path / "codebook", tmp_path / "parts", part=Part(1, 2)) is None
    written = (tmp_path / "parts" / "shard-000001.tar").stat()
    assert "no finished labels" in refusal("evaluate", tmp_path / "parts", "--phones=x")
    label(tones["valid"], tmp_path / "codebook", tmp_path / "parts")
    assert (tmp_path / "parts" / "shard-000001.tar").stat().st_ino == written.st_ino
    for other in ("two devices", "parts"):
        assert files_under(tmp_path / other) == files_under(tmp_path / "whole")
        for name in files_under(tmp_path / "whole"):
            assert (tmp_path / other / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_mistakes_are_named(tones, tmp_path):
    arguments = ["cluster", tones["train"], tmp_path / "codebook"]
    assert "too few for 5000 clusters" in refusal(*arguments, "--clusters=5000")
    assert "no device cuda" in refusal(*arguments, "--device=cuda")
    assert "many is not a number or all" in refusal(*arguments, "--sample=many")
    assert hubert(*arguments, "--clusters=4").out == hubert(*arguments, "--clusters=4").out
    assert "clusters=4 (now 5)" in refusal(*arguments, "--clusters=5")
    assert hubert("info", tmp_path / "codebook", "--json").json["clusters"] == 4
    assert "not a codebook" in refusal("label", tones["train"], f"{tones['train']}/corpus.json", tmp_path / "labels")


def test_units_of_a_file_equal_its_stored_labels_whatever_its_neighbours(speech, tmp_path):
    (tmp_path / "audio").mkdir()
    for path in sorted(speech.glob("train/**/*.flac"), key=lambda path: (path.stat().st_size, path))[:12]:
        shutil.copy(path, tmp_path / "audio")
    hubert("prepare", tmp_path / "audio", tmp_path / "corpus", "--workers=1")
    hubert("cluster", tmp_path / "corpus", tmp_path / "codebook", "--features", PUBLISHED, "--layer=2", "--clusters=20")
    hubert("label", tmp_path / "corpus", tmp_path / "codebook", tmp_path / "labels", "--precision=fp32")
    stored = {each.id: each.units.tolist() for each in LabelSet(tmp_path / "labels").read(range(12))}
    files = [tmp_path / "audio" / f"{name}.flac" for name in sorted(stored)]
    line = hubert("units", tmp_path / "codebook", files[0], "--precision=fp32").out
    assert line == f"{files[0]}\t{' '.join(map(str, stored[files[0].stem]))}\n"
    rows = map(
        json.loads, hubert("units", tmp_path / "codebook", *files, "--precision=bf16", "--json").out.splitlines()
    )
    assert (
        np.mean(np.concatenate([row["units"] for row in rows]) == np.concatenate([stored[f.stem] for f in files]))
        >= 0.99
    )
    collapsed = hubert("units", tmp_path / "codebook", files[0], "--collapse", "--json").json["units"]
    assert np.diff(collapsed).all() and len(collapsed) < len(stored[files[0].stem])
