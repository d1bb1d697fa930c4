"""Transcripts as people write them, brought to a model's case and symbols."""

import string
import unicodedata

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from inference_helpers import ctc_arguments, relabelled, spoken, write_manifest, write_spoken
from support import hubert, refusal, write_corpus

from hubert_lightning.models.orthography import is_unspaced, normalise
from hubert_lightning.models.vocabulary import Vocabulary

ENGLISH = Vocabulary(["", "<s>", "</s>", "<unk>", " ", "'", *string.ascii_uppercase])
YYA = "\u09df"  # Bengali; NFC writes it as U+09AF U+09BC


@pytest.mark.parametrize(
    ("typed", "wanted"),
    [
        ("It is terrible, and yet... glorious!", "IT IS TERRIBLE AND YET GLORIOUS"),
        ("“Don’t,” she said—a well-known trick", "DON'T SHE SAID A WELL KNOWN TRICK"),
        ("'Hello,' he said; ‘no more’.", "HELLO HE SAID NO MORE"),
        ("'tis the boys' turn", "'TIS THE BOYS' TURN"),
        ("The boys’ turn (again) - yes/no?", "THE BOYS' TURN AGAIN YES NO"),
        ("\ufeffsoft\u00adware\u00a0<unk>", "SOFTWARE <unk>"),
        ("Café: 3.5% in 1984.", "CAFÉ 3.5% IN 1984"),  # errors, which must not be hidden
    ],
)
def test_english_is_brought_to_a_model_of_capitals(typed, wanted):
    assert ENGLISH.conform(typed) == wanted


@pytest.mark.parametrize(
    ("trained_on", "kind", "typed", "wanted"),
    [
        ("Hi, he said.", "characters", "hi, He said!", "hi, He said"),
        ("dont", "characters", "Don't", "dont"),
        ("ılık iş", "characters", "ILIK İŞ", "ılık iş"),
        ("οδός", "characters", "ΟΔΌΣ.", "οδός"),
        ("GROß", "characters", "groß", "GROß"),
        ("你好世界", "characters", "“你好，世界……”", "你好世界"),
        ("AH N", "phones", "ah n.", "AH N"),
        ("a: Z z ?", "phones", "a: z ? Z", "a: z ? Z"),
    ],
)
def test_what_a_model_can_write_is_kept(trained_on, kind, typed, wanted):
    assert Vocabulary.of([trained_on], kind).conform(typed) == wanted


@given(st.lists(st.text("aAİß中 '’‘,.-—“1\u0301\u00ad", max_size=12), max_size=3), st.booleans(), st.booleans())
def test_a_model_can_write_its_training_transcripts_just_as_it_is_taught_them(texts, fold_case, drop_punctuation):
    vocabulary = Vocabulary.of(texts, "characters", fold_case, drop_punctuation)
    for text in texts:
        taught = normalise(text, fold_case, drop_punctuation)
        assert vocabulary.conform(text) == taught
        assert vocabulary.decode([frame for number in vocabulary.encode(taught) for frame in (number, 0)]) == taught


@pytest.mark.parametrize("symbols", [[YYA], ["\u0958", "\ufb2a"], ["e", "\u0301"], ["\u1112", "\u1161", "\u11ab"]])
def test_symbols_that_nfc_splits_or_joins_can_be_spelt(symbols):
    vocabulary = Vocabulary(["", " ", *symbols])
    for form in ("NFC", "NFD"):
        text = vocabulary.conform(unicodedata.normalize(form, "".join(symbols)))
        assert vocabulary.encode(text) == [*range(2, 2 + len(symbols)), 1] and not vocabulary.unwritable(text)


def test_text_with_spaces_put_in_is_not_unspaced():
    assert is_unspaced(["今天天气很好", "你好"]) and is_unspaced(["วันนี้อากาศดีมาก เราไปเดินเล่นกัน"])
    assert not any(map(is_unspaced, (["今天 天气 很 好"], ["วันนี้ อากาศ ดี มาก"], ["yes", "no"], ["안녕하세요"], [])))


@pytest.mark.parametrize(("letters", "text", "folded"), [("DAON", "Da, on-ad nd!", 1), (f"ক{YYA}মল", None, 0)])
def test_an_exact_transcript_has_no_errors_in_test_or_in_score(exact, tmp_path, letters, text, folded):
    model, said = relabelled(exact, tmp_path / "model.ckpt", letters), "DA ON AD ND"
    text = text or said.translate(str.maketrans("DAON", letters))
    manifest = write_manifest(tmp_path / "test.tsv", [(write_spoken(tmp_path / "a.wav", said), text)])
    hubert("prepare", manifest, tmp_path / "corpus", "--workers=1")
    tested = hubert("test", "--ckpt_path", model, "--data.test", tmp_path / "corpus", "--json")
    scored = hubert("score", model, manifest, "--json")
    assert tested.json["test/wer"] == tested.json["test/cer"] == scored.json["wer"] == scored.json["cer"] == 0
    assert scored.json["references"] == {"case_folded": folded, "punctuation_dropped": folded, "unwritable_symbols": 0}
    assert ("Case was folded" in tested.err) == ("Case was folded" in scored.err) == bool(folded)


def test_fine_tuning_folds_case_and_drops_punctuation_and_the_model_remembers(tmp_path):
    audio = [spoken("да ад", np.random.default_rng(0))] * 3
    corpus = write_corpus(tmp_path / "corpus", [audio], ["Да, ад!", "«ДА»—д’а", "..."])
    settings = {"data": {"fold_case": True, "drop_punctuation": True}, "trainer": {"max_steps": 1}}
    assert "have no transcript (1): u2" in hubert(*ctc_arguments(corpus, tmp_path / "fit", settings)).err
    stored = torch.load(tmp_path / "fit/model.ckpt", weights_only=True)["hubert"]["vocabulary"]
    assert Vocabulary(**stored) == Vocabulary(["", " ", "'", "а", "д"], "characters", True, True)
    assert hubert("score", tmp_path / "fit", corpus, "--json").json["characters"] == len("да ад" + "да д'а")
    test = ["test", "--ckpt_path", tmp_path / "fit", "--data.test", corpus]
    assert "Punctuation was dropped from 3 of 3" in hubert(*test).err
    assert "trained with data.fold_case=True" in refusal(*test, "--data.fold_case=false")
