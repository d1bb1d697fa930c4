import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from praatio import textgrid
from scipy.stats import entropy
from sklearn.metrics import mutual_info_score
from sklearn.metrics.cluster import contingency_matrix
from support import hubert, refusal

from hubert_lightning.corpus.labels import UnitSequence
from hubert_lightning.errors import UserError
from hubert_lightning.evaluation.alignments import Alignments, read_alignments
from hubert_lightning.evaluation.quality import count_pairs, scores

ROWS = [("007", 0.0, 0.25, "SIL"), ("007", 0.25, 0.1, "AH"), ("NA", 0.0, 0.5, "AH"), ("NA", 0.5, 0.12, "N")]
CLEAN = "".join(f"{name} 1 {start} {duration} {phone}\n" for name, start, duration, phone in ROWS)
VARIANTS = {
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows and comments": ";; made by an aligner\n\n" + CLEAN.replace("\n", "\n \n;;;;\n"),
    "title and header": "Phone times 2026\nID Channel Start Duration Phone\n" + CLEAN,
    "tabs": CLEAN.replace(" ", "\t"),
    "commas": "id,channel,start,duration,phone\n" + CLEAN.replace(" ", ","),
    "semicolons and decimal commas": CLEAN.replace(" ", ";").replace(".", ","),
    "confidences": CLEAN.replace("\n", " 0.98\n"),
    "stress and word position": CLEAN.replace("AH", "AH0_B").replace(" N\n", " N_E\n"),
}


@given(st.integers(0, 1000), st.integers(2, 30))
def test_scores_equal_scikit_learns(seed, num_units):
    rng = np.random.default_rng(seed)
    phones = np.concatenate([[0, 1], rng.integers(6, size=598)])
    units = (phones[::2] + rng.integers(3, size=300)) % num_units
    alignments = Alignments(list("abcdef"), {"x": np.stack([np.arange(600), np.arange(1, 601), phones], 1)})
    found = scores(count_pairs([UnitSequence("x", units), UnitSequence("other", units)], alignments, num_units))
    table = contingency_matrix(phones, units.repeat(2))
    assert found == pytest.approx(
        {
            "pnmi": mutual_info_score(phones, units.repeat(2)) / entropy(np.bincount(phones)),
            "phone_purity": table.max(0).sum() / 600,
            "cluster_purity": table.max(1).sum() / 600,
            "bits_per_second": 50 * entropy(np.bincount(units), base=2),
        }
    )


def read(tmp_path, text):
    (tmp_path / "phones.ctm").write_bytes(text.encode())
    return read_alignments(tmp_path / "phones.ctm")


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_ctm_as_people_save_it_reads_the_same(tmp_path, variant):
    clean = read(tmp_path, CLEAN)
    assert clean.spans["007"].tolist() == [[0, 25, 0], [25, 35, 1]] and clean.phones == ["SIL", "AH", "N"]
    assert read(tmp_path, VARIANTS[variant]).fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN + "NA 1 0.62 soon T\n", "line 5 has the time 'soon'"),
        ("007 1 0.0 0.25\n" + CLEAN, "line 1 has 4 fields"),
        ("a 1 0 0.2 X\na 1 0.2 0.5 Y\na 1 0.5 0.9 X\n", "overlapping phones in a"),  # end times, not durations
        ("", "fewer than two phones"),
    ],
)
def test_a_faulty_ctm_is_refused_with_the_cause(tmp_path, text, words):
    with pytest.raises(UserError, match=words):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("form", "encoding"), [("long_textgrid", "utf-8"), ("short_textgrid", "utf-16"), ("long_textgrid", "utf-8-sig")]
)
def test_textgrids_equal_the_ctm(tmp_path, form, encoding):
    for name in ("007", "NA"):
        phones = [
            (start, start + length, phone) for each, start, length, phone in ROWS if each == name and phone != "SIL"
        ]
        grid, path = textgrid.Textgrid(), tmp_path / f"{name}.TextGrid"
        grid.addTier(textgrid.IntervalTier("words", [(0, phones[-1][1], "word")]))
        grid.addTier(textgrid.IntervalTier("phones", phones, minT=0))
        grid.save(str(path), form, includeBlankSpaces=True)
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_alignments(tmp_path).fingerprint == read(tmp_path, CLEAN).fingerprint


def test_alignments_of_other_audio_are_refused(tones, tmp_path):
    read(tmp_path, CLEAN)
    assert "No utterance has phone times" in refusal(
        "evaluate", tones["valid_labels"], "--phones", tmp_path / "phones.ctm"
    )
    read(tmp_path, "u0 1 0 250 A\nu0 1 250 100 B\n")
    assert "in seconds" in refusal("evaluate", tones["valid_labels"], "--phones", tmp_path / "phones.ctm")
    read(tmp_path, "u0 1 0 0.25 A\nu0 1 0.25 0.1 B\n")
    found = hubert("evaluate", tones["valid_labels"], "--phones", tmp_path / "phones.ctm", "--json").json
    assert (found["utterances"], found["unaligned_utterances"]) == (1, 10)
