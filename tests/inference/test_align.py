from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
import torchaudio.functional
from inference_helpers import write_manifest, write_spoken
from praatio import textgrid
from support import files_under, hubert, refusal

from hubert_lightning.evaluation.alignments import read_alignments
from hubert_lightning.inference.forced_alignment import LONGEST_PIECE_SECONDS, find_peaks

SAID = "DA ON AD ND"  # each letter and each space lasts 0.12 s
RATE = 5  # so few frames a second make long recordings quick


def columns(ctm):
    return [line.split("\t" if "\t" in line else " ") for line in ctm.read_text().splitlines()]


def test_times_follow_the_sound_and_both_formats_are_read_as_the_same_phones(capitals, tmp_path):
    audio = write_spoken(tmp_path / "a.wav", SAID)
    rows = [("plain", audio, SAID), ("as typed", audio, "Da, “on” a7 nd!")]
    manifest = write_manifest(tmp_path / "rows.tsv", rows, "id path text")
    assert hubert("align", capitals, manifest, tmp_path / "times.ctm", "--json").json["utterances"] == 2
    hubert("align", capitals, manifest, tmp_path / "grids")

    words = columns(tmp_path / "times.words.ctm")
    assert [row[4] for row in words] == [*SAID.split(), "DA", "ON", "A7", "ND"]
    middles = [float(row[2]) + float(row[3]) / 2 for row in words]
    assert middles == pytest.approx([0.12, 0.48, 0.84, 1.2] * 2, abs=0.12)
    tier = textgrid.openTextgrid(tmp_path / "grids/plain.TextGrid", False).getTier("words")
    assert [(entry.start, entry.label) for entry in tier.entries] == [(float(row[2]), row[4]) for row in words[:4]]

    ctm, grids = read_alignments(tmp_path / "times.ctm"), read_alignments(tmp_path / "grids")
    for id_, letters in (("plain", "DAONADND"), ("as typed", "DAONA7ND")):
        spans = [[(*row[:2], each.phones[row[2]]) for row in each.spans[id_].tolist()] for each in (ctm, grids)]
        assert spans[0] == spans[1] and "".join(row[2] for row in spans[0] if row[2] != "SIL") == letters
    assert "exists already" in refusal("align", capitals, manifest, tmp_path / "grids")


def test_transcripts_that_do_not_fit_are_named_and_the_rest_are_written(capitals, tmp_path):
    audio = write_spoken(tmp_path / "a.wav", SAID)
    rows = [
        ("../../good", audio, SAID),
        ("long", audio, SAID * 9),
        ("other", audio, "NO NO OO NN"),
        ("dot", audio, "."),
    ]
    manifest = write_manifest(tmp_path / "rows.tsv", rows, "id path text")
    log = hubert("align", capitals, manifest, tmp_path / "grids", fails=True).err
    assert files_under(tmp_path / "grids") == ["good.TextGrid", "other.TextGrid"]
    assert all(words in log for words in ("long: its transcript goes on", "dot: its", "Check these: other\n", "2 of 4"))
    manifest = write_manifest(tmp_path / "rows.tsv", [(audio, "привет")])
    assert "cannot write most" in refusal("align", capitals, manifest, tmp_path / "none.ctm")
    assert not (tmp_path / "none.ctm").exists()


@pytest.mark.parametrize("trouble", ["none", "silence", "untranscribed speech", "a model that is never sure"])
def test_half_an_hour_is_aligned_in_pieces_of_bounded_size(trouble):
    rng = np.random.default_rng(0)
    truth = np.zeros(1800 * RATE, int)
    truth[::2] = rng.integers(1, 30, len(truth) // 2) * (rng.random(len(truth) // 2) < 0.8)
    heard = np.where(rng.random(len(truth)) < 0.03, rng.integers(30, size=len(truth)), truth)
    if trouble == "silence":
        truth[1000 : 1000 + 400 * RATE] = heard[1000 : 1000 + 400 * RATE] = 0
    if trouble == "untranscribed speech":
        truth[: 40 * RATE] = truth[5000 : 5000 + 40 * RATE] = 0
    if trouble == "a model that is never sure":
        heard[::8] = rng.integers(30, size=len(heard[::8]))
    one_hot = torch.eye(30)
    scores = (
        6 * one_hot[heard] + 3 * one_hot[truth] + torch.from_numpy(rng.random((len(truth), 30))).float()
    ).log_softmax(1)
    windows = scores.split(16 * RATE)
    with mock.patch.object(torchaudio.functional, "forced_align", wraps=torchaudio.functional.forced_align) as calls:
        flagged = ((window, window is windows[-1]) for window in windows)
        peaks = find_peaks(flagged, truth[truth > 0].tolist(), RATE)
    assert np.mean([peak.first_frame for peak in peaks] == np.flatnonzero(truth)) > 0.95
    assert max(call.args[1].shape[1] for call in calls.call_args_list) <= 25 * (LONGEST_PIECE_SECONDS + 32)
    assert all(one.end_frame <= following.first_frame for one, following in pairwise(peaks))
