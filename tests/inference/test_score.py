import json
from itertools import product
from unittest import mock

import jiwer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from inference_helpers import relabelled, write_manifest, write_spoken
from support import hubert, refusal

from hubert_lightning.evaluation import significance
from hubert_lightning.evaluation.error_rates import Errors, error_rates
from hubert_lightning.evaluation.significance import bootstrap_interval, paired_p_value
from hubert_lightning.models.recognizer import Recognizer

# What is said, the reference, the speaker and the language
ROWS = [
    ("DA ON AD ND", "DA ON AD ND", "ann", "en"),
    ("ON DA ND AD", "ON ON ND AD", "ann", "fr"),
    ("AD ND DA ON", "AD ND DA", "bob", "en"),
    ("ND AD ON DA", "ND AD 7 ON DA DA", "", "en"),
    ("DA AD ON ND", "", "bob", "en"),
]
SAID, REFERENCES = ([row[column] for row in ROWS[:4]] for column in (0, 1))
SENTENCES = st.lists(st.sampled_from(["a", "b", "ab"]), max_size=5).map(" ".join)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    rows = [(write_spoken(folder / f"u{number}.wav", said), *rest) for number, (said, *rest) in enumerate(ROWS)]
    return write_manifest(folder / "test.tsv", rows, "path text speaker language")


@given(st.lists(st.tuples(SENTENCES, SENTENCES), max_size=4))
def test_totals_are_jiwers(pairs):
    references, hypotheses = map(list, zip(("a", "b"), *pairs, strict=True))
    ours, theirs = (
        error_rates(list(map(Errors.between, references, hypotheses))),
        jiwer.process_words(references, hypotheses),
    )
    assert all(ours[name] == getattr(theirs, name) for name in ("wer", "substitutions", "deletions", "insertions"))
    assert ours["cer"] == jiwer.cer(references, hypotheses)
    assert ours["wer_interval"] is None or ours["wer_interval"][0] <= ours["wer"] <= ours["wer_interval"][1]


def test_intervals_cover_the_true_rate_when_errors_gather_in_some_utterances():
    rng, covered, trials = np.random.default_rng(0), 0, 600
    with mock.patch.object(significance, "RESAMPLES", 500):
        for _ in range(trials):
            words = rng.integers(3, 30, 80)
            low, high = bootstrap_interval(rng.binomial(words, rng.beta(0.5, 4.5, 80)), words)
            covered += low <= 0.1 <= high
    assert 0.93 <= covered / trials <= 0.97
    assert bootstrap_interval(np.array([0, 0]), np.array([3, 4])) == [0, 0]
    assert bootstrap_interval(np.array([1]), np.array([3])) is None


def test_the_p_value_is_that_of_trying_every_sign():
    differences = np.array([3, 1, 1, 0, -1, 2, 0, 1, -2, 4])
    totals = np.array(list(product((-1, 1), repeat=len(differences)))) @ differences
    assert paired_p_value(differences) == pytest.approx(np.mean(np.abs(totals) >= differences.sum()), abs=0.005)
    assert paired_p_value(np.zeros(5, int)) == 1


def test_errors_are_given_in_all_by_group_and_by_utterance(capitals, manifest, tmp_path):
    scored = hubert("score", capitals, manifest, "--errors", tmp_path / "errors.jsonl", "--json")
    result = scored.json
    assert (result["wer"], result["cer"]) == (jiwer.wer(REFERENCES, SAID), jiwer.cer(REFERENCES, SAID))
    assert [result[name] for name in ("substitutions", "deletions", "insertions", "untranscribed")] == [1, 2, 1, 1]
    assert [(row["speaker"], row["wer"]) for row in result["by_speaker"]] == [
        ("ann", 1 / 8),
        ("bob", 1 / 3),
        (None, 1 / 3),
    ]
    assert [(row["language"], row["words"]) for row in result["by_language"]] == [("en", 13), ("fr", 4)]
    assert "cannot write: '7' (1)" in scored.err
    rows = [json.loads(line) for line in (tmp_path / "errors.jsonl").read_text().splitlines()]
    assert [row["edits"] for row in rows[:3]] == [[], [["ON", "DA"]], [["", "ON"]]] and rows[1]["id"] == "u1"
    assert "\nby_speaker:\n  speaker  wer" in hubert("score", capitals, manifest).out
    assert "exists already" in refusal("score", capitals, manifest, "--errors", tmp_path / "errors.jsonl")


