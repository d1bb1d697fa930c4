"""A recogniser with a decoder, through the commands."""

import base64
import json

import numpy as np
import pytest
import soundfile
import torch
from inference_helpers import WORDS, ctc_arguments, spoken, write_manifest
from sentencepiece import SentencePieceProcessor
from support import assert_same_weights, hubert, refusal, spy, weights, write_corpus

from hubert_lightning import Recognition, SequenceToSequence, UserError
from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.interop.loading import load_recognizer
from hubert_lightning.training.logged import read_metrics

SHAPE = {"layers": 1, "width": 32, "heads": 2, "ffn_width": 64, "dropout": 0, "ffn_dropout": 0}
DECODER = {"task": "decoder", "model": {"decoder": SHAPE, "ctc_weight": 0.3, "warmup_share": 0.1, "hold_share": 0.4}}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.permutation(WORDS)[: 2 + number % 3]) for number in range(9)]
    return write_corpus(tmp_path_factory.mktemp("spoken") / "corpus", [[spoken(text, rng) for text in texts]], texts)


@pytest.fixture(scope="module")
def model(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    hubert(
        *ctc_arguments(
            corpus, folder, DECODER, {"model": {"optimizer": "muon"}, "trainer": {"val_check_interval": 150}}
        )
    )
    return folder / "model.ckpt"


@pytest.fixture(scope="module")
def plain(corpus, tmp_path_factory):
    """With no CTC head, and hardly trained."""
    folder = tmp_path_factory.mktemp("plain")
    hubert(*ctc_arguments(corpus, folder, DECODER, {"model": {"ctc_weight": 0}, "trainer": {"max_steps": 1}}))
    return folder


def test_validation_test_predict_transcribe_and_score_agree(model, corpus, tmp_path):
    last = read_metrics(model.parent)[-1]
    assert (last["valid/wer"], last["valid/accuracy"], last["valid/utterances"]) == (0, 1, 9)
    expected = "".join(f"{each['id']}\t{each['text']}\n" for each in Corpus(corpus).metadata())
    given = ["--ckpt_path", model, f"--data.test={corpus}"]
    assert hubert("predict", *given).out == expected and hubert("test", *given, "--json").json["test/wer"] == 0
    for options in ([], ["--beam=1", "--batch-seconds=1"], ["--ctc-weight=0", "--precision=bf16"]):
        assert hubert("transcribe", model, corpus, *options).out == expected, options
    assert json.loads(hubert("transcribe", model, corpus, "--json").out.splitlines()[0])["words"] is None
    scored = hubert("score", model, corpus, "--length-penalty=0.5", "--json").json
    assert (scored["wer"], scored["beam"], scored["length_penalty"], scored["ctc_weight"]) == (0, 50, 0.5, 0.3)


def test_the_search_settings_reach_test_and_score_alike(model, corpus):
    short = hubert("score", model, corpus, "--length-limit=0.02", "--json")
    options = ["--model.search.length_limit=0.02", "--json"]
    assert hubert("test", "--ckpt_path", model, f"--data.test={corpus}", *options).json["test/wer"] == pytest.approx(
        short.json["wer"]
    )
    assert short.json["wer"] > 0.2 and "still writing at the length limit" in short.err


def test_references_are_brought_to_the_decoders_case_and_it_is_tested_against_ctc(model, exact, corpus, tmp_path):
    rows = []
    for number, each in enumerate(Corpus(corpus).read(range(9))):
        soundfile.write(tmp_path / f"{number}.wav", each.audio, 16_000)
        rows.append([f"{number}.wav", each.metadata["text"].upper() + "."])
    manifest = write_manifest(tmp_path / "loud.tsv", rows)
    hubert("ngram", corpus, tmp_path / "lm.arpa")
    scored = hubert("score", model, manifest, "--against", exact, "--lm", tmp_path / "lm.arpa", "--json").json
    assert scored["wer"] == 0 and "lm_weight" in scored["against"] and "lm_weight" not in scored


def test_silence_and_ten_times_the_training_length_end_and_nothing_is_dropped(model, corpus, tmp_path):
    whole_seconds, rng = load_recognizer(str(model)).whole_seconds, np.random.default_rng(0)
    assert whole_seconds == pytest.approx(1.5 * Corpus(corpus).num_samples.max() / 16_000, rel=0.01)
    said = [each for each in Corpus(corpus).read(range(9)) if len(each.metadata["text"].split()) == 3] * 4
    pause = rng.normal(0, 0.001, 7040)
    soundfile.write(
        tmp_path / "long.wav", np.concatenate([part for each in said for part in (each.audio, pause)]), 16_000
    )
    soundfile.write(tmp_path / "silence.wav", rng.normal(0, 0.01, 96_000), 16_000)
    assert soundfile.info(tmp_path / "long.wav").duration > 10 * whole_seconds / 1.5
    for options in ([], ["--ctc-weight=0"]):
        heard = hubert("transcribe", model, tmp_path / "long.wav", tmp_path / "silence.wav", *options)
        long, silence = (line.partition("\t")[2].split() for line in heard.out.splitlines())
        assert len(long) == pytest.approx(3 * len(said), rel=0.35) and not silence
        assert "length limit" not in heard.err and "silence.wav: no text for 6.0 s" in heard.err
    at_once = hubert("transcribe", model, tmp_path / "long.wav", "--ctc-weight=0", "--whole-seconds=60")
    assert len(at_once.out.split()) < len(said) and "length limit" not in at_once.err


def test_an_utterance_that_is_scored_is_never_taken_for_silence(model, tmp_path):
    drowned = write_corpus(tmp_path / "corpus", [[np.random.default_rng(0).normal(0, 0.1, 16_000)]], ["да ад"])
    hubert("score", model, drowned, "--ctc-weight=0", "--errors", tmp_path / "errors.jsonl")
    assert json.loads((tmp_path / "errors.jsonl").read_text())["hypothesis"]


def test_what_does_not_apply_is_refused(model, plain, exact, corpus, tmp_path):
    (tmp_path / "lm.arpa").touch()
    assert "--lm is for CTC models" in refusal("transcribe", model, corpus, "--lm", tmp_path / "lm.arpa")
    assert "gives no times" in refusal("align", model, corpus, tmp_path / "times.ctm")
    assert "no CTC head" in refusal("transcribe", plain, corpus, "--ctc-weight=0.3")
    assert "Only a model with a decoder uses --length-penalty" in refusal("score", exact, corpus, "--length-penalty=1")
    for option in ("--beam=5000", "--length-limit=0", "--length-penalty=nan", "--ctc-weight=2", "--whole-seconds=0"):
        assert option[2:].partition("=")[0][-4:] in refusal("transcribe", model, corpus, option)
    assert "data.pieces must be 7" in refusal(*ctc_arguments(corpus, tmp_path, DECODER), "--data.pieces=6")
    given = ["test", f"--data.test={corpus}", "--ckpt_path"]
    assert "has its own" in refusal(*given, model, "--data.pieces=30")
    assert "would do nothing" in refusal(*given, model, "--model.search.beam=1", "--model.search.length_penalty=2")
    assert "would do nothing" in refusal("transcribe", model, corpus, "--beam=1", "--length-penalty=2")
    assert "no decoder" in refusal(*given, exact, "--task=decoder")
    assert "no CTC head" in refusal(*given, model, "--task=ctc")


def test_the_checkpoint_holds_sentencepieces_own_model_and_loads_as_its_task(model, exact):
    stored = torch.load(model, weights_only=True)["hubert"]["decoder"]["pieces"]["model"]
    task = SequenceToSequence.load_from_checkpoint(model)
    assert (
        SentencePieceProcessor(model_proto=base64.b64decode(stored)).decode(task.network.pieces.encode("да 中文"))
        == "да 中文"
    )
    assert type(Recognition.load_from_checkpoint(model)) is SequenceToSequence
    with pytest.raises(UserError, match="no decoder"):
        SequenceToSequence.load_from_checkpoint(exact)


@pytest.mark.usefixtures("offline_wandb")
def test_finetune_starts_frozen_resumes_exactly_and_is_reported(plain, corpus, tmp_path):
    valid = write_corpus(tmp_path / "valid", [[spoken("да ад", np.random.default_rng(1))]], ["да ад"])
    arguments = ["finetune", plain, "--train", corpus, "--valid", valid, "--preset=lips-small-decoder"]
    arguments += ["--trainer.max_steps=4", "--model.freeze_steps=2", "--data.pack_seconds=4", "--data.batch_seconds=4"]
    arguments += ["--trainer.checkpoints.milestone_steps=1", "--json"]
    (straight,) = hubert(*arguments, "--out", tmp_path / "a").json
    stop = json.dumps([spy("Interrupt", step=1, name="SIGTERM")])
    hubert(*arguments, "--out", tmp_path / "b", f"--trainer.callbacks={stop}", fails=True)
    assert hubert(*arguments, "--out", tmp_path / "b").json[0]["wer"] == straight["wer"]
    assert_same_weights(tmp_path / "a/finetune/model.ckpt", tmp_path / "b/finetune/model.ckpt")
    assert "WER" in (tmp_path / "a/report.html").read_text()

    start = weights(plain / "model.ckpt")
    one, two, three = (weights(tmp_path / f"a/finetune/checkpoints/step-000000{step}.ckpt") for step in (1, 2, 3))
    encoder, decoder = "network.encoder.layers.0.qkv.weight", "network.decoder.layers.0.ffn_in.weight"
    assert torch.equal(start[encoder], two[encoder]) and not torch.equal(two[encoder], three[encoder])
    assert not torch.equal(one[decoder], two[decoder])
