"""A bad file among many costs only its own result."""

from contextlib import nullcontext

import numpy as np
import pytest
from corpus_helpers import chirp, write_audio
from inference_helpers import save_recognizer
from stand_in_gpu import stand_in_gpu
from support import TINY_LIPS, hubert, refusal
from video_helpers import write_numbered


@pytest.fixture(scope="module")
def given(tones, tmp_path_factory):
    """A model, a codebook, good files, bad files, and both mixed."""
    folder = tmp_path_factory.mktemp("files")
    good = [write_audio(folder / f"{n}.wav", chirp(0.5 + n / 20, pitch=150 * n + 100)) for n in range(19)]
    (folder / "page.mp3").write_text("<html>Not found</html>")
    bad = [
        write_audio(folder / "click.wav", np.zeros(300)),
        write_audio(folder / "late.wav", np.append(chirp(55), np.nan), subtype="FLOAT"),  # after some of its windows
        folder / "page.mp3",
        folder / "absent.wav",
    ]
    hubert("cluster", tones["valid"], folder / "codebook", "--features=mfcc", "--clusters=8")
    mixed = [bad[0], *good[:5], bad[1], *good[5:12], bad[2], *good[12:], bad[3]]
    return save_recognizer(folder / "model.ckpt"), folder / "codebook", good, bad, mixed


def assert_named(result, bad):
    assert all(f"Left out: {path}" in result.err for path in bad)
    assert result.err.splitlines()[-1].startswith(f"error: 4 of 23 files could not be used. {bad[0]}: too short")


@pytest.mark.parametrize("reads_ahead", [False, True])
@pytest.mark.parametrize("command", ["transcribe", "units"])
def test_the_other_files_are_printed_with_their_own_results(given, command, reads_ahead):
    model, codebook, good, bad, mixed = given
    start = ["transcribe", model, "--batch-seconds=3"] if command == "transcribe" else ["units", codebook]
    expected = hubert(*start, "--precision=fp32", "--", *good).out
    assert len({line.split("\t")[1] for line in expected.splitlines()}) == 19
    with stand_in_gpu() if reads_ahead else nullcontext():
        result = hubert(*start, "--precision=fp32", "--", *mixed, fails=True)
    assert result.out == expected
    assert_named(result, bad)


def test_the_other_files_have_their_features_written(given, tmp_path):
    model, _, good, bad, mixed = given
    assert hubert("features", model, *good, "--layer=1", "--out", tmp_path / "a.npz", "--json").json["files"] == 19
    assert_named(hubert("features", model, *mixed, "--layer=1", "--out", tmp_path / "b.npz", fails=True), bad)
    expected, found = np.load(tmp_path / "a.npz"), np.load(tmp_path / "b.npz")
    assert list(found) == list(map(str, good))
    for name in found:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-4)
    assert "too short" in refusal("features", model, bad[0], "--layer=1", "--out", tmp_path / "none.npz")
    assert not (tmp_path / "none.npz").exists()


def test_both_streams_means_both(given, tmp_path):
    model, audio = save_recognizer(tmp_path / "lips.ckpt", TINY_LIPS), given[2][0]
    video, silent = write_numbered(tmp_path / "x.mp4"), write_numbered(tmp_path / "silent.mp4", audio=None)
    assert len(hubert("transcribe", model, audio, silent, video).out.splitlines()) == 3
    result = hubert("transcribe", model, audio, silent, video, "--streams=both", fails=True)
    assert [line.split("\t")[0] for line in result.out.splitlines()] == [str(video)]
    assert f"{audio} has no video" in result.err and f"{silent} has no audio" in result.err
    assert "takes only audio" in refusal("transcribe", given[0], video, "--streams=both")


def test_pictures_that_outlast_the_sound_are_not_dropped_in_silence(tmp_path):
    model, video = (
        save_recognizer(tmp_path / "lips.ckpt", TINY_LIPS),
        write_numbered(tmp_path / "x.mp4", 75, audio=chirp(1)),
    )
    assert "sound ends over a second before" in refusal("transcribe", model, video, "--streams=lips")