def test_a_paired_test_takes_a_model_or_its_errors_and_ignores_their_case(exact, capitals, manifest, tmp_path):
    same = hubert(
        "score", capitals, manifest, "--against", relabelled(exact, tmp_path / "a.ckpt", "daon"), "--json"
    ).json
    assert (same["against"]["wer_difference"], same["against"]["wer_p_value"]) == (0, 1)
    worse = relabelled(exact, tmp_path / "b.ckpt", "odan")
    alone = hubert("score", worse, manifest, "--errors", tmp_path / "b.jsonl", "--json").json
    for other in (worse, tmp_path / "b.jsonl"):
        against = hubert("score", capitals, manifest, "--against", other, "--json").json["against"]
        assert against["wer"] == alone["wer"] and against["wer_difference"] == pytest.approx(same["wer"] - alone["wer"])
        assert against["wer_difference_interval"][1] < 0 and against["wer_p_value"] == pytest.approx(1 / 8, abs=0.005)
    (tmp_path / "part.jsonl").write_text('{"id": "u0", "hypothesis": "da"}')
    assert "no line for u1" in refusal("score", capitals, manifest, "--against", tmp_path / "part.jsonl")


def test_a_model_that_writes_both_cases_is_held_to_them_unless_asked(exact, manifest, tmp_path):
    arguments = ["score", relabelled(exact, tmp_path / "mixed.ckpt", "DaOn"), manifest, "--json"]
    assert hubert(*arguments).json["wer"] >= 1
    assert hubert(*arguments, "--fold-case").json["wer"] == jiwer.wer(REFERENCES, SAID)


def test_tuning_encodes_once_and_finds_what_separate_runs_would(capitals, manifest, tmp_path):
    hubert("ngram", manifest, tmp_path / "lm.arpa")
    start = ["score", capitals, manifest, "--lm", tmp_path / "lm.arpa", "--json"]
    with mock.patch.object(Recognizer, "forward", autospec=True, side_effect=Recognizer.forward) as forward:
        tuned = hubert(*start, "--tune", manifest, "--lm-weights", 1, 300, "--word-scores", -200, 0)
    assert forward.call_count == 2 and "also tuned on" in tuned.err  # one pack to tune on, and one to score
    grid = tuned.json["tuning"]["grid"]
    assert len(grid) == 4 and len({row["wer"] for row in grid}) > 1
    for row in grid:
        assert (
            hubert(*start, "--lm-weight", row["lm_weight"], "--word-score", row["word_score"]).json["wer"] == row["wer"]
        )
    assert tuned.json["wer"] == min(row["wer"] for row in grid)
    assert {row["lm_weight"] for row in hubert(*start, "--tune", manifest, "--lm-weight=3").json["tuning"]["grid"]} == {
        3
    }


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ("--tune x", "Give --lm too"),
        ("--lm x --lm-weights 1 2", "Give --tune too"),
        ("--lm x --tune x --lm-weight 1 --word-score 1", "nothing to choose"),
        ("--errors x.tsv", "Name it x.jsonl"),
    ],
)
def test_options_that_would_do_nothing_are_refused(manifest, options, fault):
    assert fault in refusal("score", "no model is loaded", manifest, *options.split())


def test_no_score_is_given_for_part_of_a_source(capitals, manifest, tmp_path):
    (tmp_path / "bad.wav").write_text("not audio")
    source = write_manifest(tmp_path / "test.tsv", [(manifest.with_name("u0.wav"), "DA"), ("bad.wav", "DA")])
    result = hubert("score", capitals, source, "--errors", tmp_path / "errors.jsonl", fails=True)
    assert not result.out and "1 of 2 files" in result.err and "u0" in (tmp_path / "errors.jsonl").read_text()
    assert "has no transcripts" in refusal("score", capitals, manifest.with_name("u0.wav"))
