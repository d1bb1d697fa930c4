"""Phone times as TIMIT and the aligners write them."""

import json
import unicodedata

import numpy as np
import pytest
from corpus_helpers import A, B, write_audio, write_files
from inference_helpers import save_recognizer
from praatio import textgrid
from support import TINY_RECIPE, hubert, refusal, tone_audio

from hubert_lightning.errors import UserError
from hubert_lightning.evaluation.alignments import read_alignments
from hubert_lightning.evaluation.pieces import follow_pieces, has_phones
from hubert_lightning.prepare.prepare import prepare

PHONES = [(0.2, 0.5, "HH"), (0.5, 0.9, "AW"), (1.2, 1.5, "W")]
HEARD = [(0, 20, "SIL"), (20, 50, "HH"), (50, 90, "AW"), (90, 120, "SIL"), (120, 150, "W"), (150, 190, "SIL")]


def write_grid(path, tiers):
    grid = textgrid.Textgrid()
    for name, phones in tiers.items():
        grid.addTier(textgrid.IntervalTier(name, phones, 0, 1.9))
    path.parent.mkdir(parents=True, exist_ok=True)
    grid.save(str(path), "long_textgrid", includeBlankSpaces=True)
    return path


def heard(alignments, id_):
    return [(first, after, alignments.phones[phone]) for first, after, phone in alignments.spans[id_].tolist()]


@pytest.mark.parametrize(
    ("rate", "counted_at", "separator", "opening"),
    [(16000, 16000, " ", ""), (8000, 8000, "\t", "\ufeff"), (8000, 16000, ",", "start,end,phone\r\n")],
)
def test_timit_phones_count_samples(tmp_path, rate, counted_at, separator, opening):
    write_audio(tmp_path / "SA1.WAV", np.zeros(round(1.9 * rate)), rate, format="NIST")
    lines = [f"{a * counted_at // 100} {b * counted_at // 100} {phone}\r\n" for a, b, phone in HEARD]
    write_files(tmp_path, {"SA1.PHN": opening + "".join(lines).replace(" ", separator)})
    assert heard(read_alignments(tmp_path), "SA1") == heard(read_alignments(tmp_path / "SA1.PHN"), "SA1") == HEARD


@pytest.mark.parametrize(
    ("tiers", "named"),
    [
        ({"ann - phones": PHONES[:2], "ann - words": PHONES[:1], "bob - phones": PHONES[2:]}, None),
        ({"phones@ann": PHONES[::2], "phones@bob": PHONES[1:2]}, None),
        ({"ORT-MAU": PHONES[:1], "KAN-MAU": PHONES[:1], "MAU": [(0, 0.2, "<p:>"), *PHONES]}, None),
        ({"phones": PHONES[:1], "Segments": PHONES}, "segments"),
        ({"ann - Laute": PHONES[:2], "bob - Laute": PHONES[2:]}, "Laute"),
    ],
)
def test_the_tiers_of_phones_are_found_and_joined(tmp_path, tiers, named):
    assert heard(read_alignments(write_grid(tmp_path / "u.TextGrid", tiers), named), "u") == HEARD


def test_speakers_who_overlap_are_not_scored_and_unknown_tiers_are_listed(tmp_path):
    grid = write_grid(tmp_path / "u.TextGrid", {"ann - phones": PHONES, "bob - phones": [(0.8, 1.0, "M")]})
    assert heard(read_alignments(grid), "u")[2:5] == [(50, 80, "AW"), (90, 100, "M"), (100, 120, "SIL")]
    with pytest.raises(UserError, match=r"\['ann - phones', 'bob - phones'\]. None is words.*--phone-tier"):
        read_alignments(grid, "words")
    with pytest.raises(UserError, match="Leave out --phone-tier"):
        read_alignments(write_files(tmp_path, {"x.ctm": ""}) / "x.ctm", "words")


def test_grids_of_one_name_go_to_their_own_speakers(tmp_path):
    zoe = unicodedata.normalize("NFD", "zoë")
    write_files(tmp_path, {"audio/ann/take1.flac": A, f"audio/{zoe}/take1.flac": B, "audio/bob/take1.flac": A})
    corpus = prepare(tmp_path / "audio", tmp_path / "corpus", workers=1)
    write_grid(tmp_path / "grids/ann/take1.TextGrid", {"phones": PHONES})
    for grids in "grids", "grids/ann":
        alone = read_alignments(tmp_path / grids)
        assert has_phones("ann/take1.flac@40.00", alone) and not has_phones("bob/take1.flac", alone)
    write_grid(tmp_path / "grids/zoë/take1.textgrid", {"phones": PHONES[2:]})
    both = read_alignments(tmp_path / "grids")
    assert has_phones("/data/ann/take1.wav", both) and not has_phones("take1", both)
    followed = follow_pieces(both, corpus)
    assert heard(followed, "ann/take1.flac") == HEARD and "bob/take1.flac" not in followed.spans
    assert heard(followed, f"{zoe}/take1.flac") == [(0, 120, "SIL"), *HEARD[-2:]]


def test_sweep_and_abx_find_the_tier_in_speakers_folders(tmp_path):
    phones = [(0.2 * place, 0.2 * place + 0.2, "ABC"[place % 3]) for place in range(9)]
    for speaker in ("ann", "bob"):
        audio = tone_audio(np.arange(95) // 10 % 3, np.random.default_rng(ord(speaker[0])))
        write_audio(tmp_path / f"audio/{speaker}/take1.wav", audio)
        write_grid(tmp_path / f"grids/{speaker}/take1.TextGrid", {"Laute": phones})
    model, corpus = save_recognizer(tmp_path / "model.ckpt"), prepare(tmp_path / "audio", tmp_path / "c", workers=1)
    times = ["--phones", tmp_path / "grids", "--json"]
    for source in (tmp_path / "audio", corpus.location):
        rows = hubert("sweep", model, source, *times, "--phone-tier=Laute", "--clusters=4").json
        assert rows[0]["scored_seconds"] == pytest.approx(3.8)
        (row,) = hubert("abx", "mfcc", source, *times, "--phone-tier=Laute", "--context=any").json
        assert row["items"] == 18
    assert "--phone-tier" in refusal("abx", "mfcc", source, *times)
    assert "none are given" in refusal("sweep", model, source, "--phone-tier=Laute")


def test_a_run_and_its_report_keep_the_tier(tmp_path):
    rng = np.random.default_rng(0)
    for name in "train/x", "valid/u":
        write_audio(tmp_path / f"{name}.wav", tone_audio(rng.integers(4, size=40).repeat(5), rng))
    write_grid(tmp_path / "grids/u.TextGrid", {"Laute": PHONES})
    recipe = TINY_RECIPE | {"trainer": {"max_steps": 1}, "rounds": {"round1": TINY_RECIPE["rounds"]["round1"]}}
    recipe["scored"] = {"final": {"features": "round1", "layer": "best", "clusters": 4}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    run = ["run", tmp_path / "recipe.yaml", "--train", tmp_path / "train", "--valid", tmp_path / "valid"]
    run += ["--out", tmp_path / "run", "--json"]
    assert "--phone-tier" in refusal(*run, "--phones", tmp_path / "grids")
    rows = hubert(*run, "--phones", tmp_path / "grids", "--phone-tier=Laute").json
    assert rows[0]["scored_share"] > 0.4 and hubert(*run).json == rows
    assert "Plots that need phone times" not in (tmp_path / "run/report.html").read_text()
    (tmp_path / "run/final/units/layers.json").unlink()  # so the report sweeps for itself
    assert "not scored" not in hubert("report", tmp_path / "run").err
