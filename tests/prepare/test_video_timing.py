"""Each stored frame is the picture that was on screen, the right way up."""

from fractions import Fraction

import numpy as np
import pytest
from corpus_helpers import by_id, chirp, reasons, write_audio
from hypothesis import given, settings
from hypothesis import strategies as st
from video_helpers import distance, mouths_of, numbered, numbers_in, on_screen, videos, write_numbered, write_video

from hubert_lightning.frames import count_frames
from hubert_lightning.prepare.prepare import prepare


@pytest.mark.parametrize("rate", [15, 24, 25, Fraction(30000, 1001), 30, 60])
def test_any_frame_rate(tmp_path, rate):
    path = write_numbered(tmp_path / "a.mp4", round(2 * rate), rate=rate)
    (frames,) = videos(prepare(path, tmp_path / "corpus", 1)).values()
    expected = on_screen(np.arange(200) / float(rate), 50).tolist()
    assert numbers_in(frames).tolist() == numbers_in(mouths_of(path)).tolist() == expected


@pytest.mark.parametrize(
    ("suffix", "codecs", "audio_start"),
    [
        ("mp4", ("libx264", "aac"), 0.0),
        ("mp4", ("libx264", "aac"), 0.3),
        ("mkv", ("libx264", "aac"), 0.0),
        ("mkv", ("libx264", "libopus"), 0.3),
        ("mov", ("mpeg4", "pcm_s16le"), 0.7),
        ("avi", ("libx264", "pcm_s16le"), 0.0),
        ("mpg", ("mpeg2video", "mp2"), 0.3),
    ],
)
def test_a_click_meets_its_picture_in_whole_files_and_segments(tmp_path, suffix, codecs, audio_start):
    audio = np.zeros(round((3 - audio_start) * 16000), np.float32)
    audio[round((2.01 - audio_start) * 16000) :][:80] = chirp(0.005, pitch=1000)  # during picture 60
    write_numbered(tmp_path / f"a.{suffix}", 90, rate=30, audio=audio, audio_start=audio_start, codecs=codecs)
    rows = [f"a.{suffix},{times}" for times in (",", "0.1,2.1", "1.13,", "0.9,2.2")]
    (tmp_path / "list.csv").write_text("\n".join(["path,start,end", *rows]))
    corpus = prepare(tmp_path / "list.csv", tmp_path / "corpus", 1)
    assert len(corpus) == 4
    for utterance in corpus.read(range(4), video=True):
        assert abs(numbers_in(utterance.video)[np.abs(utterance.audio).argmax() // 640] - 60) <= 1, utterance.metadata


@settings(max_examples=15)
@given(st.lists(st.integers(1, 20), min_size=8, max_size=30), st.integers(0, 40), st.floats(0, 0.6))
def test_variable_frame_rates_and_late_pictures(tmp_path_factory, gaps, delay, share):
    folder = tmp_path_factory.mktemp("variable")
    times = (delay + np.cumsum([0, *gaps]) * 2) / 200
    start = round(share * times[-1], 2)
    write_numbered(folder / "a.mkv", len(times), times=times, audio=chirp(times[-1] + 0.2), codecs=("libx264", "flac"))
    (folder / "list.csv").write_text(f"path,start\na.mkv,{start}")
    (utterance,) = prepare(folder / "list.csv", folder / "corpus", 1).read(range(1), video=True)
    expected = on_screen(times, count_frames(len(utterance.audio), 25), start)
    assert numbers_in(utterance.video).tolist() == expected.tolist()


def test_pieces_of_a_long_recording_keep_their_pictures_and_a_blank_one_is_listed(tmp_path):
    pictures = [numbered(number) * (not 150 <= number < 240) for number in range(300)]
    corpus = prepare(write_video(tmp_path / "talk.mp4", pictures, 30), tmp_path / "corpus", 1, max_seconds=2)
    pieces, dropped = videos(corpus), reasons(tmp_path / "corpus")
    assert dropped and all("are blank" in reason for reason in dropped.values())
    assert corpus.header["rejects"] == len(dropped)
    sound = prepare(tmp_path / "talk.mp4", tmp_path / "sound", 1, max_seconds=2, video=False)
    assert sorted([*pieces, *dropped]) == sorted(by_id(sound))
    assert max(float(id_[5:]) for id_ in pieces) > 7.5
    for id_, frames in pieces.items():
        expected = on_screen(np.arange(300) / 30, len(frames), float(id_[5:]))
        assert numbers_in(frames).tolist() == np.where((expected >= 150) & (expected < 240), 0, expected).tolist()


def test_small_mismatches_are_evened_out_and_large_ones_rejected(tmp_path):
    write_numbered(tmp_path / "a.mp4", 50, audio=None)
    for seconds in 1.3, 1.7, 2.3, 2.7:
        write_audio(tmp_path / f"{seconds}.flac", chirp(seconds))
    rows = [f"{seconds}.flac,a.mp4" for seconds in (1.3, 1.7, 2.3, 2.7)]
    (tmp_path / "list.csv").write_text("\n".join(["path,video", *rows]))
    kept = videos(prepare(tmp_path / "list.csv", tmp_path / "corpus", 1, max_reject_share=1))
    assert numbers_in(kept["1.7"]).tolist() == list(range(42))
    assert numbers_in(kept["2.3"]).tolist() == [*range(50), *[49] * 7]
    assert reasons(tmp_path / "corpus") == {
        "1.3": "out of step (the pictures go on for over 0.5 s after the audio)",
        "2.7": "out of step (the pictures end 0.7 s before the audio)",
    }


@pytest.mark.parametrize(("turns", "mirrored"), [(0, False), (1, False), (2, False), (3, False), (0, True)])
def test_pictures_are_turned_as_a_player_turns_them(tmp_path, turns, mirrored):
    stored = np.rot90(numbered(37), -turns)[:, :: -1 if mirrored else 1]
    path = write_video(
        tmp_path / "a.mp4", [stored] * 3, configure=lambda video: video.set_display_rotation(90 * turns, mirrored)
    )
    assert distance(mouths_of(path), numbered(37)) < 3


def test_other_sizes_colours_and_pixel_shapes(tmp_path):
    def widen(video):
        video.codec_context.sample_aspect_ratio = Fraction(2)

    narrow = write_video(tmp_path / "narrow.mp4", [numbered(37)[:, ::2]] * 3, configure=widen)
    assert distance(mouths_of(narrow), numbered(37)) < 5
    green = numbered(37)[::2, ::2, None] * np.array([0, 1, 0], np.uint8)
    assert distance(mouths_of(write_video(tmp_path / "green.mp4", [green] * 3)), 0.587 * numbered(37)) < 5
