"""Long recordings are cut, and their phone times go with the pieces."""

import json

import numpy as np
import pytest
from corpus_helpers import write_audio
from inference_helpers import save_recognizer
from support import TINY_RECIPE, TONES, hubert, refusal, tone_audio

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.evaluation.alignments import read_alignments
from hubert_lightning.evaluation.pieces import follow_pieces, has_phones
from hubert_lightning.report.spectrogram import Tier

PHONE_SECONDS = 0.4


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    """A folder with a 100 s talk and an 8 s clip in which each phone is a tone, and the phones of each."""
    folder, rng = tmp_path_factory.mktemp("talk"), np.random.default_rng(0)
    said = {"talk": rng.integers(TONES, size=250), "clip": rng.integers(TONES, size=20)}
    for name, phones in said.items():
        write_audio(folder / f"audio/{name}.wav", tone_audio(phones.repeat(20), rng))
    hubert("prepare", folder / "audio", folder / "corpus", "--workers=1")
    hubert("cluster", folder / "corpus", folder / "codebook", "--features=mfcc", "--clusters=12")
    return folder, said


def write_ctm(path, said, scale=1):
    step = PHONE_SECONDS * scale
    path.write_text("".join(f"{id_} 1 {n * step} {step} p{p}\n" for id_ in said for n, p in enumerate(said[id_])))
    return path


def labels_of(corpus, talk, folder):
    hubert("label", corpus, talk[0] / "codebook", folder, "--workers=1")
    return folder


def test_every_piece_is_scored_and_the_share_is_given(talk, tmp_path):
    folder, said = talk
    labels, phones = labels_of(folder / "corpus", talk, tmp_path / "labels"), write_ctm(tmp_path / "all.ctm", said)
    found = hubert("evaluate", labels, "--phones", phones, "--json").json
    assert found["utterances"] == len(Corpus(folder / "corpus")) >= 4
    assert found["scored_share"] > 0.999 and found["scored_seconds"] == pytest.approx(108, abs=0.1)
    assert found["pnmi"] > 0.85 and found["frame_accuracy"] > 0.9

    clip = write_ctm(tmp_path / "clip.ctm", {"clip": said["clip"]})
    assert hubert("evaluate", labels, "--phones", clip, "--json").json["scored_share"] == pytest.approx(8 / 108, 0.01)
    in_frames = write_ctm(tmp_path / "frames.ctm", {"talk": said["talk"]}, scale=100)
    assert "in seconds" in refusal("evaluate", labels, "--phones", in_frames)

    rows = hubert("sweep", save_recognizer(tmp_path / "m.ckpt"), folder / "corpus", "--phones", phones, "--json").json
    assert rows[0]["scored_share"] > 0.999 and rows[0]["pnmi"] > 0.5


def test_the_tier_of_a_piece_shows_the_phones_that_are_heard_in_it(talk, tmp_path):
    corpus, alignments = Corpus(talk[0] / "corpus"), read_alignments(write_ctm(tmp_path / "all.ctm", talk[1]))
    assert all(has_phones(entry["id"], alignments) for entry in corpus.metadata())
    assert not has_phones("other@1.00", alignments)
    followed = follow_pieces(alignments, corpus)
    for utterance in corpus.read(range(len(corpus))):
        spans = Tier.of_phones(followed, utterance.metadata["id"]).spans
        assert spans[0][0] == 0 and spans[-1][1] == pytest.approx(len(utterance.audio) / 16_000, abs=0.01)
        for start, end, phone in spans[1:-1]:
            spectrum = np.abs(np.fft.rfft(utterance.audio[round(start * 16_000) : round(end * 16_000)]))
            assert spectrum.argmax() / (end - start) == pytest.approx(400 + 700 * int(phone[1]), abs=5)


@pytest.mark.parametrize("first_phone", [50, 0])
def test_a_segment_counts_from_its_own_start_and_a_recording_from_the_files(talk, tmp_path, first_phone):
    """The pieces start at 20 s, as those of a segment do, or those of a recording whose opening was rejected."""
    (tmp_path / "list.csv").write_text(f"id,path,start,end\npart,{talk[0] / 'audio/talk.wav'},20,100")
    hubert("prepare", tmp_path / "list.csv", tmp_path / "corpus", "--workers=1")
    phones = write_ctm(tmp_path / "x.ctm", {"part": talk[1]["talk"][first_phone:]})
    found = hubert(
        "evaluate", labels_of(tmp_path / "corpus", talk, tmp_path / "labels"), "--phones", phones, "--json"
    ).json
    assert found["utterances"] > 1 and found["scored_share"] > 0.999 and found["pnmi"] > 0.85


def test_a_run_and_its_report_score_a_prepared_corpus_of_pieces(talk, tmp_path):
    recipe = TINY_RECIPE | {"trainer": {"max_steps": 1}, "rounds": {"round1": TINY_RECIPE["rounds"]["round1"]}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    phones = write_ctm(tmp_path / "talk.ctm", {"talk": talk[1]["talk"]})
    write_audio(tmp_path / "train/x.wav", tone_audio(talk[1]["talk"][::-3].repeat(20), np.random.default_rng(1)))
    sources = ["--train", tmp_path / "train", "--valid", talk[0] / "corpus", "--phones", phones]
    (row,) = hubert("run", tmp_path / "recipe.yaml", *sources, "--out", tmp_path / "run", "--json").json
    assert row["scored_share"] == pytest.approx(100 / 108, 0.01) and row["pnmi"] > 0.8
    page = (tmp_path / "run/report.html").read_text()
    assert "Audio scored" in page and "talk@" in page and ">phones<" in page and "is left out" not in page
