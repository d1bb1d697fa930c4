import io
import re

import numpy as np
import pytest
import soundfile
import soxr
from corpus_helpers import chirp, similarity, write_audio, write_with_ffmpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from support import read_audio

from hubert_lightning.errors import UserError
from hubert_lightning.media.audio import encode_flac
from hubert_lightning.prepare.pauses import cut_at_pauses

SNDFILE = ["wav", "aiff", "au", "rf64", "w64", "caf", "nist", "flac", "ogg", "mp3"]
FFMPEG = {"m4a": ("aac", {"movflags": "faststart"}), "webm": ("libopus", {}), "opus": ("libopus", {})}


def encode(folder, suffix, seconds):
    path, audio = folder / f"x.{suffix}", chirp(seconds, 48000)
    if suffix in FFMPEG:
        return write_with_ffmpeg(path, audio, 48000, FFMPEG[suffix][0], **FFMPEG[suffix][1])
    return write_audio(path, audio, 48000)


def test_real_files_have_their_stated_lengths_and_signals(real_data):
    folder = real_data / "formats"
    rows = re.findall(r"^\| (\S+) \| \d+ \|.* ([\d.]+) s\b", (folder / "SOURCE.md").read_text(), re.MULTILINE)
    assert len(rows) == 28
    for name, seconds in rows:
        if name.startswith("hound/"):
            with pytest.raises(UserError, match="too short"):
                read_audio(folder / name)
            continue
        audio = read_audio(folder / name)
        assert len(audio) / 16000 == pytest.approx(float(seconds), abs=0.01), name
        if not name.endswith(".m4a"):
            whole, rate = soundfile.read(folder / name, always_2d=True)
            assert similarity(audio, soxr.resample(whole.mean(axis=1), rate, 16000)) > 0.9999, name


def test_encodings_of_one_real_recording_agree(real_data):
    folder = real_data / "formats"
    first, *others = map(read_audio, sorted(folder.glob("speech_recognition/audio-*")))
    assert len(others) == 6
    assert all(similarity(first, other) > 0.98 for other in others)
    flac, m4a = read_audio(folder / "whisper/jfk.flac"), read_audio(folder / "WhisperKit/jfk_441khz.m4a")
    assert similarity(flac[:175000], m4a[:175000]) > 0.98
    assert len(read_audio(real_data / "grid/mouths/bbaf2n.mp4")) == pytest.approx(47647, abs=16)


@pytest.mark.parametrize("suffix", SNDFILE + list(FFMPEG))
def test_whole_files_and_segments_decode_and_cut_files_are_refused(tmp_path, suffix):
    path = encode(tmp_path, suffix, 5)
    audio = read_audio(path)
    assert len(audio) == pytest.approx(80000, abs=16)
    assert similarity(audio[:79000], chirp(5)[:79000]) > 0.99
    segment = read_audio(path, 2.5, 4)
    assert len(segment) == 24000
    shifts = range(-16, 17) if suffix == "webm" else [0]  # its times are whole milliseconds
    assert max(similarity(segment, chirp(5)[40000 + shift : 64000 + shift]) for shift in shifts) > 0.99
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 7 // 10])
    with pytest.raises(UserError, match=rf"x\.{suffix}: (truncated|unreadable)"):
        read_audio(path)


def test_big_endian_wav_is_exact(tmp_path):
    audio = (chirp(1) * 32768).astype(np.int16)
    assert np.array_equal(read_audio(write_audio(tmp_path / "x.wav", audio, endian="BIG")) * 32768, audio)


def test_mp3_without_a_length_header_is_read_to_its_end(tmp_path):
    audio = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, 48000), np.zeros(3 * 48000)])
    path = write_audio(tmp_path / "x.mp3", audio, 48000, bitrate_mode="VARIABLE", compression_level=0.1)
    path.write_bytes(path.read_bytes().replace(b"Xing", bytes(4), 1))
    assert len(read_audio(path)) / 16000 == pytest.approx(4, abs=0.1)


def test_mp3_with_a_tag_at_its_end_is_whole(tmp_path):
    path = encode(tmp_path, "mp3", 2)
    clean = read_audio(path)
    path.write_bytes(path.read_bytes() + b"LYRICSBEGIN" + b"la " * 400 + b"TAG" + bytes(125))
    np.testing.assert_allclose(read_audio(path)[:31900], clean[:31900], atol=1e-4)


def test_segments_of_a_long_mp3_are_exact(tmp_path):
    path = write_audio(tmp_path / "x.mp3", np.tile(chirp(5, 48000), 9), 48000)
    segment = read_audio(path, 41, 42)
    assert similarity(segment, chirp(5)[16000:32000]) > 0.99


def test_a_segment_in_the_last_page_of_a_vorbis_file_is_exact(tmp_path):
    path = write_audio(tmp_path / "x.ogg", chirp(3, 48000, pitch=700), 48000)
    assert similarity(read_audio(path, 2.5, 2.8), read_audio(path)[40000:44800]) > 0.99


def test_ogg_that_stops_after_a_whole_page_is_read(tmp_path):
    path = encode(tmp_path, "opus", 3)
    path.write_bytes(path.read_bytes().rpartition(b"OggS")[0])
    assert similarity(read_audio(path)[:24000], chirp(1.5)) > 0.99


def test_files_written_to_a_pipe_are_not_taken_as_truncated(tmp_path):
    wav = bytearray(write_audio(tmp_path / "x.wav").read_bytes())
    wav[4:8] = wav[40:44] = b"\xff" * 4
    flac = bytearray(write_audio(tmp_path / "x.flac").read_bytes())
    flac[22:26] = bytes(4)  # the number of samples
    for data in wav, flac:
        (tmp_path / "piped").write_bytes(data)
        np.testing.assert_allclose(read_audio(tmp_path / "piped"), chirp(0.5), atol=1e-4)


def test_channels_are_averaged_and_loud_audio_is_turned_down(tmp_path):
    channels = np.column_stack([9 * chirp(1), np.zeros(16000), 3 * chirp(1)])
    audio = read_audio(write_audio(tmp_path / "x.wav", channels, subtype="FLOAT"))
    np.testing.assert_allclose(audio, 2 * chirp(1), atol=1e-3)
    stored, _ = soundfile.read(io.BytesIO(encode_flac(4 * chirp(1))))
    np.testing.assert_allclose(stored, 2 * chirp(1), atol=1e-3)


def test_a_playlist_does_not_open_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_audio(tmp_path / "other.wav")
    (tmp_path / "x.mp3").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(UserError, match="unreadable"):
        read_audio(tmp_path / "x.mp3")


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.integers(400, 200_000), st.integers(32_000, 60_000), st.integers(1, 40))
def test_pieces_add_up_whatever_the_block_size(length, max_samples, num_blocks):
    audio = np.random.default_rng(length).standard_normal(length).astype(np.float32)
    pieces = list(cut_at_pauses(np.array_split(audio, num_blocks), max_samples))
    assert np.array_equal(np.concatenate(pieces), audio)
    assert all(min(length, 8000) <= len(piece) <= max_samples for piece in pieces)
    assert list(map(len, pieces)) == list(map(len, cut_at_pauses([audio], max_samples)))
