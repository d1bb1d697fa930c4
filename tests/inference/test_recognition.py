import json
import shutil

import jiwer
import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from inference_helpers import LETTERS, WORDS, ctc_arguments, spoken
from support import (
    TINY,
    assert_same_weights,
    fit_arguments,
    hubert,
    hubert_process,
    refusal,
    spy,
    weights,
    write_corpus,
)

import hubert_lightning
from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.frames import count_samples
from hubert_lightning.inference.beam_search import open_search
from hubert_lightning.models.vocabulary import Vocabulary, tidy
from hubert_lightning.training.logged import read_metrics
from hubert_lightning.training.schedules import three_stages


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    rng = np.random.default_rng(0)
    texts = [" ".join([*rng.permutation(WORDS)]) for _ in range(10)]
    return write_corpus(tmp_path_factory.mktemp("spoken") / "corpus", [[spoken(text, rng) for text in texts]], texts)


@pytest.fixture(scope="module")
def model(corpus, tmp_path_factory):
    """One checkpoint, whose training folder is gone."""
    folder = tmp_path_factory.mktemp("ctc")
    hubert(*ctc_arguments(corpus, folder / "fit"))
    rates = [row["valid/cer"] for row in read_metrics(folder / "fit") if "valid/cer" in row]
    assert rates[0] > 0.3 and rates[-1] == 0
    shutil.copy(folder / "fit" / "model.ckpt", folder / "copy.ckpt")
    shutil.rmtree(folder / "fit")
    return folder / "copy.ckpt"


@given(st.text("ab é\t中|e\u0301", max_size=20))
def test_spelling_and_reading_are_inverse(text):
    vocabulary = Vocabulary.of([text], "characters")
    path = [frame for number in vocabulary.encode(text) for frame in (number, number, 0)]
    assert vocabulary.decode(path) == tidy(text)


def test_english_has_29_classes_and_phones_are_whole():
    assert len(Vocabulary.of(["THE QUICK BROWN FOX", "JUMPS OVER THE LAZY DOG'S BACK"], "characters").symbols) == 29
    phones = Vocabulary.of(["AH N AH", "SH"], "phones")
    assert phones.symbols == ["", "AH", "N", "SH"] and phones.decode([1, 0, 1, 1, 3]) == "AH AH SH"


def test_three_stage_schedule():
    assert [three_stages(step, 100, 0.1, 0.4) for step in (0, 5, 10, 50, 75, 100)] == pytest.approx(
        [0.01, 0.505, 1, 1, 0.05**0.5, 0.05]
    )


def test_any_script_is_learnt_stored_and_scored(model, corpus, tmp_path):
    assert torch.load(model, weights_only=True)["hubert"]["vocabulary"]["symbols"] == ["", *sorted(LETTERS)]
    arguments = ["--ckpt_path", model, f"--data.test={corpus}", f"--trainer.default_root_dir={tmp_path}"]
    assert "test/wer" in hubert("test", *arguments).out and read_metrics(tmp_path)[-1]["test/cer"] == 0
    assert hubert("predict", *arguments).out == "".join(
        f"{each['id']}\t{each['text']}\n" for each in Corpus(corpus).metadata()
    )


def test_a_lone_checkpoint_transcribes_files_whatever_their_names_and_batch(model, corpus, tmp_path):
    texts = {}
    for name, utterance in zip(("007", "a: b"), Corpus(corpus).read(range(2)), strict=True):
        soundfile.write(tmp_path / name, utterance.audio, 16_000, "FLOAT", format="WAV")
        texts[tmp_path / name] = utterance.metadata["text"]
    expected = "".join(f"{path}\t{text}\n" for path, text in texts.items())
    for batch_seconds in (1, 500):
        assert hubert("transcribe", model, *texts, f"--batch-seconds={batch_seconds}").out == expected
    assert "is not a file" in refusal("transcribe", model, tmp_path / "absent.wav")


def test_the_language_model_is_normalised_and_settles_doubt(tmp_path):
    from flashlight.lib.text.decoder.kenlm import KenLM
    from flashlight.lib.text.dictionary import Dictionary

    texts = ["a b", "a b", "a b c", "c a"]
    hubert("ngram", write_corpus(tmp_path / "corpus", [[np.zeros(400)] * 4], texts), tmp_path / "lm.arpa")
    lm = KenLM(str(tmp_path / "lm.arpa"), Dictionary(["a", "b", "c", "<unk>"]))
    state = lm.start(False)
    for word in (0, 1, 1):
        assert sum(10 ** lm.score(state, each)[1] for each in range(4)) + 10 ** lm.finish(state)[1] == pytest.approx(
            1, abs=1e-4
        )
        state = lm.score(state, word)[0]

    vocabulary = Vocabulary.of(texts, "characters")  # blank, word end, a, b, c
    scores = torch.tensor([[0, 0, 1, 0, 0], [0, 1, 0, 0, 0], [0, 0, 0, 0.45, 0.55]]).clamp_min(1e-6).log()
    assert vocabulary.decode(scores.argmax(1).tolist()) == "a c"
    assert (
        vocabulary.decode(open_search(vocabulary, 50, tmp_path / "lm.arpa", None, 10, 1, 0).path([(scores, True)]))
        == "a b"
    )


