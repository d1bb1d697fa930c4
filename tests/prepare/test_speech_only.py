"""Keeping the speech of long recordings, and telling how much of a corpus is silence."""

import json
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch
from corpus_helpers import by_id, reasons, write_audio
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TINY_RECIPE, hubert, refusal
from video_helpers import numbers_in, on_screen, videos, write_numbered

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.piece_ids import STRETCH_ID
from hubert_lightning.evaluation.alignments import read_alignments
from hubert_lightning.evaluation.pieces import follow_pieces
from hubert_lightning.media import speech
from hubert_lightning.prepare.overlap import overlap
from hubert_lightning.prepare.prepare import prepare, survey
from hubert_lightning.prepare.sources.record import is_audio
from hubert_lightning.prepare.synthetic.speech import synthesize

RATE = 16_000


def noise(seconds, level, seed=0):
    return level * np.random.default_rng(seed).standard_normal(round(seconds * RATE))


def kept_frames(corpus, length):
    kept = np.zeros(length, bool)
    for entry, samples in zip(corpus.metadata(), corpus.num_samples, strict=True):
        first = round(100 * float(STRETCH_ID.fullmatch(entry["id"])[2]))
        kept[first : first + samples // 160] = True
    return kept


@pytest.fixture(scope="module")
def sentence(tmp_path_factory):
    folder = tmp_path_factory.mktemp("synthetic")
    synthesize(folder, minutes=0.2)
    audio = soundfile.read(min(filter(lambda file: is_audio(file.name), folder.rglob("*"))))[0]
    return audio[: len(audio) // 160 * 160]


@pytest.fixture
def field(tmp_path, sentence):
    """A sentence 12 s into a recording, and the same again after 15 s of hiss."""
    audio = np.concatenate([np.zeros(12 * RATE), sentence, noise(15, 0.01), sentence, noise(9, 0.001)])
    write_audio(tmp_path / "audio/field.flac", audio)
    return tmp_path / "audio"


def test_real_speech_is_kept_and_the_rest_is_dropped(real_data, tmp_path):
    """It is long enough to be shared among shards in sections."""
    alignments = read_alignments(real_data / "librispeech/valid.phones.ctm")
    files = [file for file in sorted(real_data.glob("librispeech/valid/**/*.flac")) if file.stem in alignments.spans]
    is_spoken, parts, spoken = np.array([phone != "SIL" for phone in alignments.phones] + [False]), [], []
    for number, file in enumerate(files[::12]):
        audio = soundfile.read(file)[0]
        parts += [noise(20, 0.01 * (number % 3), number), audio[: len(audio) // 160 * 160]]
        spoken += [np.zeros(2000, bool), is_spoken[alignments.frames(file.stem, len(audio) // 160)]]
    write_audio(tmp_path / "field.wav", np.concatenate(parts))
    corpus, wanted = prepare(tmp_path / "field.wav", tmp_path / "out", 1, speech_only=True), np.concatenate(spoken)
    kept = kept_frames(corpus, len(wanted))
    assert kept[wanted].mean() > 0.98 and kept[~wanted].mean() < 0.1 and len(corpus.shards) > 1


def test_probabilities_equal_those_of_sileros_own_code(sentence):
    with mock.patch("torch.set_num_threads"):  # which it calls on import
        import silero_vad

    audio = np.tile(sentence / np.abs(sentence).max(), 2).astype(np.float32)[: 100 * speech.FRAME]
    audio[::1000] = 0.5  # so that no block is turned up
    found = speech.speech_probabilities(np.split(audio, 4))
    expected = silero_vad.load_silero_vad(onnx=True).audio_forward(torch.from_numpy(audio), RATE)[0]
    np.testing.assert_allclose(found, expected, atol=1e-4)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from([0.0, 0.3, 0.9]), st.integers(1, 60)), min_size=1))
def test_stretches_are_apart_and_hold_every_sure_run(runs):
    probabilities = np.repeat(*zip(*runs, strict=True))
    length = len(probabilities) * speech.FRAME
    spans = speech.speech_spans(probabilities, length)
    edges = np.ravel(spans)
    assert (np.diff(edges) > 0).all() and ((edges >= 0) & (edges <= length)).all()
    for (probability, count), end in zip(runs, np.cumsum([count for _, count in runs]), strict=True):
        if probability == 0.9 and count >= speech.SURE_FRAMES:
            assert any(a <= (end - count) * speech.FRAME and end * speech.FRAME <= b for a, b in spans)


def test_info_tells_of_silence_and_speech_only_removes_it(field, tmp_path, sentence):
    assert "--speech-only" in hubert("prepare", field, tmp_path / "all", "--workers=1").err
    share = 36 / (36 + 2 * len(sentence) / RATE)
    assert hubert("info", tmp_path / "all", "--json").json["silence_share"] == pytest.approx(share, abs=0.08)
    assert "speech_only" in refusal("prepare", field, tmp_path / "all", "--speech-only")

    write_audio(field / "wind.wav", noise(5, 0.05))
    write_audio(field / "clip.wav", sentence)
    write_audio(field / "said.wav", np.concatenate([np.zeros(RATE * 2), sentence])).with_suffix(".txt").write_text("X")
    hubert("prepare", field, tmp_path / "out", "--workers=1", "--speech-only")
    found, whole = by_id(Corpus(tmp_path / "out")), soundfile.read(field / "field.flac", dtype="float32")[0]
    assert len(found.pop("clip").audio) == len(found.pop("said").audio) - 2 * RATE == len(sentence)
    assert len(found) == 2 and reasons(tmp_path / "out") == {"wind": "no speech"}
    for id_, utterance in found.items():
        first = round(float(STRETCH_ID.fullmatch(id_)[2]) * RATE)
        assert np.array_equal(utterance.audio, whole[first : first + len(utterance.audio)])
    facts = hubert("info", tmp_path / "out", "--json").json
    assert facts["silence_share"] < 0.2 and facts["non_speech_hours_left_out"] * 3600 == pytest.approx(41, abs=1.5)
    assert overlap(survey(field / "field.flac").catalog, Corpus(tmp_path / "out")) == {0}
    assert len(overlap(Corpus(tmp_path / "out"), survey(field / "field.flac").catalog)) == 2


@pytest.mark.parametrize("start", [0, 5])
def test_phone_times_follow_the_stretches_of_a_file_or_a_segment(field, tmp_path, start):
    (field / "m.csv").write_text(f"id,path,start\nx,field.flac,{start}\n")
    (tmp_path / "x.ctm").write_text(f"x 1 0 {13 - start} BEFORE\nx 1 {13 - start} 0.5 AFTER\n")
    corpus = prepare(field / "m.csv", tmp_path / "out", workers=1, speech_only=True)
    spans = follow_pieces(read_alignments(tmp_path / "x.ctm"), corpus).spans
    (first,) = (id_ for id_ in spans if id_ != "x")
    assert float(STRETCH_ID.fullmatch(first)[2]) + spans[first][1, 0] / 100 == pytest.approx(13 - start)
    assert 0 < spans[first][1, 0] < 130


def test_speech_only_is_refused_where_it_could_do_nothing(field, tmp_path):
    write_audio(tmp_path / "quiet/x.wav", np.zeros(RATE))
    assert "no speech" in refusal("prepare", tmp_path / "quiet", tmp_path / "none", "--speech-only", "--workers=1")
    with mock.patch.dict("sys.modules", silero_vad=None):
        speech.load_detector.cache_clear()
        assert "hubert-lightning[speech]" in refusal("prepare", field, tmp_path / "out", "--speech-only")
    (field / "field.txt").write_text("X")
    assert "--no-transcripts" in refusal("prepare", field, tmp_path / "out", "--speech-only")
    assert not (tmp_path / "out").exists()


def test_a_run_reports_silence_and_takes_the_setting(field, tmp_path, sentence):
    recipe = TINY_RECIPE | {"trainer": {"max_steps": 1}, "rounds": {"round1": TINY_RECIPE["rounds"]["round1"]}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    write_audio(tmp_path / "valid/x.wav", sentence).with_suffix(".txt").write_text("X")
    run = ["run", tmp_path / "recipe.yaml", "--train", field, "--valid", tmp_path / "valid", "--out", tmp_path / "run"]
    run += ["--prepare.workers=1", "--data.min_seconds=0"]
    hubert(*run)
    assert "is silence or steady noise" in (tmp_path / "run/report.html").read_text()
    assert "speech_only" in refusal(*run, "--prepare.speech_only=true")
    hubert(*run, "--prepare.speech_only=true", "--redo=prepare")
    page = (tmp_path / "run/report.html").read_text()
    assert len(Corpus(tmp_path / "run/corpus/train")) == 2 and "Silence" in page and "steady noise" not in page


def test_the_mouth_stays_in_step_with_each_stretch(tmp_path, sentence):
    audio = np.concatenate([sentence[: 2 * RATE], np.zeros(4 * RATE), sentence[: 2 * RATE]]).astype(np.float32)
    write_numbered(tmp_path / "talk.mp4", 200, audio=audio)
    found = videos(prepare(tmp_path / "talk.mp4", tmp_path / "out", workers=1, speech_only=True))
    assert len(found) == 2
    for id_, frames in found.items():
        start = float(STRETCH_ID.fullmatch(id_)[2])
        assert np.array_equal(numbers_in(frames), on_screen(np.arange(200) / 25, len(frames), start))