def test_a_transcript_that_cannot_fit_is_left_out_by_id(tmp_path):
    audio = [np.random.default_rng(0).normal(0, 0.1, count_samples(frames)) for frames in (3, 50)]
    corpus = write_corpus(tmp_path / "corpus", [audio], ["aab", "ab"])
    log = hubert(*ctc_arguments(corpus, tmp_path / "fit", {"trainer": {"max_steps": 1}})).err
    assert "too few frames for their transcripts (1): u0" in log
    assert [row.get("train/utterances") or row["valid/utterances"] for row in read_metrics(tmp_path / "fit")] == [1, 2]


def test_two_ranks_unfreeze_the_transformer_together_and_never_the_convolutions(corpus, tones, tmp_path):
    hubert(*fit_arguments(tones, tmp_path / "pre"))
    assert "hubert finetune" in refusal("transcribe", tmp_path / "pre", corpus)
    trainer = {"devices": 2, "max_steps": 5, "callbacks": [spy("Record")], "checkpoints": {"milestone_steps": 1}}
    model = {
        "init_from": str(tmp_path / "pre"),
        "encoder": TINY | {"frontend": "waveform"},
        "freeze_steps": 3,
        "weight_decay": 0.1,
        "channel_mask_probability": 0.3,
        "channel_mask_span": 4,
    }
    hubert_process(*ctc_arguments(corpus, tmp_path, {"model": model, "data": {"batch_seconds": 8}, "trainer": trainer}))
    assert_same_weights(tmp_path / "rank-0.pt", tmp_path / "rank-1.pt")
    start = hubert_lightning.load(tmp_path / "pre").state_dict()
    for step, learning in (
        (3, set()),
        (4, {"mask_vector", "projection_norm", "projection", "position", "norm", "layers"}),
    ):
        now = weights(tmp_path / "checkpoints" / f"step-{step:07d}.ckpt")
        assert {
            name.split(".")[0] for name in start if not torch.equal(start[name], now[f"network.encoder.{name}"])
        } == learning


def test_scores_are_printed_when_no_folder_is_given(model, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = hubert_process("test", "--ckpt_path", model, "--data.test", corpus)
    assert "test/wer" in result.out and "no logger" not in result.err and not any(tmp_path.iterdir())


def test_finetune_resumes_exactly(model, corpus, tmp_path):
    valid = write_corpus(tmp_path / "valid", [[spoken("да ад", np.random.default_rng(1))]], ["да ад"])
    arguments = [
        "finetune",
        model,
        "--train",
        corpus,
        "--valid",
        valid,
        "--preset=small-ctc",
        "--trainer.max_steps=4",
        "--data.pack_seconds=4",
        "--data.batch_seconds=4",
    ]
    (straight,) = hubert(*arguments, "--out", tmp_path / "a", "--json").json
    stop = json.dumps([spy("Interrupt", step=1, name="SIGTERM")])
    hubert(*arguments, "--out", tmp_path / "b", f"--trainer.callbacks={stop}", fails=True)
    assert hubert(*arguments, "--out", tmp_path / "b", "--json").json[0]["wer"] == straight["wer"]
    assert_same_weights(tmp_path / "a/finetune/model.ckpt", tmp_path / "b/finetune/model.ckpt")


def test_features_are_written_by_path(model, tmp_path):
    files = {str(tmp_path / f"{len(text)}.wav"): spoken(text, np.random.default_rng(0)) for text in ("да да", "да")}
    for path, audio in files.items():
        soundfile.write(path, audio, 16_000, "FLOAT")
    hubert("features", model, *files, "--layer", 1, 2, "--out", tmp_path / "x.npz")
    for path, audio in files.items():
        (alone,) = hubert_lightning.load(model).features([torch.from_numpy(audio)], layer=[1, 2])
        np.testing.assert_allclose(np.load(tmp_path / "x.npz")[path], alone, atol=1e-4)


def test_a_long_real_recording_is_transcribed_in_windows_with_word_times(real_corpus, tmp_path):
    assert len(Vocabulary.of((entry["text"] for entry in real_corpus.metadata()), "characters").symbols) == 29
    utterances = list(real_corpus.read(range(np.searchsorted(real_corpus.num_samples.cumsum(), 42 * 16_000) + 1)))
    soundfile.write(tmp_path / "long.flac", np.concatenate([each.audio for each in utterances]), 16_000)
    hubert("ngram", real_corpus.location, tmp_path / "lm.arpa")
    said, last_starts = (
        " ".join(each.metadata["text"] for each in utterances),
        sum(len(each.audio) for each in utterances[:-1]),
    )
    for search, limit in (([], 0.06), (["--lm", tmp_path / "lm.arpa"], 0.01)):
        heard = hubert("transcribe", "facebook/wav2vec2-base-960h", tmp_path / "long.flac", *search, "--json").json
        assert jiwer.wer(said, heard["text"]) <= limit
        times = [time for word in heard["words"] for time in (word["start"], word["end"])]
        assert times == sorted(times)
        opening = heard["words"][-len(utterances[-1].metadata["text"].split())]
        assert 0 < opening["start"] - last_starts / 16_000 < 1
